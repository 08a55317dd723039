"""A long journal's fold, saved so that it need not be replayed. Any of it may be deleted or be wrong.

Each run appends to a file of its own. Its first record holds the whole index, and later ones the blocks
that have changed: a framed `Checkpoint`, then its blocks' marks, then their details.
"""

import contextlib
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from onward._journal.entries import Entry, Verified
from onward._journal.folder import JobFolder
from onward._journal.index import BLOCK_ROWS, DETAIL_BYTES, RowIndex, RowMarks

_LAYOUT = f"2 {sys.byteorder}"  # one of any other is passed over, so it may change freely
_FRAME_BYTES = 8  # the header's length and its CRC-32
_READ_BYTES = 1 << 20


class Checkpoint(Struct, frozen=True, kw_only=True):
    lengths: dict[int, int]  # how much of each segment it covers
    sums: dict[int, int]  # the CRC-32 of that much
    entries: msgspec.Raw  # a JSON list of those that still count, apart from rows
    damage: list[str]
    rows: int
    mark_counts: list[int]
    unverified: Verified = msgspec.field(default_factory=lambda: Verified([]))  # for its runs of rows
    layout: str = _LAYOUT
    blocks: list[int] = []
    marks_sum: int = 0
    details_sum: int = 0

    def standing_entries(self) -> list[Entry]:
        return msgspec.json.decode(self.entries, type=list[Entry])


class CheckpointWriter:
    def __init__(self, folder: JobFolder, epoch: int) -> None:
        self._path = folder.checkpoint(epoch)
        self._begun = self._broken = False

    def save(self, checkpoint: Checkpoint, index: RowIndex) -> None:
        """Never fails: a job is only slower to open without it."""
        if self._broken:
            return
        blocks = sorted(index.changed_blocks if self._begun else index.blocks())
        index.changed_blocks.clear()
        marks, details_sum = b"".join(map(index.marks_of, blocks)), 0
        for block in blocks:
            details_sum = zlib.crc32(index.details_of(block), details_sum)
        header = msgspec.json.encode(
            replace(checkpoint, blocks=blocks, marks_sum=zlib.crc32(marks), details_sum=details_sum)
        )
        try:
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open("ab" if self._begun else "wb") as file:
                file.write(len(header).to_bytes(4, "little") + zlib.crc32(header).to_bytes(4, "little"))
                file.writelines([header, marks])
                file.writelines(map(index.details_of, blocks))
            if not self._begun:
                self._begun = True
                for older in self._path.parent.glob("*.bin"):
                    if older.name < self._path.name:
                        older.unlink()
        except OSError:
            self._broken = True
            with contextlib.suppress(OSError):
                self._path.unlink()  # the journal may need the room


def load(path: Path, index: RowMarks, covers_too_much: Callable[[Checkpoint], bool]) -> Checkpoint | None:
    """Fill in an empty index, and return the last record that went into it. With None, discard the index."""
    last = None
    with contextlib.suppress(OSError), path.open("rb") as file:
        for checkpoint in _records(file):
            if covers_too_much(checkpoint):
                break
            if not _restore(checkpoint, file, index):
                return None
            last = checkpoint
        if last:
            index.length = last.rows
            index.mark_counts[: len(last.mark_counts)] = last.mark_counts  # an older release had fewer marks
        return last
    return None


def matches_journal(checkpoint: Checkpoint, folder: JobFolder) -> bool:
    """Reading the journal is many times faster than replaying it, and finds the same damage."""
    for epoch, left in checkpoint.lengths.items():
        found = 0
        with folder.segment(epoch).open("rb") as segment:
            while left and (data := segment.read(min(left, _READ_BYTES))):
                found, left = zlib.crc32(data, found), left - len(data)
        if left or found != checkpoint.sums[epoch]:
            return False
    return True


def _records(file: BinaryIO) -> Iterator[Checkpoint]:
    """Up to the first that is not all there. The file is left at the start of each one's blocks."""
    size, start = os.fstat(file.fileno()).st_size, 0
    while start + _FRAME_BYTES < size:
        file.seek(start)
        frame = file.read(_FRAME_BYTES)
        header = file.read(min(size, int.from_bytes(frame[:4], "little")))
        if zlib.crc32(header) != int.from_bytes(frame[4:], "little"):
            return
        try:
            checkpoint = msgspec.json.decode(header, type=Checkpoint)
        except ValueError:
            return
        start = file.tell() + len(checkpoint.blocks) * (BLOCK_ROWS + DETAIL_BYTES)
        if start > size or checkpoint.layout != _LAYOUT:
            return
        yield checkpoint


def _restore(checkpoint: Checkpoint, file: BinaryIO, index: RowMarks) -> bool:
    marks_sum = details_sum = 0
    for block in checkpoint.blocks:
        index.restore_marks(block, marks := file.read(BLOCK_ROWS))
        marks_sum = zlib.crc32(marks, marks_sum)
    if not isinstance(index, RowIndex):
        return marks_sum == checkpoint.marks_sum
    for block in checkpoint.blocks:
        index.restore_details(block, details := file.read(DETAIL_BYTES))
        details_sum = zlib.crc32(details, details_sum)
    return (marks_sum, details_sum) == (checkpoint.marks_sum, checkpoint.details_sum)

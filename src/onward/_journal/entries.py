"""The journal's entries and their form on disk. Add fields with defaults, and rename nothing."""

import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, starmap
from typing import TypeVar

import msgspec
from msgspec import Struct

from onward._protocol.incidents import Incident, Lessons
from onward._protocol.results import FinishedRow
from onward._protocol.rows import InputRow
from onward._protocol.settings import Settings
from onward._protocol.status import JobState, ReplicaState, Times

FORMAT = 2

T = TypeVar("T")

_ASKED = struct.Struct("<IQI")


class _Entry(Struct, frozen=True, tag_field="is"):
    pass


class Began(_Entry, frozen=True, tag="began"):
    """The first entry of each segment."""

    format: int
    version: str
    at: float
    host: str
    settings: Settings
    accepts: dict[int, int]  # older epoch to its length; what a stale writer adds later is void


class Counted(_Entry, frozen=True, tag="counted"):
    """The job has this many rows. Results beyond them, left by a longer input, are kept but not shown."""

    total: int


class Asked(_Entry, frozen=True, tag="asked"):
    """What these rows are, before they have a result. With it, a resume can tell them from new ones."""

    rows: bytes  # for each: its number, its fingerprint, and the CRC-32 of its fields

    @classmethod
    def of(cls, rows: list[InputRow]) -> "Asked":
        return cls(b"".join([_ASKED.pack(row.row, row.fingerprint, zlib.crc32(row.fields)) for row in rows]))

    def unpacked(self) -> Iterator[tuple[int, int, int]]:
        return _ASKED.iter_unpack(self.rows)


class Moved(_Entry, frozen=True, tag="moved"):
    """Pairs of rows exchange all that is recorded for them, one pair after another."""

    pairs: bytes

    @classmethod
    def of(cls, rows: list[int]) -> "Moved":
        return cls(struct.pack(f"<{len(rows)}I", *rows))

    def unpacked(self) -> Iterator[tuple[int, int]]:
        return struct.iter_unpack("<II", self.pairs)


class Reordered(_Entry, frozen=True, tag="reordered"):
    """From here on, some row has an answer that was made for another number."""


class Revoked(_Entry, frozen=True, tag="revoked"):
    rows: list[int]
    why: str


class Verified(_Entry, frozen=True, tag="verified"):
    """A probe has come back right since these rows finished."""

    runs: list[tuple[int, int]]  # each from its first row up to, but without, the second

    @classmethod
    def of(cls, rows: Iterable[int]) -> "Verified":
        known = set(rows)
        starts = sorted(row for row in known if row - 1 not in known)
        return cls(list(zip(starts, sorted(row + 1 for row in known if row + 1 not in known), strict=True)))

    def rows(self) -> Iterator[int]:
        return chain.from_iterable(starmap(range, self.runs))


class Happened(_Entry, frozen=True, tag="incident"):
    incident: Incident


class Learned(_Entry, frozen=True, tag="learned"):
    replica: str
    lessons: Lessons


class Tallied(_Entry, frozen=True, tag="tallied"):
    at: float
    time: Times  # over all runs
    finished: int  # rows in this run
    generated: int  # tokens in this run


class Checked(_Entry, frozen=True, tag="checked"):
    """Whatever is recorded for the first `rows` agrees with the input that has this stamp."""

    stamp: str
    rows: int
    total: int | None  # in that input, if it has been counted


class Shifted(_Entry, frozen=True, tag="shifted"):
    """What a replica is doing, from now until its next such entry or the end of the run."""

    at: float
    replica: str
    host: str
    state: ReplicaState
    idle: bool  # serving, with no row in flight


class Ended(_Entry, frozen=True, tag="ended"):
    at: float
    state: JobState
    reason: str | None = None


Entry = (
    Began
    | FinishedRow
    | Asked
    | Moved
    | Reordered
    | Counted
    | Revoked
    | Verified
    | Happened
    | Learned
    | Tallied
    | Checked
    | Shifted
    | Ended
)

_PREFIX_BYTES = 9  # eight hex digits and a space
_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Entry).decode


def to_line(entry: Struct) -> bytes:
    """A CRC-32, then JSON. As text it can be read with grep, and damage ends at the next line break."""
    body = _encode(entry)
    return b"%08x %b\n" % (zlib.crc32(body), body)


def decoded(line: bytes, decode: Callable[[bytes], T]) -> T | None:
    """Return None if the line is damaged or incomplete."""
    body = line[_PREFIX_BYTES:-1]
    if not line.endswith(b"\n") or line[:_PREFIX_BYTES] != b"%08x " % zlib.crc32(body):
        return None
    try:
        return decode(body)
    except msgspec.DecodeError:
        return None


def from_line(line: bytes) -> Entry | None:
    entry: Entry | None = decoded(line, _decode)
    return entry

"""Where a job's rows come from: files, or objects given in Python."""

import hashlib
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import chain, compress, count, islice, repeat, takewhile
from pathlib import Path
from typing import Any

from onward._data.inputs.formats import format_of
from onward._data.inputs.prepare import Preparer
from onward._data.inputs.sources import SourceRow, count_rows, read_files, read_objects
from onward._data.inputs.survey import check_files, check_objects
from onward._protocol.errors import UsageError
from onward._protocol.settings import Task
from onward._protocol.version import VERSION

_SURVEYED_ROWS = 1000
_HEAD_BUDGET_S = 2.0  # rows may be huge
_SURVEYED_LAZY_ROWS = 16  # a generator may be slow, and nothing runs until these have come


class FileSource:
    def __init__(self, files: list[Path], limit: int | None) -> None:
        self.files = files
        self._limit = limit

    def check(self, preparer: Preparer) -> None:
        check_files(self.files, preparer, limit=self._limit)

    def rows(self) -> Iterator[SourceRow]:
        return islice(read_files(self.files), self._limit)

    def numbered_rows(self, flags: bytes) -> Iterator[tuple[int, SourceRow]]:
        """Without those of the first rows whose flag is 0."""
        numbers = compress(islice(count(), self._limit), chain(flags, repeat(True)))
        return zip(numbers, read_files(self.files, flags), strict=False)

    def stamp(self, task: Task) -> str | None:
        """Changes with anything that could change a row's request, apart from its images."""
        try:
            found = [(str(file), file.stat()) for file in self.files]
        except OSError:
            return None  # the reader will report it
        files = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in found]
        return hashlib.sha256(repr((VERSION, task, self._limit, files)).encode()).hexdigest()

    def head(self) -> Iterator[SourceRow]:
        deadline = time.monotonic() + _HEAD_BUDGET_S
        return takewhile(lambda _: time.monotonic() < deadline, islice(self.rows(), _SURVEYED_ROWS))

    def count(self) -> int | None:
        return count_rows(self.files) if self._limit is None else sum(1 for _ in self.rows())


class ObjectSource:
    """Can be read only once."""

    def __init__(self, items: Iterable[object], limit: int | None) -> None:
        self.files: list[Path] = []
        self._head: list[SourceRow] = []
        self._count = min(len(items), limit or len(items)) if isinstance(items, Sized) else None
        self._rows: Iterator[SourceRow] = islice(read_objects(items), limit)

    def check(self, preparer: Preparer) -> None:
        wanted = _SURVEYED_LAZY_ROWS if self._count is None else _SURVEYED_ROWS
        self._head = list(islice(self._rows, wanted))
        check_objects(self._head, preparer, complete=len(self._head) < wanted)

    def head(self) -> Iterator[SourceRow]:
        return iter(self._head)

    def rows(self) -> Iterator[SourceRow]:
        return chain(self._head, self._rows)

    def numbered_rows(self, flags: bytes) -> Iterator[tuple[int, SourceRow]]:
        assert not flags, "without a stamp, no row is taken on trust"
        return enumerate(self.rows())

    def stamp(self, task: Task) -> None:
        return None

    def count(self) -> int | None:
        return self._count


Source = FileSource | ObjectSource


def as_paths(rows: Any) -> list[Path] | None:
    """The files, folders and globs that `rows` names, or None if it holds the rows themselves."""
    if isinstance(rows, str | os.PathLike):
        return [Path(rows)]
    if isinstance(rows, list | tuple) and rows and all(map(_names_data, rows)):
        return [Path(row) for row in rows]
    return None


def as_rows(rows: Any) -> Iterable[object]:
    if hasattr(rows, "itertuples"):  # iterating over a pandas frame would give its column names
        records: list[object] = rows.to_dict("records")
        return records
    if isinstance(rows, Mapping | bytes) or not isinstance(rows, Iterable):
        raise UsageError(
            f"rows must be a path, or an iterable of dicts or strings, not {type(rows).__name__}."
        )
    return rows


def _names_data(row: object) -> bool:
    """In a list a string is a prompt, unless it is the name of a data file that exists."""
    if isinstance(row, str):
        return os.path.isfile(row) and format_of(Path(row)) is not None  # noqa: PTH113 - it may be any text
    return isinstance(row, os.PathLike)

"""Reads the input in a thread, a window ahead of the engines, and passes over the rows that are done."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Protocol

from onward._data.inputs.prepare import Preparer
from onward._job.source import Source
from onward._journal.entries import Checked
from onward._journal.index import RowIndex
from onward._protocol.errors import OnwardError
from onward._protocol.rows import InputRow, same_request

_WINDOW_ROWS = 4096
_WINDOW_BYTES = 64 << 20
_ROOM_CHECK_S = 0.5
_TRUSTED_FROM_ROWS = 100_000  # fewer take under a second to compare with the journal


class Feed(Protocol):
    """Where the coordinator gets the rows that still have to be looked at."""

    total: int | None  # once known
    error: BaseException | None  # what cut the input short
    wants_probe: bool  # someone is waiting for the rows so far to be vouched for
    wake: Callable[[], None]  # called, from any thread, when there is something new

    @property
    def position(self) -> int:
        """Every row before this one has been taken, or was done already."""

    @property
    def rows_seen(self) -> int: ...

    @property
    def exhausted(self) -> bool: ...

    @property
    def checked(self) -> Checked | None:
        """What the next run may take on trust."""

    def has_passed(self, row: int) -> bool:
        """Whether it is no use waiting for this row."""

    def take(self) -> InputRow | None: ...

    def start(self) -> None: ...

    def close(self) -> None: ...


class InputFeed:
    wants_probe = False

    def __init__(
        self,
        source: Source,
        preparer: Preparer,
        index: RowIndex,
        checked: Checked | None,
        wake: Callable[[], None],
    ) -> None:
        """`checked` is the last run's."""
        self._stamp = source.stamp(preparer.task)
        trusted = checked if checked and checked.stamp == self._stamp else Checked("", 0, None)
        self._to_read = bytes(index.to_read_again(trusted.rows))
        self.total = trusted.total
        self._source = source
        self._preparer = preparer
        self._index = index
        self.wake = wake
        self._window: deque[InputRow] = deque()
        self._read = self._bytes_in = self._bytes_out = 0
        self._ended = self._closed = False
        self.error: BaseException | None = None
        self._room = threading.Event()

    def start(self) -> None:
        for work in (self._fill, self._count):
            threading.Thread(target=work, name="onward-feed", daemon=True).start()

    def close(self) -> None:
        self._closed = True
        self._room.set()

    @property
    def position(self) -> int:
        read = self._read  # first, since the window may fill between the two looks
        return self._window[0].row if self._window else read

    @property
    def rows_seen(self) -> int:
        return self._read

    @property
    def exhausted(self) -> bool:
        return self._ended and not self._window

    @property
    def checked(self) -> Checked | None:
        rows = max(self.position, len(self._to_read))
        return Checked(self._stamp, rows, self.total) if self._stamp and rows >= _TRUSTED_FROM_ROWS else None

    def has_passed(self, row: int) -> bool:
        return self.position > row or self.exhausted

    def take(self) -> InputRow | None:
        if not self._window:
            return None
        row = self._window.popleft()
        self._bytes_out += len(row.fields)
        if not self._room.is_set() and not self._holds(0.5):
            self._room.set()
        return row

    def _holds(self, share: float) -> bool:
        return (
            len(self._window) >= share * _WINDOW_ROWS
            or self._bytes_in - self._bytes_out >= share * _WINDOW_BYTES
        )

    def _fill(self) -> None:
        try:
            for number, source_row in self._source.numbered_rows(self._to_read):
                row = self._preparer.prepare(number, source_row)
                if not self._is_done(row):
                    self._put(row)
                self._read = number + 1
                if self._closed:
                    return
            self.total = self._read = max(self._read, len(self._to_read))
        except BaseException as error:  # the user's own generator may raise anything
            self.error = error
        self._ended = True
        self.wake()

    def _is_done(self, row: InputRow) -> bool:
        index = self._index
        return (
            row.row in index
            and same_request(index.fingerprint(row.row), row.fingerprint)
            and index.has_fields(row.row, row.fields)
        )

    def _put(self, row: InputRow) -> None:
        while self._holds(1.0) and not self._closed:
            self._room.clear()
            self._room.wait(_ROOM_CHECK_S)
        self._bytes_in += len(row.fields)
        self._window.append(row)
        if len(self._window) == 1:
            self.wake()

    def _count(self) -> None:
        if self.total is not None:
            return
        try:
            total = self._source.count()
        except OnwardError:
            return  # the reading thread will meet the same fault, and report it
        if not self._ended:
            self.total = total

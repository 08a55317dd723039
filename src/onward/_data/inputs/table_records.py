"""Cut the lines of a CSV or TSV file into records, going on after one whose quotes are broken."""

import csv
from collections import deque
from collections.abc import Iterator

from msgspec import Struct

from onward._data.inputs.decoding import DamagedArchive
from onward._data.inputs.limits import MAX_ROW_CHARS, TOO_LARGE

NO_SEPARATOR = "\x1f"  # for a table of one column, whose commas are text


class Record(Struct, frozen=True):
    line: int
    text: str
    cells: list[str]
    fault: str | None = None

    @property
    def is_blank(self) -> bool:
        return self.fault is None and not "".join(self.cells).strip()


class Records:
    def __init__(self, lines: Iterator[str], separator: str, *, spaced: bool = False) -> None:
        self._lines = lines
        self._separator = separator
        self._spaced = spaced  # each separator is followed by a space
        self._put_back: deque[str] = deque()
        self._damage: DamagedArchive | None = None
        # The module's limit is one for the process, and its default is less than a long document.
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))

    def __iter__(self) -> Iterator[Record]:
        number = 1
        while line := self._next_line():
            taken = [line]
            if len(line) > MAX_ROW_CHARS:
                yield Record(number, line, [], TOO_LARGE)
            elif '"' not in line:
                yield Record(number, line, self._split(line))
            elif (cells := self._unquote(taken)) is not None:
                yield Record(number, "".join(taken), cells)
            elif self._damage:
                break
            else:
                self._put_back.extendleft(reversed(taken[1:]))
                del taken[1:]
                yield self._with_stray_quotes(number, line)
            number += len(taken)
        if self._damage:
            yield Record(number, "", [], str(self._damage))

    def _next_line(self) -> str:
        try:
            return self._put_back.popleft() if self._put_back else next(self._lines, "")
        except DamagedArchive as damage:
            self._damage = damage
            return ""

    def _split(self, line: str) -> list[str]:
        cells = line.rstrip("\r\n").split(self._separator)
        return [cell.lstrip(" ") for cell in cells] if self._spaced else cells

    def _unquote(self, taken: list[str]) -> list[str] | None:
        """Adds to `taken` the further lines that the record spans."""

        def feed() -> Iterator[str]:
            yield taken[0]
            chars = len(taken[0])
            # Lines that were put back have been tried as the inside of a cell, and would fail the same way.
            while not self._put_back and (line := self._next_line()):
                taken.append(line)
                if (chars := chars + len(line)) > MAX_ROW_CHARS:
                    return
                yield line

        try:
            return next(
                csv.reader(feed(), delimiter=self._separator, skipinitialspace=self._spaced, strict=True)
            )
        except csv.Error:
            return None

    def _with_stray_quotes(self, number: int, line: str) -> Record:
        """Quotes are plain text where they come in pairs, and in TSV, which is often written unquoted."""
        cells = self._split(line)
        if self._separator == "\t" or all(cell.count('"') % 2 == 0 for cell in cells):
            return Record(number, line, cells)
        fault = (
            "a quoted cell is not closed. Write a quote inside one as two quotes, "
            f"and keep a row under {MAX_ROW_CHARS >> 20} MiB"
        )
        return Record(number, line, [], fault)

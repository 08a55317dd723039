"""Gives each row the answer that the job already has for its request, wherever that was in the input."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress, count
from typing import Any
from zlib import crc32

from msgspec import Raw
from msgspec.structs import replace

from onward._journal import entries
from onward._journal.history import History
from onward._journal.index import RowIndex
from onward._protocol.results import FinishedRow
from onward._protocol.rows import InputRow, same_request

_NEAR_DUPLICATES = 1024  # among which a row looks for its own fields, before it takes the next answer
_NAMED_ROWS = 10_000
_UNUSED, _REPLACED = 1, 2


@dataclass(frozen=True)
class Comparison:
    """Of the input with the job's answers. A changed row has the place of one whose answer is now unused."""

    rows: int
    kept: int
    changed: int = 0
    first_changed: str | None = None

    def __str__(self) -> str:
        return f"{self.kept:,} kept, {self.rows - self.kept - self.changed:,} new, {self.changed:,} changed"


class Matcher:
    """Takes the rows in order. Each answer is moved to its row, by a swap with whatever was there.

    So no answer is ever lost: one that no row wants ends up beyond the last row, for a later run to find.
    """

    def __init__(
        self, history: History, append: Callable[..., None], to_match: bytes = b"", *, are_calls: bool = False
    ) -> None:
        """`to_match` has a flag for each of the first rows. Those without it are known to be in place."""
        self.position = 0  # every row before this one has been matched
        self._history, self._index, self._append = history, history.index, append
        self._to_match, self._are_calls = to_match, are_calls
        self._saved: _SavedRequests | None = None  # not needed while each row is where it was
        self._kept = sum(compress(self._index.finished_flags(0, len(to_match)), negated(to_match)))
        self._next_saved = 0  # the row that followed the last one to be recognised
        self._named: dict[int, str] = {}  # the new rows in the places of saved ones
        self._states = bytearray()  # of the saved answers
        self._first_changed: str | None = None
        self._changed = 0

    @classmethod
    def in_memory(cls, history: History, *, are_calls: bool = False) -> "Matcher":
        """Leaves the folder as it is."""

        def apply(*new: entries.Entry) -> None:
            for entry in new:
                if not isinstance(entry, FinishedRow):
                    history.apply(entry, 0, 0)

        return cls(history, apply, are_calls=are_calls)

    def match(self, rows: Sequence[InputRow]) -> None:
        index, swaps, asked, found = self._index, list[int](), [], []
        length = len(index)
        for row in rows:
            if self._saved is None and row.row >= length:
                asked.append(row)
            elif self._saved is None and self._is_in_place(row):
                found.append(row)
            elif self._saved is None and not (index.fingerprint(row.row) or self._are_calls):
                asked.append(row)  # format 1 does not say what an unfinished row was
            else:
                (found if self._fetch(row, swaps) else asked).append(row)
        if swaps:
            self._append(entries.Moved.of(swaps))
        asked += self._bring_up_to_date(found)
        if asked:
            self._append(entries.Asked.of(asked))
        if rows:
            self.position = rows[-1].row + 1

    def comparison(self, rows: int) -> Comparison:
        """Call once no row is left that could want a saved answer. It frees the table of them."""
        if self._saved:
            self._saved, self._changed = None, self._states.count(_REPLACED)
            self._first_changed = self._named.get(self._states.find(_REPLACED))
        return Comparison(rows, self._kept, self._changed, self._first_changed)

    def _is_in_place(self, row: InputRow) -> bool:
        saved = self._index.fingerprint(row.row)
        is_same = same_request(saved, row.fingerprint) or (saved == row.former_fingerprint != 0)
        return is_same and self._index.fields_sum(row.row) == crc32(row.fields)

    def _fetch(self, row: InputRow, swaps: list[int]) -> bool:
        """Swap its request's saved place into its own, or else an empty one. Return whether it had one."""
        if (saved := self._saved) is None:
            saved = self._saved = _SavedRequests(self._index, row.row, self._to_match)
            self._states = self._index.finished_flags(0, self._history.total)
            self._states[: row.row], self._next_saved = bytes(min(row.row, len(self._states))), row.row
        fields_sum, states = crc32(row.fields), self._states
        old = saved.claim(row.fingerprint, fields_sum)
        if old is None and row.former_fingerprint:
            old = saved.claim(row.former_fingerprint, fields_sum, int.__eq__)
        if row.row < len(self._to_match):  # the rows around it have not moved
            self._next_saved = row.row
        if old is None:
            if (old_row := self._next_saved) < len(states) and states[old_row]:
                states[old_row] = _REPLACED
                if len(self._named) < _NAMED_ROWS:
                    self._named[old_row] = row.where
            self._next_saved += 1
            swaps += saved.vacate(row.row)
            return False
        if old < len(states):
            states[old] = 0
        self._next_saved = old + 1
        if (swap := saved.move(old, row.row)) and not self._history.reordered:
            self._append(entries.Reordered())
        swaps += swap
        return True

    def _bring_up_to_date(self, found: list[InputRow]) -> list[InputRow]:
        """An answer is stored with its row's own fields, and an error with its line. Return false matches."""
        index = self._index
        answered = [row for row in found if row.row in index]
        stale = [
            row
            for row in answered
            if index.fields_sum(row.row) != crc32(row.fields)
            or index.fingerprint(row.row) == row.former_fingerprint
            or index.has_failed(row.row)
        ]
        rewritten, false_matches = [], []
        for row, old in zip(stale, self._history.read(row.row for row in stale), strict=True):
            if old.check not in (0, row.check):
                false_matches.append(row)
            elif (new := _as_row(old, row)) != old:
                rewritten.append(replace(new, unverified=row.row in self._history.unverified))
        if rewritten:
            self._append(*rewritten)
        self._kept += len(answered) - len(false_matches)
        return false_matches


class _SavedRequests:
    """Those that no row has claimed yet, sorted by fingerprint. Rows are named by their old numbers."""

    def __init__(self, index: RowIndex, first: int, to_match: bytes) -> None:
        fingerprints, fields_sums = index.requests()
        fingerprints[:first] = array("Q", bytes(8 * first))
        for row in compress(count(first), negated(to_match[first:])):
            fingerprints[row] = 0
        self._rows, self._keys, self._sums = _sorted_by(fingerprints, fields_sums)
        self._claimed = array("I", bytes(4 * len(self._keys)))  # how many, at the start of each run of equals
        self._place_of = array("I", range(len(self._keys)))
        self._row_at = array("I", self._place_of)

    def claim(
        self, fingerprint: int, fields_sum: int, same: Callable[[int, int], bool] = same_request
    ) -> int | None:
        """Identical requests are claimed in their order, but a row that was among them gets its own."""
        keys, sums, rows = self._keys, self._sums, self._rows
        if (first := bisect_left(keys, fingerprint)) == len(keys):
            return None
        place = first + self._claimed[first]
        if place == len(keys) or keys[place] != keys[first] or not same(keys[place], fingerprint):
            return None
        if sums[place] != fields_sum:
            end = bisect_right(keys, keys[place], place, min(len(keys), place + _NEAR_DUPLICATES))
            if fields_sum in sums[place:end]:
                own = sums.index(fields_sum, place, end)
                for column in (sums, rows):
                    column[place : own + 1] = column[own : own + 1] + column[place:own]
        self._claimed[first] += 1
        return rows[place]

    def move(self, row: int, place: int) -> tuple[int, ...]:
        """Return the two places to swap, or nothing."""
        self._extend_to(place)
        if (source := self._place_of[row]) == place:
            return ()
        displaced = self._row_at[place]
        self._place_of[row], self._place_of[displaced] = place, source
        self._row_at[place], self._row_at[source] = row, displaced
        return place, source

    def vacate(self, place: int) -> tuple[int, ...]:
        """What is there goes to the end."""
        self._extend_to(place)
        if self._row_at[place] >= len(self._keys):
            return ()
        self._extend_to(end := len(self._row_at))
        return self.move(end, place)

    def _extend_to(self, place: int) -> None:
        for empty in range(len(self._row_at), place + 1):
            self._row_at.append(empty)
            self._place_of.append(empty)


def _sorted_by(keys: "array[int]", values: "array[int]") -> tuple["array[int]", "array[int]", "array[int]"]:
    """The order, and both arrays in it. Python's own sort would need a gigabyte for ten million."""
    import pyarrow
    import pyarrow.compute

    memory = pyarrow.system_memory_pool()  # which gives back what is freed

    def to_arrow(column: "array[int]", kind: Any) -> Any:
        return pyarrow.Array.from_buffers(kind, len(column), [None, pyarrow.py_buffer(column)])

    def to_array(column: Any, code: str) -> "array[int]":
        (copy := array(code)).frombytes(memoryview(column.buffers()[1])[: column.nbytes].cast("B"))
        return copy

    order = pyarrow.compute.sort_indices(to_arrow(keys, pyarrow.uint64()), memory_pool=memory)
    order = pyarrow.compute.cast(order, pyarrow.uint32(), memory_pool=memory)
    return (
        to_array(order, "I"),
        to_array(pyarrow.compute.take(to_arrow(keys, pyarrow.uint64()), order, memory_pool=memory), "Q"),
        to_array(pyarrow.compute.take(to_arrow(values, pyarrow.uint32()), order, memory_pool=memory), "I"),
    )


def negated(flags: bytes | bytearray) -> bytes:
    return bytes(flags).translate(b"\1" + bytes(255))


def _as_row(old: FinishedRow, row: InputRow) -> FinishedRow:
    outcome = old.outcome
    if (error := outcome.error) and not error.message.startswith(f"{row.where}: "):
        message = f"{row.where}: {error.message.partition(': ')[2]}"
        outcome = replace(outcome, error=replace(error, message=message))
    fingerprint = row.fingerprint if old.fingerprint == row.former_fingerprint else old.fingerprint
    return replace(old, fingerprint=fingerprint, fields=Raw(row.fields), outcome=outcome)

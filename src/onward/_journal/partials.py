"""The saved tokens of unfinished answers. They are kept beside the journal, since they soon go out of date.

Each run appends to a file of its own, in the journal's form of line, and rewrites it when most of it is dead.
"""

import contextlib
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count

import msgspec

from onward._journal.entries import decoded, to_line
from onward._journal.folder import JobFolder
from onward._protocol.partial import PartialAnswer, Written
from onward._protocol.rows import InputRow

_DEAD_TOKENS = 1 << 20  # that the file may hold, beside twice the live ones


class _Line(msgspec.Struct, array_like=True):
    key: int
    row: int
    request: tuple[int, int]  # its fingerprint and its check
    is_claimed: bool  # by that row in this run; if not, the number is from an earlier one
    pieces: list[Written]


_decode = msgspec.json.Decoder(_Line).decode


@dataclass(slots=True, eq=False)
class _Saved:
    key: int
    row: int
    request: tuple[int, int]
    is_claimed: bool
    answer: PartialAnswer = field(default_factory=PartialAnswer)

    def line(self, pieces: list[Written]) -> bytes:
        return to_line(_Line(self.key, self.row, self.request, self.is_claimed, pieces))


class PartialAnswers:
    def __init__(self, folder: JobFolder, epoch: int, is_done: Callable[[int], bool]) -> None:
        """Reads what the run `epoch` left, without the tokens of rows that are done."""
        self._folder, self._epoch = folder, epoch
        self._claimed: dict[int, _Saved] = {}  # by row
        self._unclaimed: dict[tuple[int, int], list[_Saved]] = defaultdict(list)
        self._keys = count()
        self._filed_tokens = self._live_tokens = 0
        for saved in self._read():
            if not (saved.is_claimed and is_done(saved.row)):
                saved.key, saved.is_claimed = next(self._keys), False
                self._unclaimed[saved.request].append(saved)

    def __len__(self) -> int:
        return len(self._all())

    def carry_over(self, epoch: int) -> None:
        """Call once the run has its epoch."""
        self._epoch = epoch
        if self._unclaimed:
            self._rewrite()
        for file in self._folder.partials(epoch).parent.glob("*"):
            if file != self._folder.partials(epoch):
                file.unlink()

    def claim(self, row: InputRow) -> PartialAnswer | None:
        """Each is given out once, so identical sampled rows never share a beginning."""
        if not (self._unclaimed and (candidates := self._unclaimed.get((row.fingerprint, row.check)))):
            return None
        saved = next((each for each in candidates if each.row == row.row), candidates[-1])
        candidates.remove(saved)
        saved.row, saved.is_claimed, self._claimed[row.row] = row.row, True, saved
        self._append([saved.line([])])
        return saved.answer

    def save(self, news: Iterable[tuple[InputRow, PartialAnswer, Written]]) -> None:
        """Each answer already holds its piece."""
        lines = []
        for row, answer, piece in news:
            if (saved := self._claimed.get(row.row)) is None:
                saved = _Saved(next(self._keys), row.row, (row.fingerprint, row.check), True, answer)
                self._claimed[row.row] = saved
            lines.append(saved.line([piece]))
            self._filed_tokens += len(piece.tokens)
        self._append(lines)
        if self._filed_tokens > 2 * self._live_tokens + _DEAD_TOKENS:
            self._rewrite()

    def forget(self, rows: Iterable[int]) -> None:
        for row in rows if self._claimed else ():
            self._claimed.pop(row, None)

    def delete(self) -> None:
        self._claimed.clear()
        self._unclaimed.clear()
        shutil.rmtree(self._folder.partials(self._epoch).parent, ignore_errors=True)

    def _all(self) -> list[_Saved]:
        return [*self._claimed.values(), *(each for same in self._unclaimed.values() for each in same)]

    def _read(self) -> Iterable[_Saved]:
        """Up to the first damage, since a lost line may have replaced tokens that later ones follow."""
        found: dict[int, _Saved] = {}
        with contextlib.suppress(OSError), self._folder.partials(self._epoch).open("rb") as file:
            for text in file:
                if (line := decoded(text, _decode)) is None:
                    break
                saved = found.setdefault(line.key, _Saved(line.key, line.row, line.request, line.is_claimed))
                saved.row, saved.is_claimed = line.row, line.is_claimed
                for piece in line.pieces:
                    saved.answer.add(piece)
        return found.values()

    def _append(self, lines: list[bytes]) -> None:
        (path := self._folder.partials(self._epoch)).parent.mkdir(exist_ok=True)
        with path.open("ab") as file:
            file.writelines(lines)

    def _rewrite(self) -> None:
        live, path = self._all(), self._folder.partials(self._epoch)
        with (draft := path.with_suffix(".new")).open("wb") as file:
            file.writelines(saved.line(saved.answer.pieces()) for saved in live)
        draft.replace(path)
        self._filed_tokens = self._live_tokens = sum(len(saved.answer) for saved in live)

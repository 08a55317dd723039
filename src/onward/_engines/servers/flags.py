"""The user's own flags for a server, and the memory share that remedies move."""

from collections.abc import Sequence
from dataclasses import dataclass

from onward._protocol.remedies import Remedy

_DIRECTIONS = {Remedy.LOWER_MEMORY_SHARE: -1, Remedy.RAISE_MEMORY_SHARE: 1}


@dataclass(frozen=True)
class Flags:
    words: tuple[str, ...]

    def has(self, *names: str) -> bool:
        return any(_name(word) in names for word in self.words)

    def value(self, *names: str) -> str | None:
        """The last one given, as parsers take it."""
        pairs = zip(self.words, [*self.words[1:], None], strict=False)
        values = [word.partition("=")[2] or after for word, after in pairs if _name(word) in names]
        return values[-1] if values else None

    def number(self, *names: str) -> int | None:
        """None for anything but digits, which is for the server to judge."""
        value = self.value(*names) or ""
        return int(value) if value.isdecimal() else None

    def without(self, name: str) -> "Flags":
        """Leave out a flag that takes one value."""
        pairs = zip(self.words, ["", *self.words], strict=False)
        return Flags(
            tuple(word for word, before in pairs if name not in (_name(word), before.replace("_", "-")))
        )


def _name(word: str) -> str:
    return word.partition("=")[0].replace("_", "-")  # vLLM takes both spellings


@dataclass(frozen=True, kw_only=True)
class MemoryShare:
    flag: str
    usual: float  # where the steps start from, unless the user has set it
    step: float
    lowest: float
    highest: float

    def after(self, remedies: Sequence[Remedy], flags: Flags) -> float | None:
        """None if they leave the engine's own or the user's value as it is."""
        try:
            start = share = float(flags.value(self.flag) or self.usual)
        except ValueError:
            return None  # the server will say what is wrong with it
        lowest, highest = min(self.lowest, start), max(self.highest, start)
        for remedy in remedies:
            share = round(min(highest, max(lowest, share + self.step * _DIRECTIONS.get(remedy, 0))), 6)
        return None if share == round(start, 6) else share

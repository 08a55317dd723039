"""The tokens of an answer that is not finished, from which another engine can go on."""

from array import array

from msgspec import Struct

LONG_ANSWER_TOKENS = 512  # an answer that may not be longer than this is cheap to start again


class Written(Struct, frozen=True, array_like=True, gc=False):
    """One choice's tokens from `start` on. They replace any that were known from there."""

    choice: int
    start: int
    tokens: tuple[int, ...]


class PartialAnswer:
    """Of one request, with all its choices."""

    __slots__ = ("choices",)

    def __init__(self) -> None:
        self.choices: dict[int, array[int]] = {}

    def __len__(self) -> int:
        return sum(map(len, self.choices.values()))

    def add(self, written: Written) -> None:
        """One that would leave a gap follows a piece that was lost, and is ignored."""
        tokens = self.choices.setdefault(written.choice, array("I"))
        if written.start <= len(tokens):
            tokens[written.start :] = array("I", written.tokens)

    def pieces(self) -> list[Written]:
        return [Written(choice, 0, tuple(tokens)) for choice, tokens in self.choices.items()]

    def for_request(self, choices: int) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(self.choices.get(choice, ())) for choice in range(choices))

"""Tokenises one text with each of several endings. A call to a server costs far more than its tokens do."""

from collections.abc import Awaitable, Callable, Sequence
from itertools import takewhile

Encode = Callable[[str], Awaitable[list[int]]]

_TAIL_CHARS = 256  # an ending changes the tokens of a word or two
_AGREEING_TOKENS = 4  # before the first that changes


async def tokenize_endings(
    stem: str, endings: Sequence[str], encode: Encode, separator: tuple[str, int] | None
) -> tuple[list[int], list[list[int]]]:
    """Return the tokens of `stem`, and those of `stem + ending` for each ending."""
    if separator and (found := await _in_one_call(stem, endings, encode, separator)):
        return found
    return await encode(stem), [await encode(stem + ending) for ending in endings]


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))


async def _in_one_call(
    stem: str, endings: Sequence[str], encode: Encode, separator: tuple[str, int]
) -> tuple[list[int], list[list[int]]] | None:
    """The stem, its tail, and the tail with each ending, each closed by a special token. None if in doubt."""
    (mark, token), tail = separator, stem[-_TAIL_CHARS:]
    texts = [stem, tail, *(tail + ending for ending in endings)]
    # A special token may swallow the white space before it.
    if any(mark in text or text != text.rstrip() for text in texts):
        return None
    parts: list[list[int]] = [[]]
    for each in await encode("".join(text + mark for text in texts)):
        parts.append([]) if each == token else parts[-1].append(each)
    if len(parts) != len(texts) + 1 or parts[-1]:  # the tokenizer adds tokens of its own at the ends
        return None
    alone, tail_tokens, *tails = parts[:-1]
    wholes = []
    for tokens in tails:
        shared = common_length(tail_tokens, tokens)
        checked = len(tail_tokens) - shared + _AGREEING_TOKENS
        if shared < _AGREEING_TOKENS or alone[-checked:] != tail_tokens[-checked:]:
            return None
        wholes.append(alone[: len(alone) - len(tail_tokens) + shared] + tokens[shared:])
    return alone, wholes

"""The text of a sequence as it is written, and where a stop string cuts it."""

from typing import Any

from onward._protocol.requests import Sampling

_WINDOW_MARGIN_TOKENS = 4  # a window may open in the middle of a character


class Vocabulary:
    def __init__(self, tokenizer: Any, size: int, end_tokens: frozenset[int]) -> None:
        self.size, self.end_tokens = size, end_tokens
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.items()
        self.special = {token: str(text) for token, text in added if text.special}

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def spell(self, token: int) -> str:
        """After itself, since SentencePiece drops the space of a text's first token."""
        return self.decode([token, token]).removeprefix(self.decode([token]))


class Transcript:
    def __init__(self, vocabulary: Vocabulary, sampling: Sampling, lead_in: list[int]) -> None:
        """`lead_in` is the end of a raw prompt, without which SentencePiece drops the first space."""
        self._vocabulary, self._sampling, self._lead_in = vocabulary, sampling, lead_in
        self._window = max((len(stop.encode()) for stop in sampling.stop), default=0) + _WINDOW_MARGIN_TOKENS
        self._shown: list[int] = []
        self._exempt_chars = 0
        self._cut: int | None = None

    @property
    def text(self) -> str:
        return self._decode(self._shown)[: self._cut]

    def spell(self, token: int) -> str:
        return self._vocabulary.spell(token)

    def exempt(self) -> None:
        """Let no stop string count that ends in the text so far."""
        self._exempt_chars = len(self.text)

    def add(self, token: int, may_stop: bool) -> str | None:
        """Return the stop string that the token completes, if any."""
        stops = self._sampling.stop if may_stop else ()
        if self._sampling.skip_special_tokens and (hidden := self._vocabulary.special.get(token)):
            return hidden if hidden in stops else None
        self._shown.append(token)
        # Each token is at least a byte, so the last few are enough to rule a stop out.
        tail = self._decode(self._shown[-self._window :]) if stops else ""
        if not any(stop in tail for stop in stops):
            return None
        text = self.text
        found = ((text.find(stop, max(0, self._exempt_chars - len(stop) + 1)), stop) for stop in stops)
        self._cut, reached = min((each for each in found if each[0] >= 0), default=(None, None))
        return reached

    def _decode(self, tokens: list[int]) -> str:
        decode = self._vocabulary.decode
        return decode(self._lead_in + tokens).removeprefix(decode(self._lead_in))

"""One choice of a reply, as it arrives."""

import re
from typing import Any, NamedTuple

from onward._engines.http.chunks import (
    Delta,
    Logprobs,
    Part,
    Piece,
    Token,
    ToolCall,
    finite,
    whole_characters,
)
from onward._engines.http.refusals import RetryableError
from onward._engines.http.stops import StopFinder
from onward._protocol.requests import Request
from onward._protocol.results import Choice, ErrorCode, RowError

_ABORTED = re.compile("abort|error|cancel|insufficient_system_resource")
_FILTERED = re.compile("content_filter|safety|recitation|prohibited|blocklist|sensitive")
_NO_ROOM = "INPUT_LENGTH_ERROR"  # LMDeploy 0.12 gives this as the answer
_AT_THE_LIMIT = ("length", "max_tokens", "model_length")
_TOKEN_AS_ID = re.compile(r"token_id:(\d{1,10})")
# Some proxies send a token in several events, so the events alone do not show that there are too many.
_MOST_CHARS_PER_TOKEN = 8
_SHOWN_REFUSAL_CHARS = 500


class _Rated(NamedTuple):
    id: int | None
    text: str | None
    logprob: float | None


class Draft:
    def __init__(self, request: Request, *, stop_here: bool) -> None:
        self.tokens = 0  # at least
        self.token_ids: list[int] = []
        self.cut = self.overran = False
        self._request = request
        self._finder = StopFinder(request.sampling.stop) if stop_here else None
        self._pieces: list[str] = []
        self._thoughts: list[str] = []
        self._refusal = ""
        self._chars = 0
        self._at_limit = (0, 0)  # the pieces and thoughts that `max_tokens` allows
        self._taken: list[_Rated] = []
        self._rivals: list[list[_Rated]] = []
        self._calls: dict[int, dict[str, Any]] = {}
        self._finish_reason: str | None = None
        self._stop_reason: Any = None

    def add(self, piece: Piece) -> int:
        """Return how many tokens it held, at least."""
        if self.cut:
            return 0
        delta = piece.delta or piece.message or Delta()
        if isinstance(content := piece.text or delta.content or "", str):
            text, thought = content, delta.reasoning or delta.reasoning_content or ""
        else:
            text, thought = _joined(content), "".join(_joined(part.thinking or []) for part in content)
        self._pieces.append(text)
        if thought:
            self._thoughts.append(thought)
        self._refusal += delta.refusal or ""
        if piece.finish_reason:
            self._finish_reason = piece.finish_reason
            self._stop_reason = piece.matched_stop if piece.stop_reason is None else piece.stop_reason
        logged_ids = self._add_logprobs(piece.logprobs) if piece.logprobs else []
        self.token_ids += (ids := piece.token_ids or piece.output_ids or delta.gen_tokens or logged_ids)
        for position, call in enumerate(delta.tool_calls or ()):
            self._add_call(position if call.index is None else call.index, call)
        tokens = len(ids) or bool(text or thought or delta.tool_calls or delta.refusal)
        self._count(tokens, len(text) + len(thought))
        if self._finder:
            self._cut_at_stop(self._finder.feed(text), ids)
        return tokens

    def cut_to_length(self) -> None:
        """If it is seen to have more than `max_tokens`, and can be cut between two events."""
        most, (pieces, thoughts) = self._request.sampling.max_tokens, self._at_limit
        if self.tokens > most and pieces:
            del self._pieces[pieces:], self._thoughts[thoughts:]
            del self.token_ids[most:], self._taken[most:], self._rivals[most:]
            self.tokens, self._finish_reason, self.cut, self.overran = most, "length", True, True

    def choice(self) -> Choice:
        request, reason = self._request, self._checked_finish()
        asked_stops = (*request.sampling.stop, *request.sampling.stop_token_ids)
        for call in self._calls.values():
            call["function"]["arguments"] = whole_characters(call["function"]["arguments"])
        return Choice(
            whole_characters("".join(self._pieces)),
            reason,
            tool_calls=list(self._calls.values()) or None,
            token_ids=tuple(self.token_ids) if request.token_ids and self.token_ids else None,
            stop_reason=self._stop_reason if self._stop_reason in asked_stops else None,
            reasoning=whole_characters("".join(self._thoughts)) or None,
            **(self._logprobs() if self._taken and (request.logprobs or request.top_logprobs) else {}),
        )

    def _checked_finish(self) -> str:
        if self._finish_reason is None:
            raise RetryableError("its reply ended before the answer did")
        reason = self._finish_reason.lower()
        if self._refusal or reason == "refusal":
            words = " ".join((self._refusal or whole_characters("".join(self._pieces))).split())[
                :_SHOWN_REFUSAL_CHARS
            ]
            raise RowError(ErrorCode.REFUSED, "the model refused to answer" + f": {words}" * bool(words))
        if reason == "parse_error":
            raise RowError(
                ErrorCode.REJECTED, "the server could not parse the tool call that the model wrote"
            )
        if _FILTERED.search(reason):
            raise RowError(ErrorCode.REJECTED, "the server's content filter stopped the answer")
        if reason == "error" and "".join(self._pieces).endswith(_NO_ROOM):
            raise RowError(ErrorCode.PROMPT_TOO_LONG, f"the prompt is longer than the context ({_NO_ROOM})")
        if _ABORTED.search(reason):
            raise RetryableError(f"it ended the answer with finish_reason {reason!r}")
        return "length" if reason in _AT_THE_LIMIT else reason

    def _count(self, tokens: int, chars: int) -> None:
        self.tokens += tokens
        self._chars += chars
        if self.tokens <= (most := self._request.sampling.max_tokens):
            self._at_limit = len(self._pieces), len(self._thoughts)
        elif max(self._chars, self.tokens) > _MOST_CHARS_PER_TOKEN * most:
            self.cut_to_length()

    def _add_logprobs(self, logprobs: Logprobs) -> list[int]:
        """Return the ids that it gives."""
        if values := logprobs.token_logprobs:
            names = dict(enumerate(logprobs.tokens or ()))
            taken = [_rated(Token(names.get(place), logprob=value)) for place, value in enumerate(values)]
            tops = [
                [Token(name, logprob=value) for name, value in (top or {}).items()]
                for top in logprobs.top_logprobs or ()
            ]
        else:
            taken = list(map(_rated, logprobs.content or ()))
            tops = [token.top_logprobs or [] for token in logprobs.content or ()]
        self._taken += taken
        if self._request.top_logprobs:
            self._rivals += [list(map(_rated, top)) for top in tops]
        return [each.id for each in taken if each.id is not None]

    def _add_call(self, index: int, piece: ToolCall) -> None:
        blank = {"id": f"call_{index}", "type": "function", "function": {"name": "", "arguments": ""}}
        call = self._calls.setdefault(index, blank)
        call["id"] = piece.id or call["id"]
        if piece.function:
            call["function"]["name"] = piece.function.name or call["function"]["name"]
            call["function"]["arguments"] += piece.function.arguments or ""

    def _cut_at_stop(self, found: tuple[int, str] | None, ids: list[int]) -> None:
        sampling = self._request.sampling
        if len(ids) == 1 and ids[0] in sampling.stop_token_ids:
            self._pieces.pop()
            self._stop_reason = ids[0]
        elif found and len(self.token_ids or self._pieces) >= sampling.min_tokens:
            end, self._stop_reason = found
            self._pieces = ["".join(self._pieces)[:end]]
        else:
            return
        self._finish_reason, self.cut = "stop", True

    def _logprobs(self) -> dict[str, Any]:
        """Fields of `Choice`: with tokens by id where that is wanted and known, and otherwise by text."""
        request = self._request
        found: dict[str, Any] = {"logprobs": tuple(each.logprob for each in self._taken)}
        if not (request.token_ids and all(each.id is not None for each in self._taken)):
            found["tokens"] = tuple(each.text or "" for each in self._taken)
        tops = [
            _likeliest(*pair, request.top_logprobs) for pair in zip(self._taken, self._rivals, strict=False)
        ]
        if tops and request.token_ids and all(each.id is not None for top in tops for each in top):
            found["top_logprobs"] = tuple({each.id: each.logprob for each in top} for top in tops)
        elif tops:
            found["top_tokens"] = tuple(
                tuple((each.text or "", each.logprob) for each in top) for top in tops
            )
        return found


def _joined(parts: list[Part]) -> str:
    return "".join(part.text or "" for part in parts)


def _rated(token: Token) -> _Rated:
    spelt = _TOKEN_AS_ID.fullmatch(token.token or "")
    return _Rated(int(spelt[1]) if spelt else token.id, token.token, finite(token.logprob))


def _likeliest(taken: _Rated, rivals: list[_Rated], count: int) -> list[_Rated]:
    """vLLM adds the token that was taken to its list, and LMDeploy leaves it out."""
    if not any(each.text == taken.text for each in rivals):
        rivals = [taken, *rivals]
    known = (each for each in rivals if each.logprob is not None)
    return sorted(known, key=lambda each: -(each.logprob or 0.0))[:count]

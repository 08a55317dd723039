"""OpenAI replies, streamed or whole, as outcomes."""

import re
from typing import Any

from onward._engines.http.chunks import Chunk, Delta, Logprobs, Piece, ToolCall, Usage, finite, parse_chunk
from onward._engines.http.refusals import RetryableError
from onward._engines.http.stops import StopFinder
from onward._engines.interface import Meter, Progress
from onward._records.requests import Request
from onward._records.results import Choice, ErrorCode, Outcome, RowError

_FAILED_FINISHES = ("abort", "error")
_REFUSED_FINISHES = {
    "content_filter": "the server's content filter stopped the answer",
    "parse_error": "the server could not parse the tool call that the model wrote",
}
_TOKEN_AS_ID = re.compile(r"token_id:(\d{1,10})")

_Candidates = list[tuple[int | str | None, float | None]]  # tokens, by id or by text


class _Draft:
    """One choice, as it arrives."""

    def __init__(self, request: Request, *, stop_here: bool) -> None:
        self.token_ids: list[int] = []
        self.begun = self.cut = False
        self._request = request
        self._finder = StopFinder(request.sampling.stop) if stop_here else None
        self._pieces: list[str] = []
        self._logprobs: list[float | None] = []
        self._candidates: list[_Candidates] = []
        self._calls: dict[int, dict[str, Any]] = {}
        self._finish_reason: str | None = None
        self._stop_reason: Any = None

    def add(self, piece: Piece) -> int:
        """Return how many tokens it held, at least."""
        delta = piece.delta or piece.message or Delta()
        self._pieces.append(text := piece.text or delta.content or "")
        self._finish_reason = piece.finish_reason or self._finish_reason
        if piece.finish_reason:
            self._stop_reason = piece.matched_stop if piece.stop_reason is None else piece.stop_reason
        logged_ids = self._add_logprobs(piece.logprobs) if piece.logprobs else []
        self.token_ids += (ids := piece.token_ids or piece.output_ids or logged_ids)
        for position, call in enumerate(delta.tool_calls or ()):
            self._add_call(position if call.index is None else call.index, call)
        if self._finder:
            self._cut_at_stop(self._finder.feed(text), ids)
        return len(ids) or bool(text or delta.reasoning or delta.reasoning_content or delta.tool_calls)

    def choice(self) -> Choice:
        request, reason = self._request, self._finish_reason
        if reason is None:
            raise RetryableError("its reply ended before the answer did")
        if reason in _FAILED_FINISHES:
            raise RetryableError(f"it ended the answer with finish_reason {reason!r}")
        if reason in _REFUSED_FINISHES:
            raise RowError(ErrorCode.REJECTED, _REFUSED_FINISHES[reason])
        asked_stops = (*request.sampling.stop, *request.sampling.stop_token_ids)
        return Choice(
            "".join(self._pieces),
            reason,
            tool_calls=list(self._calls.values()) or None,
            logprobs=tuple(self._logprobs) or None,
            token_ids=tuple(self.token_ids) if request.token_ids and self.token_ids else None,
            top_logprobs=self._top_logprobs() if request.top_logprobs else None,
            stop_reason=self._stop_reason if self._stop_reason in asked_stops else None,
        )

    def _add_logprobs(self, logprobs: Logprobs) -> list[int]:
        tokens = logprobs.content or []
        self._logprobs += map(finite, logprobs.token_logprobs or [token.logprob for token in tokens])
        if self._request.top_logprobs:
            self._candidates += [list((top or {}).items()) for top in logprobs.top_logprobs or ()] or [
                [(top.token if top.id is None else top.id, top.logprob) for top in token.top_logprobs or ()]
                for token in tokens
            ]
        return [token.id for token in tokens if token.id is not None]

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

    def _top_logprobs(self) -> tuple[dict[int, float], ...]:
        tops = [_by_id(candidates) for candidates in self._candidates]
        return tuple(dict(top[: self._request.top_logprobs]) for top in tops)


def _by_id(candidates: _Candidates) -> list[tuple[int, float]]:
    known = [(_id_of(token), value) for token, raw in candidates if (value := finite(raw)) is not None]
    return sorted(known, key=lambda pair: -pair[1])


def _id_of(token: int | str | None) -> int:
    if isinstance(token, int):
        return token
    if spelt := _TOKEN_AS_ID.fullmatch(token or ""):
        return int(spelt[1])
    raise RowError(ErrorCode.REJECTED, "the server does not name the tokens of top_logprobs by their ids")


class Reply:
    """Builds up one generation. Its methods raise RetryableError and RowError."""

    def __init__(
        self, request: Request, progress: Progress, meter: Meter, *, stop_here: bool = False
    ) -> None:
        self.cut = False  # it has reached a stop that the server does not know of, so hang up
        self._request = request
        self._progress = progress
        self._meter = meter
        self._stop_here = stop_here
        self._drafts: dict[int, _Draft] = {}
        self._usage = Usage()
        self._prompt_ids: list[int] | None = None
        self._seen_tokens = self._begun = 0

    def close(self) -> None:
        self._meter.streaming -= self._begun

    def add(self, data: bytes) -> None:
        chunk = parse_chunk(data)
        for piece in chunk.choices or ():
            if (draft := self._drafts.get(piece.index)) is None:
                draft = self._drafts[piece.index] = _Draft(self._request, stop_here=self._stop_here)
            if tokens := draft.add(piece):
                if not draft.begun:
                    draft.begun = True
                    self._begun += 1
                    self._meter.streaming += 1
                self._seen_tokens += tokens
                self._progress.steps += 1
                self._meter.generated += tokens
            self._prompt_ids = piece.prompt_token_ids or self._prompt_ids
            self.cut |= draft.cut
        self._add_totals(chunk)

    def outcome(self) -> Outcome:
        choices = tuple(draft.choice() for _, draft in sorted(self._drafts.items()))
        if not choices:
            raise RetryableError("its reply held no answer")
        generated = self._usage.completion_tokens or self._seen_tokens
        if not generated and choices[0].finish_reason == "length":
            # This is how LMDeploy 0.7 refuses an over-long prompt.
            raise RowError(ErrorCode.PROMPT_TOO_LONG, "the server had no room for even one new token")
        self._meter.generated += max(0, generated - self._seen_tokens)
        prompt_ids = tuple(self._prompt_ids or self._request.prompt_ids or ())
        return Outcome(
            choices=choices,
            prompt_tokens=self._usage.prompt_tokens or len(prompt_ids),
            completion_tokens=generated,
            prompt_ids=prompt_ids if self._request.token_ids and prompt_ids else None,
        )

    def _add_totals(self, chunk: Chunk) -> None:
        if chunk.prompt_progress:
            self._progress.steps += 1
        elif timings := chunk.timings:
            self._usage = Usage(timings.cache_n + timings.prompt_n, timings.predicted_n)
        self._usage = chunk.usage or self._usage
        self._prompt_ids = chunk.prompt_token_ids or self._prompt_ids
        if all_ids := chunk.sglext:
            self._prompt_ids = all_ids.input_ids or self._prompt_ids
            for (_, draft), ids in zip(sorted(self._drafts.items()), all_ids.output_ids or (), strict=False):
                draft.token_ids = ids

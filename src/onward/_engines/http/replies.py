"""OpenAI replies, streamed or whole, as outcomes."""

from collections.abc import Sequence

from msgspec.structs import replace

from onward._engines.http.chunks import Chunk, Piece, Usage
from onward._engines.http.drafts import Draft
from onward._engines.http.refusals import RetryableError
from onward._engines.interface import Meter, Progress, TokenLog
from onward._protocol.requests import Request
from onward._protocol.results import Choice, ErrorCode, Outcome, RowError


class Reply:
    """Builds up one generation. Its methods raise RetryableError and RowError."""

    def __init__(
        self,
        request: Request,
        progress: Progress,
        meter: Meter,
        *,
        stop_here: bool = False,
        logs: Sequence[TokenLog] = (),
    ) -> None:
        self.cut = False  # the answer has ended although the server goes on, so hang up
        self.overran = False  # the server wrote past `max_tokens`
        self._request = request
        self._progress = progress
        self._meter = meter
        self._stop_here = stop_here
        self._logs = logs
        self._drafts: dict[int, Draft] = {}
        self._usage = Usage()
        self._prompt_ids: list[int] | None = None
        self._seen_tokens = 0

    def close(self) -> None:
        self._meter.streaming -= sum(draft.tokens > 0 for draft in self._drafts.values())

    def add(self, chunk: Chunk) -> None:
        for piece in chunk.choices or ():
            if (draft := self._drafts.get(piece.index)) is None:
                draft = self._drafts[piece.index] = Draft(self._request, stop_here=self._stop_here)
            known = len(draft.token_ids)
            if tokens := draft.add(piece):
                self._meter.streaming += draft.tokens == tokens
                self._seen_tokens += tokens
                self._progress.steps += 1
                self._meter.generated += tokens
            if self._logs:
                self._log(piece, draft, known, chunk.usage)
            self._prompt_ids = piece.prompt_token_ids or self._prompt_ids
            self.cut = draft.cut and all(each.cut for each in self._drafts.values())
        self._add_totals(chunk)

    def outcome(self) -> Outcome:
        if not (drafts := [draft for _, draft in sorted(self._drafts.items())]):
            raise RetryableError("its reply held no answer")
        generated = self._usage.completion_tokens or self._seen_tokens
        if (self._usage.completion_tokens or 0) > self._request.sampling.max_tokens * len(drafts):
            for draft in drafts:
                draft.cut_to_length()
        if any(draft.overran for draft in drafts):
            self.overran, generated = True, sum(draft.tokens for draft in drafts)
        choices = tuple(draft.choice() for draft in drafts)
        if len(choices) > 1:
            choices = self._counted(choices, [draft.tokens for draft in drafts], generated)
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

    def _log(self, piece: Piece, draft: Draft, known: int, usage: Usage | None) -> None:
        """llama.cpp's stream skips a token that ends within a character, which only its count shows."""
        counted = usage.completion_tokens if usage and len(self._logs) == 1 else None
        if draft.tokens != len(draft.token_ids) or counted not in (None, draft.tokens):
            self._logs = ()
        elif not (piece.finish_reason or draft.cut) and 0 <= piece.index < len(self._logs):
            self._logs[piece.index].tokens += draft.token_ids[known:]

    def _counted(self, choices: tuple[Choice, ...], seen: list[int], generated: int) -> tuple[Choice, ...]:
        """A server counts only their sum. An event may hold several tokens, so ours must add up to that."""
        if sum(seen) != generated:
            return choices
        return tuple(
            replace(each, completion_tokens=count) for each, count in zip(choices, seen, strict=True)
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

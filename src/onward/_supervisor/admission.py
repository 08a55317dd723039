"""Keeps a server's batch full, with a short queue behind it. Rows beyond that wait here."""

import asyncio

from onward._engines.interface import Engine, Progress
from onward._engines.samples import joined, some_samples, together
from onward._protocol.replica_messages import Room
from onward._protocol.requests import Request
from onward._protocol.results import Outcome
from onward._supervisor.samples import Part, SampleQueue, sends_first_sample_ahead
from onward._supervisor.window import Window

# A front end takes all the requests that it has through each stage in turn. Given hundreds at once, it passes
# none to an idle GPU for half a second. This pace is about as fast as it can take them.
_RAMP_SEQUENCES = 32
_RAMP_STEP_S = 0.03


class Admission:
    def __init__(self, engine: Engine, window: Window) -> None:
        self._engine = engine
        self._window = window
        self._queue = SampleQueue()
        self._turns: dict[Part, asyncio.Future[None]] = {}
        self._seen_finished = self._rows = self._sequences = 0
        self._ramp = _RAMP_SEQUENCES
        self._ramping: asyncio.TimerHandle | None = None

    @property
    def room(self) -> Room:
        """Rows with several samples outnumber what the engine holds, so that there is a choice among them."""
        batch_rows = self._window.batch * self._rows // self._sequences if self._rows else self._window.batch
        return Room(batch=max(1, batch_rows), rows=self._window.size)

    @property
    def is_well_fed(self) -> bool:
        """At least half of its queue is left."""
        window = self._window
        return 2 * (self._queue.sent - window.batch) >= max(1, window.size - window.batch)

    def observe(self, tick_s: float, *, preparing: int) -> None:
        queue = self._queue
        finished, self._seen_finished = queue.finished - self._seen_finished, queue.finished
        running = min(self._engine.meter.running, queue.sent)
        self._window.observe(tick_s, running=running, sent=queue.sent, preparing=preparing, finished=finished)
        self._admit()

    async def answer(self, request: Request, progress: Progress) -> Outcome:
        self._rows += 1
        self._sequences += request.sequences
        if not sends_first_sample_ahead(request):
            part = Part(request.sequences)
            return await self._answer_part(request, progress, part, [part])
        first = Part(1)
        parts = [first, others := Part(request.sequences - 1, first)]
        asked = [(some_samples(request, 0, 1), first), (some_samples(request, 1, others.sequences), others)]
        return joined(await together(self._answer_part(each, progress, part, parts) for each, part in asked))

    async def _answer_part(
        self, request: Request, progress: Progress, part: Part, row: list[Part]
    ) -> Outcome:
        turn = self._turns[part] = asyncio.get_running_loop().create_future()
        self._queue.add(part)
        try:
            if len(row) > 1:  # the first samples of rows that came with this one are yet to be added
                asyncio.get_running_loop().call_soon(self._admit)
            else:
                self._admit()
            progress.resting = not _in_engine(row)
            await turn
            progress.resting = False
            return await self._engine.answer(request, progress)
        finally:
            del self._turns[part]
            self._queue.end(part)
            progress.resting = not _in_engine(row)
            self._admit()

    def _admit(self) -> None:
        if not self._turns:
            self._ramp = _RAMP_SEQUENCES
        while part := self._queue.take(min(self._ramp, self._window.size)):
            if not (turn := self._turns[part]).cancelled():
                turn.set_result(None)
        if self._ramp <= self._queue.sent < self._window.size and not self._ramping:
            self._ramping = asyncio.get_running_loop().call_later(_RAMP_STEP_S, self._ramp_up)

    def _ramp_up(self) -> None:
        self._ramp, self._ramping = self._ramp + _RAMP_SEQUENCES, None
        self._admit()


def _in_engine(parts: list[Part]) -> bool:
    return any(part.sent_after is not None and not part.ended for part in parts)

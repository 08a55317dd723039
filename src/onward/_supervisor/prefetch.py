"""Keeps spare rows on hand for a quick server at a URL, so that it does not wait for the coordinator."""

import asyncio

from onward._engines.interface import Engine, Progress
from onward._protocol.replica_messages import Room
from onward._protocol.requests import Request
from onward._protocol.results import Outcome

_MOST_SPARE_ROUNDS = 3


class Prefetch:
    """The server never has more than `concurrency` rows. A slow one gets no spare rows."""

    is_well_fed = False

    def __init__(self, engine: Engine, concurrency: int) -> None:
        self.room = Room(batch=concurrency, rows=concurrency)
        self._engine = engine
        self._places = asyncio.Semaphore(concurrency)
        self._finished = 0  # since the last tick

    def observe(self, tick_s: float, *, preparing: int) -> None:
        batch = self.room.batch
        rounds, self._finished = min(self._finished // batch, _MOST_SPARE_ROUNDS), 0
        self.room = Room(batch=batch, rows=batch * (1 + rounds))

    async def answer(self, request: Request, progress: Progress) -> Outcome:
        progress.resting = True
        await self._places.acquire()
        try:
            progress.resting = False
            return await self._engine.answer(request, progress)
        finally:
            self._finished += 1
            self._places.release()

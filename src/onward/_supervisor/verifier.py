"""Probes a serving engine from time to time, and says which of its answers and tokens are then sound."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from onward._engines.interface import Engine
from onward._protocol.replica_messages import Verified
from onward._protocol.settings import EngineSettings
from onward._supervisor.prober import Prober
from onward._supervisor.soundness import SHORTEST_INTERVAL_S, probe_interval_s
from onward._supervisor.workload import Mark, Workload

_TICK_S = 0.25
_DOUBT_INTERVAL_S = 1.0  # between probes, if a healthy model keeps repeating itself
_PAID_INTERVAL_S = 5.0
_UNSAVED_TOKENS = 256  # of one answer, which are worth a probe before its time
_OVERTAKEN_TOKENS = 128  # that an answer writes while the probe waits, before rows make way for it


class Verifier:
    def __init__(
        self,
        engine: Engine,
        workload: Workload,
        prober: Prober,
        settings: EngineSettings,
        send: Callable[[Verified], None],
        wanted: asyncio.Event,
    ) -> None:
        self._engine, self._workload, self._prober = engine, workload, prober
        self._settings, self._send, self._wanted = settings, send, wanted
        self._verified = 0
        self._ready_at = self._probed_at = time.monotonic()

    async def run(self) -> None:
        """Raises CorruptError. With probes off, tokens count as sound at once, as answers do."""
        while True:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._wanted.wait(), _TICK_S)
            if self._workload.held:
                await asyncio.sleep(self._probed_at + _DOUBT_INTERVAL_S - time.monotonic())
            elif not (self._wanted.is_set() or self._is_due()):
                continue
            self._wanted.clear()
            self._probed_at = time.monotonic()
            mark = await self._probe() if self._settings.probes else self._workload.mark()
            self._verified = mark.delivered
            self._send(Verified(mark.delivered, self._workload.confirm(mark)))

    def _is_due(self) -> bool:
        waited_s, workload, settings = time.monotonic() - self._probed_at, self._workload, self._settings
        if settings.is_url:
            least_s, interval_s = _PAID_INTERVAL_S, probe_interval_s(self._prober.cost_s)
        else:
            least_s, interval_s = 0.0, probe_interval_s(self._prober.cost_s, len(workload))
        # More often at first, so that an engine or a job that soon dies has still got somewhere.
        interval_s = max(least_s, min(interval_s, self._probed_at - self._ready_at))
        if waited_s < min(interval_s, SHORTEST_INTERVAL_S):
            return False
        unsaved = workload.most_unsaved_tokens()
        has_news = unsaved or (settings.probes and workload.delivered > self._verified)
        return unsaved >= _UNSAVED_TOKENS or bool(has_news and waited_s >= interval_s)

    async def _probe(self) -> Mark:
        """It speaks for all that was written before it began, which is later than it was sent."""
        workload, progress = self._workload, self._prober.progress
        mark, steps = workload.mark(), progress.steps
        unsaved = workload.most_unsaved_tokens()
        check = asyncio.create_task(self._prober.check())
        try:
            while not (await asyncio.wait([check], timeout=_TICK_S))[0] and progress.steps == steps:
                if (now_unsaved := workload.most_unsaved_tokens()) > unsaved:  # so it streams, in order
                    mark = workload.mark()
                if now_unsaved - unsaved >= _OVERTAKEN_TOKENS:
                    unsaved = now_unsaved
                    self._engine.make_way()
            await check
        finally:
            check.cancel()
        return mark

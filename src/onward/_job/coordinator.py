"""The loop at the centre of a job: take in results, hand out rows, and say how it is going."""

import contextlib
import queue
import socket
import time
from collections.abc import Callable

from msgspec.structs import replace

from onward._job.backlog import Backlog
from onward._job.feed import Feed
from onward._job.fleet import Fleet
from onward._job.pace import Pace
from onward._job.plan import Plan
from onward._job.recorder import Recorder
from onward._journal import entries
from onward._pool.ledger import Ledger, Phase
from onward._protocol.status import JobState, ReplicaState, ReplicaStatus, Status

_TICK_S = 0.2
_TALLY_INTERVAL_S = 2.0  # the most time that the ledger forgets if the job is killed


class Coordinator:
    def __init__(
        self,
        plan: Plan,
        make_feed: Callable[[Callable[[], None]], Feed],
        marker: str,
        recorder: Recorder,
        preparing_s: float,
    ) -> None:
        settings, history = plan.settings, recorder.history
        self.settled = 0  # every row before this one has its final result
        self._recorder = recorder
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._feed = make_feed(self.wake)
        self._ledger = Ledger(history.time, preparing_s)
        self._pace = Pace()
        backlog = Backlog(self._feed, recorder)
        self._fleet = Fleet(settings, plan.placement, backlog, recorder, self._ledger, marker, self.wake)
        self._clock = self._tallied_at = time.monotonic()
        self.status = self._status()

    @property
    def input_error(self) -> BaseException | None:
        """What cut the input short. The rows before it are run all the same."""
        return self._feed.error

    @property
    def has_unvouched_rows(self) -> bool:
        return self._fleet.has_unvouched_rows

    def wake(self) -> None:
        """Safe in any thread, and in a signal handler."""
        self._wakes.put(None)

    def run(self, keep_going: Callable[[], bool]) -> bool:
        """Return whether every row has ended. Whatever happens, the engines are stopped afterwards."""
        fleet, ticked_at = self._fleet, 0.0
        self._feed.start()
        try:
            while True:
                fleet.listen(self._elapsed_s())
                if not keep_going():
                    return False
                fleet.supply()
                if fleet.is_done():
                    return True
                shown = [replica.state for replica in self.status.replicas]
                if self._clock - ticked_at >= _TICK_S or fleet.states != shown:
                    ticked_at = self._clock
                    self._tick()
                self._sleep()
        finally:
            self._feed.close()
            fleet.stop()
            self._settle()

    def tally(self) -> None:
        """Call once `run` has returned."""
        self._ledger.spend(self._elapsed_s(), {"": Phase.IDLE})
        self._tally()

    def _tally(self) -> None:
        recorder, self._tallied_at = self._recorder, self._clock
        if (total := self._total()) != recorder.history.counted:
            recorder.append(entries.Counted(total))
        if (checked := self._feed.checked) and checked != recorder.history.checked:
            recorder.append(checked)
        recorder.append(
            entries.Tallied(time.time(), self._ledger.times(), recorder.finished, recorder.generated)
        )

    def _sleep(self) -> None:
        with contextlib.suppress(queue.Empty):
            self._wakes.get(timeout=_TICK_S)
        for _ in range(self._wakes.qsize()):
            self._wakes.get()

    def _elapsed_s(self) -> float:
        before, self._clock = self._clock, time.monotonic()
        return self._clock - before

    def _tick(self) -> None:
        if (
            self._clock - self._tallied_at >= _TALLY_INTERVAL_S
            or self._total() != self._recorder.history.total
        ):
            self._tally()
        self._settle()
        self.status = self._status()
        self._record_shifts(self.status.replicas)
        self._recorder.history.folder.write_snapshot(socket.gethostname(), self.status)

    def _record_shifts(self, replicas: list[ReplicaStatus]) -> None:
        for replica in replicas:
            idle = replica.state is ReplicaState.SERVING and not replica.in_flight
            last = self._recorder.history.shifts.get(replica.name)
            if not last or (last.host, last.state, last.idle) != (replica.host, replica.state, idle):
                self._recorder.append(
                    entries.Shifted(time.time(), replica.name, replica.host, replica.state, idle)
                )

    def _settle(self) -> None:
        first_open = min(self._recorder.history.index.first_pending(self.settled), self._feed.position)
        first_unvouched = self._fleet.first_unvouched_row
        self.settled = first_open if first_unvouched is None else min(first_open, first_unvouched)

    def _total(self) -> int:
        """Until the input has been counted, the most that is known."""
        counted = self._feed.total
        return max(self._recorder.history.total if counted is None else counted, self._feed.rows_seen)

    def _status(self) -> Status:
        recorder = self._recorder
        status = recorder.history.status()
        rates = self._pace.rates(
            self._clock, rows=recorder.finished, tokens=recorder.generated, pending=status.rows.pending
        )
        return replace(
            status,
            state=JobState.RUNNING,
            replicas=self._fleet.statuses(),
            time=self._ledger.times(),
            rates=rates,
        )

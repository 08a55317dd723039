"""Which replicas are in use: adds them, starts them in waves, benches the bad ones and recalls them."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from onward._job.checkup import check_up
from onward._job.commons import Commons
from onward._job.inquiry import move_cases
from onward._job.lane import Lane
from onward._job.replica import GaveUp, Replica
from onward._pool.placement.interface import Placement
from onward._protocol.errors import OnwardError
from onward._protocol.settings import Settings
from onward._protocol.status import ReplicaState
from onward._supervisor.startup import QUIET_LIMIT_S
from onward._supervisor.watchdog import counted_time

_REVIEW_INTERVAL_S = 5.0
_BENCH_S = 600.0
_BENCH_BACKOFF = 4.0
_SHORTAGE_AFTER_S = 10.0  # Ray places an actor in a second or two
_SHORTAGE_INTERVAL_S = 300.0


@dataclass(frozen=True)
class Bench:
    reason: str
    until_s: float
    can_work: bool  # only badly


class Roster:
    def __init__(
        self,
        settings: Settings,
        placement: Placement,
        commons: Commons,
        marker: str,
        wake: Callable[[], None],
    ) -> None:
        self.lanes: dict[str, Lane] = {}
        self.benched: dict[str, Bench] = {}
        self._settings, self._placement, self._commons = settings, placement, commons
        self._marker, self._wake = marker, wake
        self._benchings: Counter[str] = Counter()
        self._checked_up = False
        self._reviewed_at_s = self._short_s = self._stranded_s = 0.0
        self._shortage_due_s = _SHORTAGE_AFTER_S
        self._pioneer: Lane | None = None  # the first to serve
        move_cases(commons.recorder, [_name(number) for number in range(placement.replicas)])
        self._grow()

    @property
    def in_use(self) -> list[Lane]:
        return [lane for name, lane in self.lanes.items() if name not in self.benched]

    def listen(self, elapsed_s: float) -> None:
        for lane in self.in_use:
            try:
                lane.listen(elapsed_s)
            except GaveUp as error:
                self._gave_up(lane, error)
        self._grow()
        self._review()
        self._watch_shortage(counted_time(elapsed_s))
        lanes, commons = self.in_use, self._commons
        commons.active = frozenset(lane.name for lane in lanes if not lane.replica.unplaced)
        commons.serving = frozenset(lane.name for lane in lanes if lane.serving)
        self._pioneer = self._pioneer or next((lane for lane in lanes if lane.serving), None)

    def start_engines(self) -> None:
        """Of the replicas that have none, and have rows to run."""
        commons, lanes = self._commons, self.in_use
        stopped = [
            lane for lane in lanes if lane.replica.state is ReplicaState.STOPPED and self.is_needed(lane)
        ]
        for lane in sorted(stopped, key=lambda lane: commons.starts.turn(lane.name)):
            try:
                if self._may_start(lane, lanes):
                    self._start(lane)
            except GaveUp as error:
                self._gave_up(lane, error)

    def is_needed(self, lane: Lane) -> bool:
        commons = self._commons
        return bool(lane.inquiry.has_rows_to_run or commons.backlog or commons.appeals.are_for(lane.name))

    def stop(self) -> None:
        for lane in self.lanes.values():
            lane.replica.hang_up()
        for lane in self.lanes.values():
            lane.replica.stop()

    def _grow(self) -> None:
        folder = self._commons.recorder.history.folder
        for number in range(len(self.lanes), self._placement.replicas):
            self._open_lane(Replica(_name(number), self._placement, folder, self._marker, self._wake), number)

    def _open_lane(self, replica: Replica, number: int) -> None:
        settings = self._placement.settings_for(number, self._settings)
        self.lanes[replica.name] = Lane(replica, settings, self._commons)

    def _may_start(self, lane: Lane, lanes: list[Lane]) -> bool:
        starts, now_s = self._commons.starts, self._commons.now_s
        if (host := lane.replica.find_host()) is None:
            return False
        if lane.replica.has_served:
            return not starts.paused(now_s)
        first_starts = [other.replica.host for other in lanes if other.replica.state is ReplicaState.STARTING]
        return starts.may_start(host.identity, [other.identity for other in first_starts if other], now_s)

    def _start(self, lane: Lane) -> None:
        if not self._checked_up:
            recorder = self._commons.recorder
            check_up(lane.inquiry.medic.settings, recorder.history.folder.path, recorder.notify)
            self._checked_up = True
        if self._pioneer and not lane.replica.has_served:
            lane.inquiry.learn_from(self._pioneer.inquiry)
        lane.start()

    def _gave_up(self, lane: Lane, error: GaveUp) -> None:
        """Until some replica has started, a failure is taken for the job's, unless it is clearly a GPU's."""
        reserves = any(bench.can_work for bench in self.benched.values())
        if not (len(self.in_use) > 1 or reserves) or not (self._commons.starts.proven or error.device):
            raise OnwardError(str(error)) from None
        self._bench(lane, str(error), can_work=False)

    def _bench(self, lane: Lane, reason: str, *, can_work: bool) -> None:
        lane.retire()
        wait_s = _BENCH_S * _BENCH_BACKOFF ** self._benchings[lane.name]
        self._benchings[lane.name] += 1
        self.benched[lane.name] = Bench(reason, self._commons.now_s + wait_s, can_work)
        self._commons.tell(
            f"{lane.name} is benched. {reason}\n"
            f"  The job goes on without it, and tries it again in {wait_s / 60:,.0f} minutes."
        )

    def _review(self) -> None:
        commons = self._commons
        if self.benched:
            nobody = all(lane.replica.unplaced for lane in self.in_use)
            for name, bench in list(self.benched.items()):
                if commons.now_s >= bench.until_s or (nobody and bench.can_work):
                    self._recall(name)
        if commons.now_s - self._reviewed_at_s < _REVIEW_INTERVAL_S and not commons.appeals.overruled:
            return
        self._reviewed_at_s = commons.now_s
        for name in commons.appeals.take_overruled():
            self.lanes[name].standing.overruled()
        for lane in (lanes := self.in_use):
            peers = [peer.standing for peer in lanes if peer is not lane and peer.serving]
            if complaint := lane.standing.complaint(peers, case_is_open=lane.inquiry.has_case):
                self._bench(lane, complaint, can_work=True)

    def _recall(self, name: str) -> None:
        del self.benched[name]
        self._commons.starts.forgive(name)
        self._open_lane(self.lanes[name].replica, list(self.lanes).index(name))
        self._commons.tell(f"{name} is back from the bench.")

    def _watch_shortage(self, tick_s: float) -> None:
        lanes = self.in_use
        waiting = [lane.name for lane in lanes if lane.replica.unplaced]
        self._short_s = self._short_s + tick_s if waiting else 0.0
        self._stranded_s = self._stranded_s + tick_s if len(waiting) == len(lanes) else 0.0
        if not waiting:
            self._shortage_due_s = _SHORTAGE_AFTER_S
        elif self._stranded_s >= (self._settings.engine.start_timeout_s or QUIET_LIMIT_S):
            raise OnwardError(
                f"No replica could be placed in {self._stranded_s:.0f} s. {self._placement.shortage()}\n"
                "If nodes are on their way, allow more time with --start-timeout."
            )
        elif self._short_s >= self._shortage_due_s:
            self._shortage_due_s += _SHORTAGE_INTERVAL_S
            self._commons.tell(f"No place yet for {', '.join(waiting)}. {self._placement.shortage()}")


def _name(number: int) -> str:
    return f"r{number}"

"""Deals the one queue to all the replicas. It has no clock of its own, so a simulation can drive it."""

import math
from collections.abc import Callable

from msgspec.structs import replace

from onward._job.backlog import Backlog
from onward._job.commons import Commons
from onward._job.lane import Lane
from onward._job.recorder import Recorder
from onward._job.roster import Roster
from onward._pool.ledger import Ledger, Phase
from onward._pool.placement.interface import Placement
from onward._pool.recovery.starts import Starts
from onward._pool.shares import deal
from onward._protocol.settings import Settings
from onward._protocol.status import ReplicaState, ReplicaStatus

_HAND_OVER_AFTER_S = 10.0  # a quicker restart is not worth the risk to a healthy engine


class Fleet:
    def __init__(
        self,
        settings: Settings,
        placement: Placement,
        backlog: Backlog,
        recorder: Recorder,
        ledger: Ledger,
        marker: str,
        wake: Callable[[], None],
    ) -> None:
        self._commons = Commons(backlog, recorder, ledger, Starts(independent=settings.engine.is_url))
        self._roster = Roster(settings, placement, self._commons, marker, wake)
        self._fair_share = 1

    @property
    def first_unvouched_row(self) -> int | None:
        firsts = [lane.unvouched.first_row for lane in self._roster.in_use]
        return min((row for row in firsts if row is not None), default=None)

    @property
    def has_unvouched_rows(self) -> bool:
        """Safe in any thread."""
        return any(lane.unvouched for lane in list(self._roster.lanes.values()))

    @property
    def states(self) -> list[ReplicaState]:
        return [self._state(lane) for lane in self._roster.lanes.values()]

    def listen(self, elapsed_s: float) -> None:
        lanes = self._roster.lanes.values()
        phases = {lane.name: self._phase(lane) for lane in lanes if not lane.replica.unplaced}
        self._commons.ledger.spend(elapsed_s, phases or {"": Phase.STARTING})
        self._commons.now_s += elapsed_s
        self._roster.listen(elapsed_s)

    def supply(self) -> None:
        commons = self._commons
        commons.backlog.refill()
        lanes = [lane for lane in self._roster.in_use if lane.inquiry.gather()]
        if commons.appeals:
            commons.finish(lost := commons.appeals.dismiss(commons.active))
            commons.check_errors(lost)
        self._roster.start_engines()
        serving = [lane for lane in lanes if lane.serving]
        self._deal([lane for lane in serving if lane.inquiry.admits_others])
        for lane in lanes:
            if lane.inquiry.has_case:
                self._pursue_case(lane, serving)
        for lane in serving:
            lane.ask_for_probe()

    def is_done(self) -> bool:
        return (
            self._commons.backlog.exhausted
            and not self._commons.appeals
            and not any(
                lane.in_flight or lane.unvouched or lane.inquiry.has_case for lane in self._roster.in_use
            )
        )

    def stop(self) -> None:
        self._roster.stop()

    def statuses(self) -> list[ReplicaStatus]:
        return [self._status(lane) for lane in self._roster.lanes.values()]

    def _deal(self, lanes: list[Lane]) -> None:
        backlog, appeals = self._commons.backlog, self._commons.appeals
        if appeals:
            for lane in lanes:
                lane.send(appeals.take(lane.name, lane.limit - len(lane.in_flight)))
            # It gets no more until the others have shown whether the fault is its own.
            lanes = [
                lane
                for lane in lanes
                if not (lane.standing.rejects_everything and appeals.are_against(lane.name))
            ]
        loads, most = [len(lane.in_flight) for lane in lanes], self._most_rows()
        shares = deal(len(backlog), loads, [min(lane.limit, most or lane.limit) for lane in lanes])
        for lane, share in zip(lanes, shares, strict=True):
            lane.send(backlog.take(lane.name, share) if share else [])

    def _most_rows(self) -> int | None:
        """The first replica to be ready must not take all of a small job, and leave the rest idle."""
        backlog = self._commons.backlog
        if not backlog.all_read:
            return None
        lanes = [lane for lane in self._roster.in_use if not lane.replica.unplaced]
        if all(lane.replica.has_served for lane in lanes):
            return None
        rows = len(backlog) + sum(len(lane.in_flight) for lane in lanes)
        self._fair_share = max(self._fair_share, math.ceil(rows / len(lanes)))
        return self._fair_share

    def _pursue_case(self, lane: Lane, serving: list[Lane]) -> None:
        """Suspects stay on their replica, unless it is slow to come back or has never answered a row."""
        inquiry = lane.inquiry
        free = (peer for peer in serving if not peer.inquiry.has_case and not peer.in_flight)
        if lane.serving and inquiry.blame.investigating:
            lane.send(
                inquiry.take(max(0, lane.limit - len(lane.in_flight)), engine_is_idle=not lane.in_flight)
            )
        elif inquiry.has_rows_to_run:
            movable = lane.replica.unplaced or not inquiry.blame.investigating
            if (
                movable
                and self._commons.now_s - lane.faulted_at_s >= _HAND_OVER_AFTER_S
                and (peer := next(free, None))
            ):
                peer.inquiry.adopt(inquiry)
        elif lane.in_flight or self._commons.backlog:
            return  # the next row to pass will convict the accused
        elif lane.standing.answers or not any(peer.standing.answers for peer in serving):
            inquiry.close()
        elif peer := next((peer for peer in free if peer.standing.answers), None):
            peer.inquiry.adopt(inquiry)

    def _state(self, lane: Lane) -> ReplicaState:
        replica = lane.replica
        if lane.name in self._roster.benched:
            return ReplicaState.BENCHED
        if replica.state is ReplicaState.STOPPED and self._roster.is_needed(lane):
            return ReplicaState.RESTARTING if replica.has_served else ReplicaState.STARTING
        return replica.state

    def _phase(self, lane: Lane) -> Phase:
        if lane.in_flight and not lane.replica.rate_limited:
            return Phase.WORKING
        starting = self._state(lane) in (ReplicaState.STARTING, ReplicaState.RESTARTING)
        return Phase.STARTING if starting else Phase.IDLE

    def _status(self, lane: Lane) -> ReplicaStatus:
        status, state = lane.replica.status(len(lane.in_flight)), self._state(lane)
        if state is status.state:
            return status
        if bench := self._roster.benched.get(lane.name):
            return replace(status, state=state, activity=bench.reason.partition("\n")[0])
        return replace(
            status, state=state, activity=f"waiting for {'a node' if lane.replica.unplaced else 'its turn'}"
        )

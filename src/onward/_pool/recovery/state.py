"""All that `Recovery` remembers of one replica."""

from dataclasses import dataclass, field
from typing import NamedTuple

from onward._pool.pending import PendingRequest
from onward._pool.recovery.blame import Blame
from onward._pool.recovery.budget import FaultBudget
from onward._pool.recovery.events import ReplicaView
from onward._pool.recovery.repair import RepairPlanner
from onward._pool.recovery.track_record import TrackRecord
from onward._pool.recovery.unverified import UnverifiedResults
from onward._protocol.incidents import Fault, Incident


class UnjudgedFault(NamedTuple):
    """Nothing counts against its suspects until a new engine has shown that it can answer at all."""

    fault: Fault
    incident: Incident
    suspects: list[PendingRequest]
    needs_probe: bool  # they pass only once a probe has confirmed them


class Benched(NamedTuple):
    until_s: float
    can_work: bool  # only badly


@dataclass(eq=False)
class RecoveryState:
    replica: ReplicaView
    blame: Blame
    repair: RepairPlanner
    budget: FaultBudget
    faulted_at_s: float
    times_benched: int = 0
    benched: Benched | None = None
    record: TrackRecord = field(default_factory=TrackRecord)
    unverified: UnverifiedResults = field(default_factory=UnverifiedResults)
    unjudged: UnjudgedFault | None = None
    suspects: dict[int, PendingRequest] = field(default_factory=dict)
    unsent: list[int] = field(default_factory=list)  # of the running trial
    probing: bool = False
    has_confirmed: bool = False  # anything, since its engine started
    announced: bool = False

    @property
    def name(self) -> str:
        return self.replica.name

    @property
    def room(self) -> int:
        return max(0, self.blame.rows_in_flight - len(self.replica.in_flight))

    @property
    def has_suspects_to_run(self) -> bool:
        return self.blame.investigating or bool(self.unjudged and self.unjudged.suspects)

    @property
    def is_investigating(self) -> bool:
        return self.has_suspects_to_run or bool(self.blame.lessons.accused)

    @property
    def takes_other_requests(self) -> bool:
        return self.blame.admits_others and not (self.blame.running and self.unsent)

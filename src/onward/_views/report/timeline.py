"""What happened when. The job's runs are laid end to end, and cut into a fixed number of slots."""

from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import accumulate

from onward._journal.entries import Shifted, Tallied
from onward._protocol.incidents import Incident, Kind
from onward._protocol.status import ReplicaState

SLOTS = 600
_SHORTEST_STALL_S = 1.0  # before a crash; any engine is silent for less than this now and then


class Doing(str, Enum):
    """From `starting` on, a moment of it fills its slot, so that a long job hides no restart."""

    SERVING = "serving"
    IDLE = "idle"
    STARTING = "starting"
    BENCHED = "benched"
    STALLED = "stalled"


_DOING = {
    ReplicaState.SERVING: Doing.SERVING,
    ReplicaState.STARTING: Doing.STARTING,
    ReplicaState.RESTARTING: Doing.STARTING,
    ReplicaState.BENCHED: Doing.BENCHED,
}


@dataclass(frozen=True)
class RunSpan:
    """One run of the job, by the wall clock."""

    epoch: int
    began_at: float
    length_s: float


def _empty_slots() -> "array[float]":
    return array("d", bytes(8 * SLOTS))


class Timeline:
    """Takes each run's entries from its last to its first. Places are in slots, counted from 0."""

    def __init__(self, runs: Sequence[RunSpan]) -> None:
        self.runs = runs
        self.total_s = sum(run.length_s for run in runs)
        self.hosts: dict[str, str] = {}
        self._slot_s = max(self.total_s, 1e-3) / SLOTS
        self._offsets_s = dict(zip(runs, accumulate([0.0, *(run.length_s for run in runs)]), strict=False))
        self._rows, self._tokens = _empty_slots(), _empty_slots()
        self._lanes: dict[str, dict[Doing, array[float]]] = defaultdict(lambda: defaultdict(_empty_slots))
        self._later_tally: Tallied | None = None
        self._later_shifts: dict[str, float] = {}

    @property
    def rows_per_s(self) -> list[float]:
        return [rows / self._slot_s for rows in self._rows]

    @property
    def tokens_per_s(self) -> list[float]:
        return [tokens / self._slot_s for tokens in self._tokens]

    @property
    def resumes(self) -> list[float]:
        return [self._place(run, run.began_at) for run in self.runs[1:]]

    def place_of(self, incident: Incident) -> float:
        return self._place(self._run_at(incident.at), incident.at)

    def lane(self, replica: str) -> list[Doing | None]:
        spent = self._lanes[replica]
        rare = [doing for doing in (Doing.STALLED, Doing.BENCHED, Doing.STARTING) if doing in spent]

        def chief(slot: int) -> Doing | None:
            usual = max(spent, key=lambda doing: spent[doing][slot], default=None)
            return next((doing for doing in (*rare, usual) if doing and spent[doing][slot]), None)

        return [chief(slot) for slot in range(SLOTS)]

    def add_tally(self, run: RunSpan, tally: Tallied) -> None:
        self._count_from(run, tally.at, tally.finished, tally.generated)
        self._later_tally = tally

    def add_shift(self, run: RunSpan, shift: Shifted) -> None:
        self.hosts[shift.replica] = self.hosts.get(shift.replica) or shift.host
        until = self._later_shifts.get(shift.replica, run.began_at + run.length_s)
        self._later_shifts[shift.replica] = shift.at
        if doing := Doing.IDLE if shift.idle else _DOING.get(shift.state):
            self._paint(run, shift.replica, doing, shift.at, until)

    def end_run(self, run: RunSpan) -> None:
        self._count_from(run, run.began_at, 0, 0)
        self._later_tally, self._later_shifts = None, {}

    def add_incident(self, incident: Incident) -> None:
        if incident.kind is Kind.STALL or incident.silent_s >= _SHORTEST_STALL_S:
            since = incident.at - incident.silent_s
            self._paint(self._run_at(incident.at), incident.replica, Doing.STALLED, since, incident.at)

    def _run_at(self, at: float) -> RunSpan:
        return next((run for run in reversed(self.runs) if run.began_at <= at), self.runs[0])

    def _place(self, run: RunSpan, at: float) -> float:
        """Clamped, because a wall clock can be set back."""
        return (self._offsets_s[run] + min(max(0.0, at - run.began_at), run.length_s)) / self._slot_s

    def _count_from(self, run: RunSpan, at: float, rows: int, tokens: int) -> None:
        if later := self._later_tally:
            for slot, share in _shares(self._place(run, at), self._place(run, later.at)):
                self._rows[slot] += share * max(0, later.finished - rows)
                self._tokens[slot] += share * max(0, later.generated - tokens)

    def _paint(self, run: RunSpan, replica: str, doing: Doing, since: float, until: float) -> None:
        start, end = self._place(run, since), self._place(run, until)
        for slot, share in _shares(start, end):
            self._lanes[replica][doing][slot] += share * max(0.0, end - start)


def _shares(start: float, end: float) -> Iterator[tuple[int, float]]:
    """The slots that a stretch touches, each with the part of the stretch that lies in it."""
    first, last = min(int(start), SLOTS - 1), min(int(end), SLOTS - 1)
    if first >= last:
        yield first, 1.0
        return
    for slot in range(first, last + 1):
        yield slot, (min(end, slot + 1) - max(start, slot)) / (end - start)

"""Holds the rows that are under suspicion, and carries out what `Blame` decides about them."""

import copy
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from onward._data.inputs.formats import short_name
from onward._job.commons import Commons
from onward._job.medic import Medic
from onward._job.recorder import Recorder
from onward._job.replica import GaveUp
from onward._job.ticket import Ticket
from onward._pool.recovery.blame import Blame, Finding
from onward._pool.recovery.budget import FaultBudget
from onward._pool.recovery.easing import Easing
from onward._pool.recovery.track_record import TrackRecord
from onward._protocol.errors import OnwardError
from onward._protocol.incidents import Conviction, Fault, Incident, Kind, Lessons, Trial, Verdict
from onward._protocol.results import ErrorCode, Outcome
from onward._protocol.settings import Settings


class Inquiry:
    def __init__(
        self, replica: str, settings: Settings, commons: Commons, budget: FaultBudget, standing: TrackRecord
    ) -> None:
        self.blame = Blame(copy.deepcopy(commons.recorder.history.lessons.get(replica, Lessons())))
        self.medic = Medic(settings, self.blame)
        self._easing = Easing(self.blame.lessons)
        self._replica = replica
        self._commons = commons
        self._backlog = commons.backlog
        self._recorder = commons.recorder
        self._standing = standing
        self._budget = budget
        self._probes = settings.engine.probes
        self._suspects: dict[int, Ticket] = {}
        self._inherited = self.blame.held_rows()  # from an earlier run, and not yet read from the input
        self._backlog.reserve(self._inherited)
        self._unsent: list[int] = []  # of the running trial
        self._unheard: tuple[Fault, Incident, list[Ticket]] | None = None

    @property
    def has_rows_to_run(self) -> bool:
        return self.blame.investigating or bool(self._unheard and self._unheard[2])

    @property
    def has_case(self) -> bool:
        return self.has_rows_to_run or bool(self.blame.lessons.accused)

    @property
    def admits_others(self) -> bool:
        return self.blame.admits_others and not (self.blame.running and self._unsent)

    @property
    def awaits_probe(self) -> bool:
        """A run without probes may have inherited a trial that asks for one."""
        return self._probes and self.blame.running is not None and self.blame.running.probed

    def gather(self) -> bool:
        """Fetch the suspects of an earlier run. No row may be sent until this has returned True."""
        if self._inherited:
            if (tickets := self._backlog.collect(self._inherited)) is None:
                return False
            self._suspects = {ticket.input.row: ticket for ticket in tickets}
            self.blame.forget(self._inherited - self._suspects.keys())
            self._inherited = set()
        return True

    def take(self, count: int, *, engine_is_idle: bool) -> list[Ticket]:
        if self.blame.running is None:
            self._unsent = self.blame.begin_trial() if engine_is_idle else []
        rows, self._unsent = self._unsent[:count], self._unsent[count:]
        return [self._suspects[row] for row in rows]

    def passed(self, rows: list[int]) -> None:
        self._budget.passed()
        trial, findings = self.blame.running, self.blame.passed(rows)
        self._carry_out(findings)
        if findings or trial is not self.blame.running:
            self.save()
        for row in rows if self._suspects else ():
            self._suspects.pop(row, None)

    def worked(self, tick_s: float) -> None:
        limit = self.blame.limit
        if limit < self.blame.wanted and not self.blame.investigating and self._easing.worked(tick_s):
            self._tell(f"no fault for a long while; concurrency raised from {limit} to {self.blame.limit}")
            self.save()

    def report(self, fault: Fault, incident: Incident, tickets: list[Ticket]) -> None:
        """Nothing counts against the suspects until `hear`. The other rows are free at once."""
        held = self.blame.held_rows().union(fault.rows)
        self._backlog.put_back(ticket for ticket in tickets if ticket.input.row not in held)
        self._unheard = fault, incident, [ticket for ticket in tickets if ticket.input.row in held]
        self._standing.faults.add(incident.number)
        self._easing.fault()

    def hear(self) -> None:
        """The engine has answered a known-good request since the fault, so a row may be to blame."""
        if self._unheard is None:
            return
        (fault, incident, tickets), self._unheard = self._unheard, None
        accused_before = len(self.blame.lessons.accused)
        self.blame.failed(fault, incident.number)
        self._sort(tickets)
        self.save()
        if len(self.blame.lessons.accused) > accused_before and (reason := self._budget.accused()):
            for conviction in self.blame.lessons.accused:
                self._recorder.judge(Finding(conviction.incidents, Verdict.ENVIRONMENT))
            self.drop([])
            raise given_up(f"{reason}, so no row is blamed", incident)

    def dismiss(self) -> None:
        """The next engine failed without any row, so the last fault was no row's either."""
        if self._unheard:
            (_, incident, tickets), self._unheard = self._unheard, None
            self.blame.running = None
            self._sort(tickets)
            self._recorder.judge(Finding([incident.number], Verdict.ENVIRONMENT))

    def close(self) -> None:
        """No other row is left to show that rows can pass."""
        if findings := self.blame.convict_accused():
            self._carry_out(findings)
            self.save()

    def drop(self, in_flight: list[Ticket]) -> None:
        """The replica itself was at fault."""
        unheard, self._unheard = self._unheard[2] if self._unheard else [], None
        self.blame.running = None
        self.blame.forget(self.blame.held_rows())
        gathered, self._inherited = self._backlog.unreserve(self._inherited), set()
        self._sort(in_flight + unheard + gathered)
        self.save()

    def adopt(self, other: "Inquiry") -> None:
        """Take over its whole case. This one has none, and its engine is sound and idle."""
        mine, theirs = self.blame.lessons, other.blame.lessons
        mine.trials = theirs.trials + [self._retrial(accused) for accused in theirs.accused]
        theirs.trials, theirs.accused = [], []
        self.blame.running, other.blame.running = other.blame.running, None
        self._suspects, other._suspects = other._suspects, {}
        self._unheard, other._unheard = other._unheard, None
        other.save()
        self.hear()
        self.save()

    def learn_from(self, other: "Inquiry") -> None:
        """What one engine needed in order to start, its twins need too."""
        mine, theirs = self.blame.lessons, other.blame.lessons
        if theirs.remedies and not mine.remedies:
            mine.remedies = list(theirs.remedies)
            self.save()

    def _retrial(self, accused: Conviction) -> Trial:
        last = self._recorder.history.incidents.get(accused.incidents[-1])
        probed = last is not None and last.kind is Kind.CORRUPT
        return Trial(rows=[accused.row], size=1, incidents=accused.incidents, strikes=1, probed=probed)

    def _sort(self, tickets: Iterable[Ticket]) -> None:
        held = self.blame.held_rows()
        self._suspects |= {ticket.input.row: ticket for ticket in tickets}
        self._backlog.put_back([self._suspects.pop(row) for row in self._suspects.keys() - held])

    def save(self) -> None:
        self._recorder.learned(self._replica, self.blame.lessons)

    def _carry_out(self, findings: list[Finding]) -> None:
        for finding in findings:
            self._recorder.judge(finding)
            self._standing.faults.difference_update(finding.incidents)
            self.medic.remedies.explained(finding.incidents)
            if finding.remedy:
                self._tell(f"no row is to blame, but it fails under load; {finding.remedy}")
            if finding.conviction:
                self._convict(finding.conviction)
                limit = self.blame.limit
                if undone := self.medic.describe_undoing(
                    self.medic.remedies.retract(finding.incidents), limit
                ):
                    self._tell(undone)

    def _tell(self, text: str) -> None:
        self._commons.tell(f"{self._replica}: {text}.")

    def _convict(self, conviction: Conviction) -> None:
        ticket, history = self._suspects.pop(conviction.row), self._recorder.history
        harm = "stalls" if conviction.code is ErrorCode.STALLS_ENGINE else "breaks"
        last = history.incidents.get(conviction.incidents[-1])
        detail = f" ({last.summary}; see {last.evidence})" if last else ""
        outcome = Outcome.failed(conviction.code, f"this row {harm} the engine even when run alone{detail}")
        ticket.attempts = max(ticket.attempts, len(conviction.incidents))
        self._commons.finish([(ticket, outcome)])
        replay = f"onward replay {short_name(history.folder.path)} {conviction.row}"
        text = f"{ticket.input.where} {harm} the engine ({conviction.code.value}). To see it: {replay}"
        self._commons.tell(text)
        if reason := self._commons.errors.ended(outcome):
            raise OnwardError(f"{reason}. The last one {harm} the engine{detail}")


def move_cases(recorder: Recorder, replicas: Sequence[str]) -> None:
    """Suspects of a replica that this run lacks go to its first."""
    lessons, heir = recorder.history.lessons, replicas[0]
    for name, left in list(lessons.items()):
        if name not in replicas and (left.trials or left.accused):
            own = lessons.get(heir, Lessons())
            recorder.learned(name, replace(left, trials=[], accused=[]))
            recorder.learned(
                heir, replace(own, trials=own.trials + left.trials, accused=own.accused + left.accused)
            )


def given_up(reason: str, incident: Incident) -> GaveUp:
    cause = (
        "" if incident.cause == "unknown" else f"\nCause: {incident.cause}. {incident.advice or ''}".rstrip()
    )
    text = f"{reason}.\nThe last fault: {incident.summary}{cause}"
    return GaveUp(text, device=incident.verdict is Verdict.DEVICE)

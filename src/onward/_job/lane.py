"""Sends rows to one replica, and deals with what comes back."""

import dataclasses

from msgspec.structs import replace

from onward._job.commons import Commons
from onward._job.inquiry import Inquiry, given_up
from onward._job.medic import Prescription
from onward._job.replica import NODE_LOST, Replica
from onward._job.ticket import Ticket
from onward._job.unvouched import Unvouched
from onward._pool.recovery.budget import FaultBudget
from onward._pool.recovery.track_record import TrackRecord
from onward._protocol.engine_messages import Ready
from onward._protocol.incidents import Fault, Incident, Kind, Verdict
from onward._protocol.remedies import Remedy
from onward._protocol.replica_messages import Answer, Probe, Report, Room, Run, Verified
from onward._protocol.results import ErrorCode, Outcome
from onward._protocol.settings import Settings
from onward._protocol.status import ReplicaState
from onward._supervisor.watchdog import counted_time

_NO_USE = "The engine has failed in a way that no restart can mend"
_FULL_SHARE = 0.75  # of its limit, from which a replica's speed is compared with its peers'


class Lane:
    """A row is in one place at a time: the backlog, in flight, on appeal, an inquiry, or the journal."""

    def __init__(self, replica: Replica, settings: Settings, commons: Commons) -> None:
        self.replica = replica
        self.name = replica.name
        self.in_flight: dict[int, Ticket] = {}
        self.unvouched = Unvouched()
        self.standing = TrackRecord()
        self.faulted_at_s = commons.now_s
        self._engine = settings.engine
        self._commons = commons
        self._budget = FaultBudget(rows_have_passed=commons.recorder.history.index.has_answers())
        self.inquiry = Inquiry(self.name, settings, commons, self._budget, self.standing)
        self._patience = 1.0
        self._probing = self._announced = False
        self._generated = self._kept_tokens = 0  # since the last fault
        self._admitted = 0  # since the last turn

    @property
    def serving(self) -> bool:
        return self.replica.state is ReplicaState.SERVING

    @property
    def limit(self) -> int:
        return self.inquiry.blame.rows_in_flight

    def listen(self, elapsed_s: float) -> None:
        """Raises GaveUp if this replica cannot go on."""
        tick_s, load, tokens = counted_time(elapsed_s), len(self.in_flight), 0
        if load:
            self.inquiry.worked(tick_s)
        for event in self.replica.events(elapsed_s, lambda: tuple(reversed(self.in_flight))):
            match event:
                case Report():
                    tokens += event.generated
                    self._generated += event.generated
                    self._commons.recorder.generated += event.generated
                    for text in event.notices:
                        self._commons.recorder.notify_once(text)
                    self._answered(event.answers)
                case Room():
                    self.inquiry.blame.wanted, self.inquiry.blame.with_queue = event.batch, event.rows
                case Verified():
                    self._probing = False
                    self._accept(self.unvouched.vouch(event.answers))
                case Ready():
                    self._ready(event)
                case Fault() if self.serving:
                    self._faulted(event)
                case Fault():
                    self._failed_to_start(event)
        if load >= _FULL_SHARE * self.limit:
            self.standing.worked(tick_s, tokens=tokens, admitted=self._admitted)
        self._admitted = 0

    def start(self) -> None:
        medic = self.inquiry.medic
        self.replica.start(medic.settings, self._commons.starts.patience(self.name), medic.delay_s)

    def send(self, tickets: list[Ticket]) -> None:
        for ticket in tickets:
            ticket.attempts += 1
            self.in_flight[ticket.input.row] = ticket
            self._admitted += len(ticket.input.fields)
        if tickets or self.inquiry.blame.patience != self._patience:
            self._patience = self.inquiry.blame.patience
            self.replica.send(Run([ticket.request for ticket in tickets], self._patience))

    def ask_for_probe(self) -> None:
        if not self.unvouched or self._probing:
            return
        awaited = not self.in_flight and (self.inquiry.awaits_probe or self._commons.backlog.wants_probe)
        if awaited or self.unvouched.too_many(len(self._commons.serving)):
            self._probing = True
            self.replica.send(Probe())

    def retire(self) -> None:
        """The replica was at fault, so its rows go back to the queue with nothing held against them."""
        self.replica.stop()
        self._accept(self.unvouched.engine_ended())
        self.inquiry.drop(list(self.in_flight.values()))
        self.in_flight.clear()
        self._commons.backlog.release(self.name)
        self._book_loss(0.0)

    def _answered(self, answers: list[Answer]) -> None:
        if not answers:
            return
        ended = []
        for answer in answers:
            ticket, outcome = self.in_flight.pop(answer.row), answer.outcome
            ticket.attempts += answer.retries
            ticket.tokens = outcome.completion_tokens
            self._kept_tokens += ticket.tokens
            if outcome.error is None:
                self._commons.appeals.answered(ticket)
            elif outcome.error.code is ErrorCode.REJECTED and self._appealed(ticket, outcome):
                continue
            ended.append((ticket, outcome))
        self._commons.finish(ended)
        self.standing.answered(sum(outcome.error is None for _, outcome in ended))
        if self._engine.probes:
            self.unvouched.add(len(answers), [ticket for ticket, _ in ended])
        if not self.inquiry.awaits_probe:
            self.inquiry.passed([answer.row for answer in answers])
        self._commons.check_errors(ended)

    def _appealed(self, ticket: Ticket, rejection: Outcome) -> bool:
        """A rejection stands once a replica in good standing has confirmed it."""
        commons, trusted, confirmed = self._commons, self.standing.trusted, bool(ticket.rejected_by)
        self.standing.rejected()
        ticket.rejected_by += (self.name,)
        others = (commons.serving if trusted else commons.active).difference(ticket.rejected_by)
        if not others or (trusted and confirmed) or self.inquiry.awaits_probe:
            return False
        commons.appeals.lodge(ticket, rejection)
        return True

    def _accept(self, tickets: list[Ticket]) -> None:
        if tickets and self.inquiry.awaits_probe:
            self.inquiry.passed([ticket.input.row for ticket in tickets])

    def _ready(self, ready: Ready) -> None:
        host, blame = self.replica.host, self.inquiry.blame
        self._commons.starts.succeeded(self.name, host.identity if host else "")
        self.inquiry.medic.started()
        self._probing = False
        blame.wanted, blame.with_queue = self._engine.concurrency or ready.concurrency, 0
        if not self._announced:
            self._announced = True
            where = f" on {host.name}" if host and self._engine.ray else ""
            rows = "follows its batch" if ready.queues and blame.limit == blame.wanted else blame.limit
            text = f"{self.name} is ready{where}: {ready.description}; concurrency {rows}."
            remedies = {done.remedy.value for done in blame.lessons.remedies}
            if blame.limit < blame.wanted:
                remedies.add(Remedy.LOWER_LOAD.value)
            text += f" In force after earlier faults: {', '.join(sorted(remedies))}." if remedies else ""
            self._commons.tell(text, routine=not remedies)
        self.inquiry.hear()

    def _faulted(self, fault: Fault) -> None:
        commons, self.faulted_at_s = self._commons, self._commons.now_s
        taken_off = fault.rows if fault.engine_lives else tuple(self.in_flight)
        tickets = [self.in_flight.pop(row) for row in taken_off]
        unvouched = [] if fault.engine_lives else self.unvouched.engine_ended()
        revoked = self._revoke(unvouched) if fault.kind is Kind.CORRUPT else []
        self._accept([] if revoked else unvouched)
        self._book_loss(fault.silent_s, engine_lives=fault.engine_lives)
        if not fault.engine_lives:
            commons.backlog.release(self.name)

        prescription = self.inquiry.medic.prescribe(fault, commons.recorder.next_incident, starting=False)
        reason = _NO_USE if prescription.hopeless else self._budget.faulted()
        action = "Giving up." if reason else self._action(fault, tickets, revoked)
        incident = self._record(fault, prescription, action)
        suspects = _suspects(fault, prescription, tickets, revoked)
        self.inquiry.report(replace(fault, rows=suspects), incident, tickets + revoked)
        if reason:
            raise given_up(reason, incident)
        if fault.engine_lives:
            self.inquiry.hear()
        elif fault.kind is Kind.STALL and fault.cause != NODE_LOST and not fault.stuck_again:
            self._pause_if_most_stalled()

    def _pause_if_most_stalled(self) -> None:
        commons = self._commons
        if pause_s := commons.starts.stalled(self.name, commons.now_s, len(commons.active)):
            commons.tell(
                "Most replicas stalled at once, which points to storage or the network. "
                f"No engine starts for {pause_s:.0f} s."
            )

    def _book_loss(self, silent_s: float, *, engine_lives: bool = False) -> None:
        lost_share = 1 - self._kept_tokens / self._generated if self._generated else 0.0
        self._commons.ledger.fault(self.name, silent_s, 0.0 if engine_lives else lost_share)
        self._generated = self._kept_tokens = 0

    def _revoke(self, tickets: list[Ticket]) -> list[Ticket]:
        rows = [row for ticket in tickets for row in ticket.rows]
        self._commons.recorder.revoke(rows, "corrupt")
        self._commons.recorder.finished -= len(rows)
        self._kept_tokens -= sum(ticket.tokens for ticket in tickets)
        return tickets

    def _action(self, fault: Fault, tickets: list[Ticket], revoked: list[Ticket]) -> str:
        retry = f"retrying {len(tickets):,} row{'s' * (len(tickets) != 1)}"
        if fault.engine_lives:
            return f"Cancelled, and {retry} with nothing else in flight."
        redo = f", and the {len(revoked):,} since its last good probe" if revoked else ""
        repair = "Waiting for the server" if self._engine.is_url else "Restarting the engine"
        return f"{'Asking Ray for another place' if fault.cause == NODE_LOST else repair} and {retry}{redo}."

    def _failed_to_start(self, fault: Fault) -> None:
        commons = self._commons
        prescription = self.inquiry.medic.prescribe(fault, commons.recorder.next_incident, starting=True)
        if prescription.verdict is not Verdict.DEVICE:
            prescription = dataclasses.replace(prescription, verdict=Verdict.ENVIRONMENT)
        reason = commons.starts.failed(
            self.name, hung=fault.kind is Kind.STALL, next_is_different=prescription.changed_start
        )
        reason = _NO_USE if prescription.hopeless else reason
        action = "Giving up." if reason else "No row was running. Trying again."
        incident = self._record(fault, prescription, action)
        self.inquiry.dismiss()
        if reason:
            raise given_up(f"{reason}, and no row is to blame", incident)

    def _record(self, fault: Fault, prescription: Prescription, action: str) -> Incident:
        incident = self._commons.recorder.incident(self.name, fault, prescription, action)
        if prescription.remedy:
            self.inquiry.save()
        return incident


def _suspects(
    fault: Fault, prescription: Prescription, taken_off: list[Ticket], revoked: list[Ticket]
) -> tuple[int, ...]:
    """The likeliest culprit first."""
    if fault.cause == "preempted" or prescription.verdict is Verdict.DEVICE:
        return ()
    if fault.cause == NODE_LOST:  # a row that keeps being there may be what exhausts the nodes
        return tuple(ticket.input.row for ticket in reversed(taken_off) if ticket.attempts > 1)
    return (*fault.rows, *(ticket.input.row for ticket in reversed(revoked)))

"""Carries out one attack, and at the end audits the job."""

import json
import random
import time
from dataclasses import dataclass, field

from onward._drill.attacks import Attack
from onward._drill.subject import Subject
from onward._job.reading import finished_rows, read_history
from onward._journal.entries import Revoked, Verified, from_line
from onward._protocol.incidents import Incident, Kind
from onward._protocol.results import FinishedRow, Outcome

_NOTICE_LIMIT_S = 300.0
_LAST_ROWS = 8  # beyond those reached, so that the last run has work to do


@dataclass(frozen=True)
class Injection:
    attack: Attack
    noticed_s: float | None  # from the fault to its incident, by when the engine is dead
    recovered_s: float  # from the fault to the next finished row
    lost: int  # rows that were recorded before it, and are gone or changed
    complaint: str | None


@dataclass(frozen=True)
class Audit:
    responses: list[object]
    missing: int  # not ok, or out of place
    doubled: int
    survivors: int

    @property
    def clean(self) -> bool:
        return not (self.missing or self.doubled or self.survivors)


def deal(attack: Attack, subject: Subject, chance: random.Random) -> Injection:
    kept, known = _outcomes(subject), len(subject.status().incidents)
    struck_at = time.time()
    rank = attack.strike(subject, chance)
    if attack.expects:
        subject.wait_for(lambda now: len(now.incidents) > known, _NOTICE_LIMIT_S)
    subject.wait_for_a_row()
    recovered_s = time.time() - struck_at
    after = subject.status()
    incident = next(iter(after.incidents[known:]), None)
    now = _outcomes(subject)
    # A check may replace an answer that no probe had confirmed, since engines do not repeat themselves.
    replaced = _recorded_again(subject).unconfirmed & now.keys()
    # After corruption the latest rows are taken back on purpose. The audit shows that they were redone.
    lost = sum(
        now.get(row, old if attack.expects is Kind.CORRUPT else None) != old
        for row, old in kept.items()
        if row not in replaced
    )
    noticed_s = incident.at - struck_at if incident and attack.expects else None
    return Injection(
        attack,
        noticed_s,
        recovered_s,
        lost,
        _complaint(attack, incident, rank, len(after.replicas[0].rank_pids)),
    )


def audit(subject: Subject) -> Audit:
    """Let the job finish the rows that it has reached, and check its output."""
    subject.stop()
    index = read_history(subject.folder).index
    total = max(index.finished_rows(len(index)), default=0) + 1 + _LAST_ROWS
    subject.start("--limit", str(total))
    subject.wait_for_exit()
    lines = subject.output.read_bytes().splitlines() if subject.output.exists() else []
    records = [json.loads(line) for line in lines]
    sound = sum(
        (r["onward"]["row"], r["onward"]["status"]) == (place, "ok") for place, r in enumerate(records)
    )
    return Audit(
        [r["response"] for r in records],
        total - sound,
        _recorded_again(subject).doubled,
        len(subject.survivors()),
    )


def _outcomes(subject: Subject) -> dict[int, Outcome]:
    return {row.row: row.outcome for row in finished_rows(read_history(subject.folder))}


def _complaint(attack: Attack, incident: Incident | None, rank: int | None, ranks: int) -> str | None:
    if incident is None:
        return "not noticed" if attack.expects else None
    if attack.expects is None:
        return None if incident.cause == "preempted" else f"a false alarm: {incident.summary}"
    if incident.kind is not attack.expects:
        return f"taken for a {incident.kind.value}: {incident.summary}"
    if rank is not None and ranks > 1 and incident.rank != rank:
        return f"it was rank {rank}, but the incident says {incident.rank}"
    return None


@dataclass
class _Again:
    doubled: int = 0  # while an earlier result stood
    unconfirmed: set[int] = field(default_factory=set)  # the rows whose earlier result was still in doubt


def _recorded_again(subject: Subject) -> _Again:
    again, is_confirmed = _Again(), dict[int, bool]()
    for epoch in subject.folder.epochs():
        with subject.folder.segment(epoch).open("rb") as segment:
            for entry in map(from_line, segment):
                if isinstance(entry, FinishedRow):
                    again.doubled += is_confirmed.get(entry.row, False)
                    if is_confirmed.get(entry.row) is False:
                        again.unconfirmed.add(entry.row)
                    is_confirmed[entry.row] = not entry.unverified
                elif isinstance(entry, Verified):
                    is_confirmed |= dict.fromkeys(entry.rows(), True)
                elif isinstance(entry, Revoked):
                    for row in entry.rows:
                        is_confirmed.pop(row, None)
    return again

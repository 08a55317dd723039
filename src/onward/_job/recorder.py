"""Turns what happens in a run into journal entries, and into words for the user."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from msgspec import Raw
from msgspec.structs import replace

from onward._data.inputs.formats import short_name
from onward._job.medic import Prescription
from onward._journal import entries
from onward._journal.history import History
from onward._journal.writer import Writer
from onward._pool.recovery.blame import Finding
from onward._protocol.incidents import Fault, Incident, Lessons, Verdict
from onward._protocol.results import FinishedRow, Outcome
from onward._protocol.rows import InputRow, same_request


@dataclass(frozen=True)
class Notice:
    text: str
    routine: bool = False  # as against something that the user should know about


Notify = Callable[[Notice], None]
OnFinish = Callable[[list[FinishedRow]], None]


class Recorder:
    """Any of its methods may raise OSError, which ends the run."""

    def __init__(self, history: History, writer: Writer, notify: Notify, on_finish: OnFinish | None) -> None:
        self.history = history
        self.notify = notify
        self.finished = 0  # rows in this run
        self.generated = 0  # tokens in this run
        self.edited = 0
        self._writer = writer
        self._on_finish = on_finish
        self._told: set[str] = set()

    def notify_once(self, text: str) -> None:
        """However many replicas and engines come to say it."""
        if text not in self._told:
            self._told.add(text)
            self.notify(Notice(text))

    def append(self, *new: entries.Entry) -> None:
        self._writer.append(*new)

    def finish(self, rows: Iterable[tuple[InputRow, Outcome, int]]) -> None:
        """Each is a row, how it ended, and its attempts."""
        finished = [
            FinishedRow(row.row, row.fingerprint, Raw(row.fields), _located(outcome, row), attempts)
            for row, outcome, attempts in rows
        ]
        self.append(*finished)
        self.finished += len(finished)
        if self._on_finish:
            self._on_finish(finished)

    def carry_over(self, row: InputRow) -> bool:
        """Keep the recorded result of a row whose request is unchanged. Revoke it otherwise."""
        index = self.history.index
        if row.row not in index:
            return False
        if same_request(index.fingerprint(row.row), row.fingerprint):
            (old,) = self.history.read([row.row])
            self.append(replace(old, fields=Raw(row.fields)))
            return True
        if not self.edited:
            self.notify(
                Notice(f"{row.where} has changed since it ran. It is redone, as is any other such row.")
            )
        self.edited += 1
        self.revoke([row.row], "edited")
        return False

    def revoke(self, rows: list[int], why: str) -> None:
        if rows:
            self.append(entries.Revoked(rows, why))

    def learned(self, replica: str, lessons: Lessons) -> None:
        self.append(entries.Learned(replica, lessons))

    @property
    def next_incident(self) -> int:
        return max(self.history.incidents, default=0) + 1

    def incident(self, replica: str, fault: Fault, prescription: Prescription, action: str) -> Incident:
        incident = Incident(
            number=self.next_incident,
            at=time.time(),
            kind=fault.kind,
            replica=replica,
            rank=fault.rank,
            cause=fault.cause,
            summary=fault.summary,
            verdict=prescription.verdict,
            remedy=prescription.remedy,
            advice=prescription.advice,
            silent_s=round(fault.silent_s, 2),
            evidence=f"incidents/{self.next_incident:04d}",
        )
        cause = "" if fault.cause == "unknown" else f" [{fault.cause}]"
        headline = f"{replica} {fault.kind.value}{cause}: {fault.summary}"
        action += f" Remedy: {prescription.remedy}." if prescription.remedy else ""
        rows = f"Rows in flight, the last admitted first: {', '.join(map(str, fault.rows)) or 'none'}"
        overview = "\n".join(filter(None, (headline, action, prescription.advice, rows))) + "\n"
        self.history.folder.write_evidence(incident.evidence, {"summary.txt": overview} | fault.evidence)
        self.append(entries.Happened(incident))
        evidence = short_name(self.history.folder.path / incident.evidence)
        self.notify(Notice(f"{headline}\n  {action} Evidence: {evidence}"))
        return incident

    def judge(self, finding: Finding) -> None:
        convicted = (finding.conviction.row,) if finding.conviction else ()
        for number in finding.incidents:
            old = self.history.incidents.get(number)
            if old is None:
                continue  # lost to damage
            # One crash may have had both a killer and too many rows in flight. The row is the news.
            verdict = old.verdict if old.verdict is Verdict.ROW else finding.verdict
            remedy = finding.remedy if number == finding.incidents[-1] else None
            new = replace(old, verdict=verdict, rows=old.rows + convicted, remedy=remedy or old.remedy)
            self.append(entries.Happened(new))


def _located(outcome: Outcome, row: InputRow) -> Outcome:
    error = outcome.error
    if error is None or error.message.startswith(row.where):
        return outcome
    return replace(outcome, error=replace(error, message=f"{row.where}: {error.message}"))

"""Incidents with the evidence that the job folder has for them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from onward._diagnosis.causes import cause
from onward._protocol.incidents import Incident

_SHOWN_AT_EACH_END = 50
_READ_BYTES = 8000
_LOG_LINES = 20


@dataclass(frozen=True)
class Case:
    incident: Incident
    is_new: bool  # the first with its cause
    meaning: str | None  # of its cause
    stacks: str
    log_tail: str


def read_cases(folder: Path, incidents: Sequence[Incident]) -> list[Case]:
    """Of many, the first and the last: how the trouble began, and how things stand."""
    if len(incidents) > 2 * _SHOWN_AT_EACH_END:
        incidents = [*incidents[:_SHOWN_AT_EACH_END], *incidents[-_SHOWN_AT_EACH_END:]]
    firsts = {incident.cause: incident for incident in reversed(incidents)}
    return [_case(folder / one.evidence, one, is_new=firsts[one.cause] is one) for one in incidents]


def _case(evidence: Path, incident: Incident, *, is_new: bool) -> Case:
    entry, log = cause(incident.cause), _read(evidence / "log-tail.txt", from_end=True)
    log_tail = "\n".join(log.splitlines()[-_LOG_LINES:])
    return Case(incident, is_new, entry.meaning if entry else None, _read(evidence / "stacks.txt"), log_tail)


def _read(path: Path, *, from_end: bool = False) -> str:
    """Evidence may have been deleted, and most incidents lack some of it."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _READ_BYTES) if from_end else 0)
            return file.read(_READ_BYTES).decode(errors="replace").strip()
    except OSError:
        return ""

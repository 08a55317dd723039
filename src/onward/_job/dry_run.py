"""Goes through a whole job's input without an engine, and without touching its folder."""

import os
from dataclasses import dataclass, field

from onward._data.inputs.image_references import is_url
from onward._job.job import read_history
from onward._job.plan import Plan
from onward._job.resume import new_job, resume
from onward._protocol.requests import Request
from onward._protocol.results import Outcome
from onward._protocol.rows import InputRow, same_request

_SHOWN_PROBLEMS = 10


@dataclass
class Rehearsal:
    rows: int = 0
    done: int = 0
    bad: int = 0
    problems: list[str] = field(default_factory=list)  # the first few
    first: tuple[str, Request] | None = None


def rehearse(plan: Plan) -> Rehearsal:
    history = read_history(plan.folder)
    resumption = new_job(plan.settings.task) if plan.fresh else resume(history, plan.settings.task)
    resuming = not (plan.fresh or resumption.void_rows)
    preparer, index, found = plan.preparer(resumption.task), history.index, Rehearsal()
    retried = set(index.failed_rows() if plan.retry_failed else ())
    for number, source in enumerate(plan.source.rows()):
        row = preparer.prepare(number, source)
        found.rows += 1
        if resuming and number in index and number not in retried:
            found.done += same_request(index.fingerprint(number), row.fingerprint)
        if problem := _problem(row):
            found.bad += 1
            found.problems += [problem][: _SHOWN_PROBLEMS - len(found.problems)]
        elif found.first is None and isinstance(row.work, Request):
            found.first = row.where, row.work
    return found


def _problem(row: InputRow) -> str | None:
    if isinstance(row.work, Outcome):
        return row.work.error.message if row.work.error else None
    for image in row.work.images:
        if not is_url(image.source) and not os.path.isfile(image.source):  # noqa: PTH113 - may be too long
            return f"{row.where}: there is no image {image.source}"
    return None

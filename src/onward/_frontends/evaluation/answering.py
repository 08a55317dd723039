"""All of a model's recorded requests as one job. They stay on disk, and pass through memory as needed."""

import queue
import threading
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from onward._data.inputs.formats import short_name
from onward._frontends.evaluation.subjects import Benchmark
from onward._frontends.run.batches import in_batches
from onward._job.calls import CallRows
from onward._job.job import Job
from onward._job.matching import Matcher
from onward._job.resume import SettingsChangedError, resume
from onward._journal.history import History
from onward._preflight.engine import fit
from onward._preflight.plan import Plan
from onward._protocol.errors import OnwardError
from onward._protocol.notices import Notice, Notify
from onward._protocol.requests import Request
from onward._protocol.rows import InputRow
from onward._views.progress import say, show_progress
from onward._views.summary import outcome_lines
from onward._views.words import counted

_REFRESH_S = 0.2
_STOP_LIMIT_S = 4.0  # schedulers and users are promised 5
_ANY_MODEL = ""  # the job's settings tell models apart, so its rows need not

_decode = msgspec.json.Decoder(Request).decode


def answer(plan: Plan, benchmarks: list[Benchmark], alert: Notify) -> OnwardError | None:
    """Run the job, and then hand out its answers. Return what stopped it early, if anything did."""
    notices: queue.SimpleQueue[Notice] = queue.SimpleQueue()
    plan.settings = fit(plan.settings, [next(_requests(plan, benchmark)) for benchmark in benchmarks])
    try:
        job = Job(plan, notices.put)
    except SettingsChangedError:
        say(f"The answers in {short_name(plan.folder.path)} are another model's, so none is reused.")
        plan.fresh = True
        job = Job(plan, notices.put)
    try:
        for rows in in_batches(_rows(plan, benchmarks)):
            job.match(rows)
        job.expect(job.matched)
        if done := job.compare(job.matched).kept:
            say(f"Resuming {short_name(plan.folder.path)}, which has {counted(done, 'row')} of these done.")
        threading.Thread(target=_feed, args=(job, benchmarks), name="onward-feed", daemon=True).start()
        _follow(job, notices, alert)
    finally:
        job.stop(_STOP_LIMIT_S)
    status = replace(job.status, cut_off=0, cut_off_thinking=0)  # those are shown with each score
    say("\n".join(outcome_lines(status)))
    if (error := job.error) is not None and not isinstance(error, OnwardError):
        raise error
    _hand_out(job.history, benchmarks)
    return error


def recall(plan: Plan, benchmarks: list[Benchmark]) -> None:
    """Hand out the answers that the job has, and leave it as it is."""
    history = History(plan.folder) if plan.folder.journal.is_dir() else None
    try:
        if history is None or any(each.why == "settings" for each in resume(history, plan).revoked):
            raise SettingsChangedError
    except SettingsChangedError:
        raise OnwardError("This run has no answers of this model. Leave out -m eval.") from None
    matcher = Matcher.in_memory(history, are_calls=True)
    for rows in in_batches(_rows(plan, benchmarks)):
        matcher.match(rows)
    _hand_out(history, benchmarks)


def _feed(job: Job, benchmarks: list[Benchmark]) -> None:
    try:
        for rows in in_batches(_rows(job.plan, benchmarks)):
            job.wait_for_room()
            job.submit(rows, more_at_hand=True)
        job.end_input()
    except Exception as error:
        job.end_input(error)


def _follow(job: Job, notices: "queue.SimpleQueue[Notice]", alert: Notify) -> None:
    with show_progress() as progress:
        while True:
            ended = job.wait(_REFRESH_S)
            while not notices.empty():
                notice = notices.get()
                progress.say(notice.text, routine=notice.routine)
                alert(notice)
            if ended:
                return
            progress.update(job.status)


def _hand_out(history: History, benchmarks: list[Benchmark]) -> None:
    rows = range(0)
    for benchmark in benchmarks:
        with benchmark.requests.open("rb") as lines:
            rows = range(rows.stop, rows.stop + sum(1 for _ in lines))
        if not all(row in history.index for row in rows):
            benchmark.problem = "Not all of its rows are answered. Resume with -r, and without -m eval."
            continue
        with benchmark.answers.open("wb") as file:
            file.writelines(msgspec.json.encode(each.outcome) + b"\n" for each in history.read(rows))


def _rows(plan: Plan, benchmarks: list[Benchmark]) -> Iterator[InputRow]:
    rows = CallRows(_ANY_MODEL)
    for benchmark in benchmarks:
        for request in _requests(plan, benchmark):
            yield rows.row_for(
                request, request.adapter and "the job's", f"{benchmark.name} row {request.row}"
            )


def _requests(plan: Plan, benchmark: Benchmark) -> Iterator[Request]:
    with benchmark.requests.open("rb") as lines:
        yield from (replace(_decode(line), adapter=plan.settings.task.adapter) for line in lines)

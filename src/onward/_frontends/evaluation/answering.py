"""All of a model's recorded requests as one job. They stay on disk, and pass through memory as needed."""

import dataclasses
import queue
import time
from array import array
from collections.abc import Callable, Iterator

import msgspec
from msgspec.structs import replace

from onward._data.inputs.formats import short_name
from onward._frontends.evaluation.subjects import Benchmark
from onward._job.calls import CallFeed, Numbering, resume_calls
from onward._job.plan import Plan
from onward._job.recorder import Notice, Notify
from onward._job.resume import SettingsChangedError, resume
from onward._job.run import Run
from onward._journal.history import History
from onward._preflight.engine import fit
from onward._protocol.errors import OnwardError
from onward._protocol.requests import Request
from onward._protocol.rows import InputRow
from onward._views.progress import say, show_progress
from onward._views.summary import outcome_lines
from onward._views.words import counted

_REFRESH_S = 0.2
_STOP_LIMIT_S = 4.0  # schedulers and users are promised 5
_ANY_MODEL = ""  # the job's settings tell models apart, so its rows need not

_decode = msgspec.json.Decoder(Request).decode


class _RecordedFeed(CallFeed):
    def __init__(self, wake: Callable[[], None]) -> None:
        super().__init__(wake)
        self._unread: Iterator[InputRow] | None = None

    def open(self, rows: Iterator[InputRow], total: int) -> None:
        self.rows_seen = self.total = total
        self._unread = rows
        self.wake()

    def take(self) -> InputRow | None:
        if self._unread is None or self.exhausted:
            return None
        if (row := next(self._unread, None)) is None:
            self.close()
        return row


class _Places:
    """Where a benchmark's requests are in the job, which knows them by their content."""

    def __init__(self, numbering: Numbering, benchmark: Benchmark) -> None:
        self._numbering, self._benchmark = numbering, benchmark
        self.rows, self._fingerprints = array("q"), array("Q")
        for request in _requests(benchmark):
            numbered = numbering.row_for(request, None)
            self.rows.append(numbered.row)
            self._fingerprints.append(numbered.fingerprint)

    def unanswered(self, history: History) -> Iterator[InputRow]:
        """Finished rows are not even parsed, since the coordinator's loop waits for this."""
        with self._benchmark.requests.open("rb") as lines:
            for line, row, fingerprint in zip(lines, self.rows, self._fingerprints, strict=True):
                if row not in history.index:
                    request = _decode(line)
                    where = f"{self._benchmark.name} row {request.row}"
                    fields = self._numbering.row_for(request, None).fields
                    yield InputRow(row, fingerprint, fields, where, replace(request, row=row))

    def hand_out(self, history: History) -> None:
        if not all(row in history.index for row in self.rows):
            self._benchmark.problem = "Not all of its rows are answered. Resume with -r, and without -m eval."
            return
        with self._benchmark.answers.open("wb") as file:
            file.writelines(msgspec.json.encode(each.outcome) + b"\n" for each in history.read(self.rows))


def answer(plan: Plan, benchmarks: list[Benchmark], alert: Notify) -> OnwardError | None:
    """Run the job, and then hand out its answers. Return what stopped it early, if anything did."""
    notices: queue.SimpleQueue[Notice] = queue.SimpleQueue()
    first_requests = [next(_requests(benchmark)) for benchmark in benchmarks]
    plan = dataclasses.replace(plan, settings=fit(plan.settings, first_requests))
    try:
        job, feed = _open(plan, notices.put)
    except SettingsChangedError:
        say(f"The answers in {short_name(plan.folder.path)} are another model's, so none is reused.")
        job, feed = _open(dataclasses.replace(plan, fresh=True), notices.put)
    try:
        history, numbering = job.history, Numbering(job.history, _ANY_MODEL)
        places = [_Places(numbering, benchmark) for benchmark in benchmarks]
        if done := sum(row in history.index for each in places for row in each.rows):
            say(f"Resuming {short_name(plan.folder.path)}, which has {counted(done, 'row')} of these done.")
        total = numbering.total
        feed.open((row for each in places for row in each.unanswered(history)), total)
        _follow(job, notices, alert)
    finally:
        job.interrupt()
        job.wait(_STOP_LIMIT_S)
    say(
        "\n".join(outcome_lines(replace(job.status, cut_off=0, cut_off_thinking=0)))
    )  # cut-offs are shown with each score
    if (error := job.error) is not None and not isinstance(error, OnwardError):
        raise error
    for each in places:
        each.hand_out(history)
    return error


def recall(plan: Plan, benchmarks: list[Benchmark]) -> None:
    """Hand out the answers that the job has, and leave it as it is."""
    history = History(plan.folder) if plan.folder.journal.is_dir() else None
    try:
        if history is None or resume(history, plan.settings.task).void_rows:
            raise SettingsChangedError
    except SettingsChangedError:
        raise OnwardError("This run has no answers of this model. Leave out -m eval.") from None
    numbering = Numbering(history, _ANY_MODEL)
    for benchmark in benchmarks:
        _Places(numbering, benchmark).hand_out(history)


def _open(plan: Plan, notify: Notify) -> tuple[Run, _RecordedFeed]:
    feeds: list[_RecordedFeed] = []

    def keep_feed(wake: Callable[[], None]) -> _RecordedFeed:
        feeds.append(_RecordedFeed(wake))
        return feeds[0]

    return Run(plan, notify, began_at=time.monotonic(), resume=resume_calls, make_feed=keep_feed), feeds[0]


def _follow(job: Run, notices: "queue.SimpleQueue[Notice]", alert: Notify) -> None:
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


def _requests(benchmark: Benchmark) -> Iterator[Request]:
    with benchmark.requests.open("rb") as lines:
        yield from map(_decode, lines)

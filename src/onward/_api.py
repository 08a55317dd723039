"""The Python API. All of it is promised to users: add to it, and rename nothing."""

import contextlib
import dataclasses
import json
import logging
import tempfile
import time
from collections.abc import Generator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from onward._data.outputs.details import details_of
from onward._job import job as jobs
from onward._job.options import Options, PathLike
from onward._job.plan import Plan, make_plan
from onward._job.recorder import Notice
from onward._job.run import Run
from onward._protocol.paths import expand_home
from onward._protocol.results import FinishedRow
from onward._views.outlets import run_with_outlets

_log = logging.getLogger("onward")
_POLL_INTERVAL_S = 0.05
_STOP_WAIT_S = 15.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    """How one row ended. The fields mean what they do in an output file."""

    row: int
    fields: dict[str, Any]  # the row's own
    response: str | list[str] | list[dict[str, Any]] | None
    error: dict[str, str] | None  # `code` and `message`
    finish_reason: str | None
    prompt_tokens: int
    completion_tokens: int
    attempts: int
    reasoning: str | None = None
    tool_calls: list[Any] | None = None
    logprobs: list[Any] | None = None
    choices: list[dict[str, Any]] | None = None

    @property
    def status(self) -> str:
        return "error" if self.error else "ok"


class Job:
    """A job folder, during its run or after it. Raises OnwardError if `path` is not one."""

    def __init__(self, path: PathLike) -> None:
        self._folder = jobs.find_job(path)

    def __repr__(self) -> str:
        return f"onward.Job({str(self._folder.path)!r})"

    def status(self) -> dict[str, Any]:
        """What `onward status --json` prints."""
        status: dict[str, Any] = json.loads(msgspec.json.encode(jobs.read_status(self._folder)))
        return status

    def results(self) -> Iterator[Result]:
        """The rows that have finished so far, in input order."""
        return map(_result, jobs.finished_rows(jobs.read_history(self._folder)))

    def export(self, output: PathLike) -> None:
        """Write the rows that have finished so far, as `onward export` does."""
        for text in jobs.export(jobs.read_history(self._folder), Path(expand_home(output))):
            _log.warning(text)


def run(
    rows: PathLike | Iterable[Mapping[str, Any] | PathLike], *, model: PathLike, **options: Any
) -> Generator[Result, None, None]:
    """Run a batch job, or resume it, and give one result for each row in input order.

    `rows` is a file, folder or glob, a list of paths, or any iterable of dicts and prompts.
    `options` are the flags of `onward run`, such as `job="captions.job"` or `max_tokens=64`.

    The job runs while you iterate, ahead of you, and stops if you close the iterator. With `output`
    it runs at once, and the call returns when the file is written. With neither `job` nor `output`,
    nothing is kept for a resume. A fault of the whole job raises OnwardError.
    """
    began_at = time.monotonic()
    if unknown := options.keys() - {field.name for field in dataclasses.fields(Options)}:
        raise TypeError(f"run() got an unexpected keyword argument {min(unknown)!r}")
    given = Options(model=model, **options)
    with contextlib.ExitStack() as cleanup:
        if given.job is None and given.output is None:
            given = dataclasses.replace(given, job=cleanup.enter_context(tempfile.TemporaryDirectory(".job")))
        plan = make_plan(rows, given, splits_reasoning=True)
        if given.output is None:
            return _stream(plan, given, cleanup.pop_all(), time.monotonic() - began_at)
    with _running(plan, given, began_at) as job:
        while not job.wait(_POLL_INTERVAL_S):
            pass
    return (_result(row) for row in jobs.finished_rows(job.history))


def _stream(
    plan: Plan, options: Options, cleanup: contextlib.ExitStack, preparing_s: float
) -> Generator[Result, None, None]:
    with cleanup, _running(plan, options, time.monotonic() - preparing_s) as job:
        given, ended = 0, False
        while not ended:
            ended = job.wait(_POLL_INTERVAL_S)
            rows = range(given, job.settled)
            yield from map(_result, job.history.read(rows))
            given = rows.stop


@contextlib.contextmanager
def _running(plan: Plan, options: Options, began_at: float) -> Iterator[Run]:
    with run_with_outlets(plan, options, _tell, began_at=began_at) as job:
        try:
            yield job
        finally:
            job.interrupt()
            job.wait(_STOP_WAIT_S)
    if job.error:
        raise job.error


def _tell(notice: Notice) -> None:
    _log.log(logging.INFO if notice.routine else logging.WARNING, notice.text)


def _result(finished: FinishedRow) -> Result:
    outcome, error = finished.outcome, finished.outcome.error
    return Result(
        row=finished.row,
        fields=json.loads(bytes(finished.fields)),
        response=outcome.response,
        error={"code": error.code.value, "message": error.message} if error else None,
        finish_reason=outcome.finish_reason,
        prompt_tokens=outcome.prompt_tokens,
        completion_tokens=outcome.completion_tokens,
        attempts=finished.attempts,
        **details_of(outcome),
    )

"""The Python API. All of it is promised to users: add to it, and rename nothing."""

import dataclasses
import json
import logging
import os
import shutil
import sys
import tempfile
import time
import weakref
from collections.abc import Generator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from onward._data.inputs.generators import excuse_the_wait
from onward._data.outputs.details import details_of
from onward._engines.accelerators import sees_gpu
from onward._frontends.run.running import running
from onward._job import reading as jobs
from onward._preflight.checks import plan_rows
from onward._preflight.plan import Plan
from onward._protocol.notices import Notice
from onward._protocol.options import Options, PathLike
from onward._protocol.paths import expand_home
from onward._protocol.results import FinishedRow

_log = logging.getLogger("onward")
_POLL_INTERVAL_S = 0.05
_LINGER_S = 10.0  # for the next step of a pipeline to take over the engines
_GPU_LIBRARIES = {"torch", "jax", "tensorflow", "cupy", "llama_cpp"}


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
    nothing is kept for a resume. Calls on the same model share its engines.
    A fault of the whole job raises OnwardError.
    """
    began_at = time.monotonic()
    if unknown := options.keys() - {field.name for field in dataclasses.fields(Options)}:
        raise TypeError(f"run() got an unexpected keyword argument {min(unknown)!r}")
    given = Options(model=model, **options)
    folder = None if given.job or given.output else _TemporaryFolder()
    plan = plan_rows(rows, dataclasses.replace(given, job=folder.path) if folder else given)
    plan.shares_engines, plan.linger_s = not plan.settings.engine.is_url, _linger_s()
    if given.output is None:
        return _stream(plan, folder, time.monotonic() - began_at)
    with running(plan, _tell, began_at=began_at) as (job, feed):
        while not job.wait(0 if feed and feed.pull() else _POLL_INTERVAL_S):
            excuse_the_wait()
    if job.error:
        raise job.error
    return (_result(row) for row in jobs.finished_rows(job.history))


class _TemporaryFolder:
    """Unlike the standard library's, it is not removed when a forked child exits."""

    def __init__(self) -> None:
        self.path = tempfile.mkdtemp(".job")
        self.remove = weakref.finalize(self, self._remove, self.path, os.getpid())

    @staticmethod
    def _remove(path: str, owner: int) -> None:
        if os.getpid() == owner:
            shutil.rmtree(path, ignore_errors=True)


def _linger_s() -> float:
    """A program that has a GPU library of its own may need the GPUs as soon as the job ends."""
    return 0.0 if _GPU_LIBRARIES & sys.modules.keys() and sees_gpu() else _LINGER_S


def _stream(plan: Plan, folder: _TemporaryFolder | None, preparing_s: float) -> Generator[Result, None, None]:
    try:
        with running(plan, _tell, began_at=time.monotonic() - preparing_s) as (job, feed):
            job.confirm_promptly()
            given, ended = 0, False
            while not ended:
                excuse_the_wait()
                ended = job.wait(0 if feed and feed.pull() else _POLL_INTERVAL_S)
                rows = range(given, job.settled)
                for finished in job.history.read(rows):
                    yield _result(finished)
                    job.check_not_forked()
                    if feed:
                        feed.pull(results_wait=True)
                given = rows.stop
    finally:
        if folder:
            folder.remove()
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

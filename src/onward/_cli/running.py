"""What `onward run` does once its flags are read."""

import os
import queue
import time
from pathlib import Path
from typing import Any

import msgspec

from onward._cli import signals
from onward._cli.exits import Exit
from onward._data.inputs.formats import short_name
from onward._job.checkup import check_up
from onward._job.dry_run import rehearse
from onward._job.options import Options
from onward._job.plan import Plan, default_output, make_plan
from onward._job.recorder import Notice
from onward._job.run import Run
from onward._protocol.errors import OnwardError, UsageError
from onward._protocol.status import JobState
from onward._views.outlets import run_with_outlets
from onward._views.progress import say, show_progress
from onward._views.prompts import request_text
from onward._views.summary import next_command, outcome_lines
from onward._views.words import counted, one_line, printable

_REFRESH_S = 0.2
_STOP_LIMIT_S = 4.5  # schedulers and users are promised 5


def run(inputs: list[str], flags: dict[str, Any], *, dry_run: bool) -> Exit:
    began_at = time.monotonic() - time.process_time()  # the interpreter's start is part of the job's time
    if not all(inputs):
        raise OnwardError("An input's name is empty. Is a shell variable unset?")
    flags["output"] = flags["output"] or default_output(inputs[0])
    flags["params"] = dict(map(_read_param, flags.pop("param") or ()))
    options = Options(**flags)
    plan = make_plan([Path(name) for name in inputs], options, splits_reasoning=True)
    if dry_run:
        return _rehearse(plan)
    notices: queue.SimpleQueue[Notice] = queue.SimpleQueue()
    with run_with_outlets(plan, options, notices.put, began_at=began_at) as job:
        if done := job.status.rows.ok + job.status.rows.error:
            say(f"Resuming {short_name(plan.folder.path)}, which has {counted(done, 'row')} done.")
        _follow(job, notices)
    return _conclude(job)


def _read_param(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (name.strip() and equals and value):
        raise UsageError(f"--param takes KEY=VALUE, such as min_p=0.05, not {text!r}.")
    try:
        return name.strip(), msgspec.json.decode(value)
    except (ValueError, RecursionError) as error:
        if value.lstrip().startswith("{") and name.strip() not in ("stop", "regex", "guided_regex"):
            advice = "Put it in single quotes for the shell, with double quotes and true or false inside"
            raise UsageError(f"--param {name} is not valid JSON: {error}. {advice}.") from None
        return name.strip(), value


def _follow(job: Run, notices: "queue.SimpleQueue[Notice]") -> None:
    interrupts: list[float] = []

    def interrupt() -> None:
        interrupts.append(time.monotonic())
        job.interrupt()

    signals.on_interrupt(interrupt)
    with show_progress() as progress:
        while not (interrupts and time.monotonic() - interrupts[0] > _STOP_LIMIT_S):
            ended = job.wait(_REFRESH_S)
            while not notices.empty():
                notice = notices.get()
                progress.say(notice.text, routine=notice.routine)
            if ended:
                return
            progress.update(job.status)
    say(f"Interrupted. The disk or the engine is slow to let go; run {_same_command(job)} to resume.")
    os._exit(Exit.INTERRUPTED)  # the journal needs no farewell, and the supervisor cleans up by itself


def _conclude(job: Run) -> Exit:
    status = job.status
    command = next_command(status, short_name(job.plan.folder.path))
    say("\n".join(outcome_lines(status)))
    if status.state is JobState.COMPLETE:
        if first := next(job.history.read(job.history.index.failed_rows()[: status.rows.error]), None):
            say(f"The first error: {one_line(first.outcome.error.message if first.outcome.error else '')}")
            say(f"To redo the rows with errors, run {_same_command(job)} with --retry-failed.")
        say(f"Output: {short_name(Path(status.output or ''))}\nNext: {command}")
        return Exit.ERROR_ROWS if status.rows.error else Exit.OK
    kept = f" For the rows so far: {command}" if status.rows.ok else ""
    say(f"Run {_same_command(job)} to resume.{kept}")
    if job.error:
        raise job.error
    return Exit.INTERRUPTED


def _same_command(job: Run) -> str:
    return "the same command, less --fresh," if job.plan.fresh else "the same command"


def _rehearse(plan: Plan) -> Exit:
    check_up(plan.settings, plan.folder.path, lambda notice: say(notice.text))
    found = rehearse(plan)
    for note in (*plan.notes, *plan.warnings):
        say(note)
    if found.first:
        where, request = found.first
        say(f"The prompt for {where}:")
        print(printable(request_text(request)), flush=True)
    for problem in found.problems:
        say(problem)
    done = f", {found.done:,} done already" if found.done else ""
    output = short_name(Path(plan.settings.output or ""))
    say(f"{counted(found.rows, 'row')}, {found.bad:,} bad{done}. Nothing was run. Output: {output}")
    return Exit.OK

"""A job folder seen from outside, during its run or after it."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from onward._data.inputs.formats import short_name
from onward._journal.folder import JobFolder
from onward._journal.history import History, Outline
from onward._journal.lock import is_live
from onward._protocol.errors import OnwardError
from onward._protocol.paths import expand_home
from onward._protocol.results import FinishedRow
from onward._protocol.status import JobState, Status

Fold = TypeVar("Fold", History, Outline)


def find_job(path: str | os.PathLike[str]) -> JobFolder:
    """`path` is the folder, or the output that it is named after."""
    given = Path(expand_home(path)).absolute()
    for folder in (JobFolder(given), JobFolder(Path(f"{given}.job"))):
        if os.path.isdir(folder.journal):  # noqa: PTH112 - pathlib's raises on a name that is too long
            return folder
    raise OnwardError(
        f"{os.fspath(path)} is not a job folder. A job's folder is its output's name plus .job."
    )


def read_history(folder: JobFolder) -> History:
    return _read(History, folder)


def read_outline(folder: JobFolder) -> Outline:
    return _read(Outline, folder)


def _read(fold: Callable[[JobFolder], Fold], folder: JobFolder) -> Fold:
    try:
        return fold(folder)
    except OSError as error:
        raise OnwardError(f"Cannot read {error.filename or folder.path}: {error.strerror}.") from error


def read_status(folder: JobFolder) -> Status:
    live, snapshot = is_live(folder), folder.read_snapshot()
    if live and snapshot and snapshot.status.state is JobState.RUNNING:
        return snapshot.status
    history = read_outline(folder)
    status = history.status()
    if live:
        return replace(status, state=JobState.RUNNING)
    if history.ended is None and snapshot and snapshot.status.state is JobState.FAILED:
        # The journal could not take its last entry.
        return replace(status, state=JobState.FAILED, reason=snapshot.status.reason)
    return status


def finished_rows(history: History) -> Iterator[FinishedRow]:
    return history.read(history.index.finished_rows(history.total))


def export(history: History, output: Path) -> list[str]:
    """Write the rows that are finished, and return notices for the user."""
    from onward._data.outputs.export import write_output
    from onward._preflight.job import check_destination

    settings = history.settings
    inputs = map(Path, settings.inputs if settings else ())
    if output.exists() and any(path.exists() and path.samefile(output) for path in inputs):
        raise OnwardError(f"{short_name(output)} is one of the job's inputs. Choose another output with -o.")
    check_destination(output, history.folder)
    notices = write_output(
        output,
        lambda: finished_rows(history),
        response_field=settings.response_field if settings else None,
        model=settings.task.model if settings else "",
    )
    if unverified := len(history.unverified):
        notices.append(
            f"No probe has confirmed the last answers ({unverified:,}) yet, so a resume may change them."
        )
    return [
        f"{damage}. Run the job again to redo any rows lost there." for damage in history.damage[:1]
    ] + notices

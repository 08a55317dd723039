"""Runs one row of a job alone on a fresh engine. The job's folder is only read."""

import json
import secrets
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from msgspec import Raw, ValidationError, convert
from msgspec.structs import replace

from onward._data.inputs.prepare import Preparer
from onward._data.inputs.sources import read_files, read_objects
from onward._diagnosis.secrets import HIDDEN
from onward._job.calls import IMAGE_COUNT
from onward._job.replica import Replica
from onward._journal.folder import JobFolder
from onward._journal.history import History
from onward._pool.placement.local import LocalPlacement
from onward._preflight.engine import resolve
from onward._protocol.engine_messages import Ready
from onward._protocol.errors import OnwardError, UsageError
from onward._protocol.incidents import Fault, Kind
from onward._protocol.replica_messages import Probe, Report, Run, Verified
from onward._protocol.requests import Request
from onward._protocol.results import ErrorCode, FinishedRow, Outcome
from onward._protocol.rows import InputRow
from onward._protocol.settings import EngineSettings, Settings
from onward._protocol.status import ReplicaState

_TICK_S = 0.2


@dataclass(frozen=True)
class Replayed:
    row: FinishedRow
    fault: Fault | None = None


def replay(history: History, row: int, engine: EngineSettings | None, say: Callable[[str], None]) -> Replayed:
    """`engine` takes the place of the job's own."""
    if history.settings is None:
        raise OnwardError(f"{history.folder.path} has no settings to replay with.")
    if not 0 <= row < history.total:
        raise UsageError(f"There is no row {row}: the job has {history.total:,} rows, counted from 0.")
    alone = replace(engine or history.settings.engine, replicas=1, more_urls=(), ray=None)
    settings = replace(history.settings, engine=alone)
    if HIDDEN in f"{settings.engine.name} {settings.engine.command}":
        raise OnwardError(
            "The job's engine had a secret, which was not stored. Give --engine or --engine-command."
        )
    resolved = resolve(settings)
    settings, has_chat_template = resolved.settings, resolved.has_chat_template
    found = _find_row(history, Preparer(settings.task, has_chat_template=has_chat_template), row)
    if isinstance(found.work, Outcome):
        outcome, fault = found.work, None
    else:
        say(f"Running row {row} alone on a fresh engine.")
        outcome, fault = _run_alone(settings, found.work)
    return Replayed(FinishedRow(row, found.fingerprint, Raw(found.fields), outcome, attempts=1), fault)


def _find_row(history: History, preparer: Preparer, row: int) -> InputRow:
    """From the journal if that gives the very request that ran. Relative paths need the input file."""
    files = [Path(name) for name in (history.settings.inputs if history.settings else ())]
    recorded = None
    for finished in history.read([row] if row in history.index else []):
        fields = json.loads(bytes(finished.fields))
        recorded = preparer.prepare(row, next(read_objects([fields])))
        if recorded.fingerprint != finished.fingerprint:
            if {"params", "adapter"} <= fields.keys() and not files:
                return _recorded_call(finished, fields)
        elif not getattr(recorded.work, "adapter", None):
            return recorded
    if all(file.exists() for file in files):
        for source in islice(read_files(files), row, row + 1):
            return preparer.prepare(row, source)
    if recorded is None:
        raise OnwardError(
            f"Row {row} has not finished, and the job's input is no longer there to read it from."
        )
    return recorded


def _recorded_call(finished: FinishedRow, fields: dict[str, Any]) -> InputRow:
    """A script's or an evaluation's, whose fields are the request's own."""
    row = finished.row
    if IMAGE_COUNT in fields:
        raise OnwardError(f"Row {row} is a script's call with images, which the job folder does not keep.")
    try:
        request = convert(fields | {"row": row, "sampling": fields["params"]}, Request)
    except ValidationError as error:
        raise OnwardError(f"The request of row {row} cannot be made again: {error}.") from None
    return InputRow(row, finished.fingerprint, bytes(finished.fields), f"request {row}", request)


def _run_alone(settings: Settings, request: Request) -> tuple[Outcome, Fault | None]:
    news = threading.Event()
    with tempfile.TemporaryDirectory(prefix="onward-replay-") as folder:
        replica = Replica(
            "r0", LocalPlacement(settings.engine), JobFolder(Path(folder)), secrets.token_hex(8), news.set
        )
        try:
            replica.start(settings)
            return _follow(replica, request, news, probes=settings.engine.probes)
        finally:
            replica.stop()


def _follow(
    replica: Replica, request: Request, news: threading.Event, *, probes: bool
) -> tuple[Outcome, Fault | None]:
    outcome = None
    while True:  # the supervisor's watchdogs bound this, and the replica watches the supervisor
        began = time.monotonic()
        news.wait(_TICK_S)
        news.clear()
        for event in replica.events(time.monotonic() - began, lambda: (request.row,)):
            match event:
                case Ready():
                    replica.send(Run([request], patience=1.0))
                case Report(answers=[answer]):
                    outcome = answer.outcome
                    if not probes:
                        return outcome, None
                    replica.send(Probe())
                case Verified(answers=1) if outcome:
                    return outcome, None
                case Fault() if replica.state is ReplicaState.SERVING:
                    code = ErrorCode.STALLS_ENGINE if event.kind is Kind.STALL else ErrorCode.KILLS_ENGINE
                    return Outcome.failed(code, event.summary), event
                case Fault():
                    raise OnwardError(f"The engine failed before the row was sent: {event.summary}")

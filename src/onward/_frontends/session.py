"""A job whose requests arrive in calls. The engine stays up between them, and a rerun replays them."""

import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import as_completed

from msgspec.structs import replace

from onward._data.inputs.formats import short_name
from onward._engines.digests import FolderDigests
from onward._engines.model_files import inspect_adapter, inspect_model
from onward._job.calls import CallRows
from onward._job.job import STOP_LIMIT_S, Job
from onward._job.resume import SettingsChangedError
from onward._preflight.checks import plan_calls
from onward._preflight.engine import fit
from onward._protocol.incidents import Kind
from onward._protocol.notices import Notice, Notify
from onward._protocol.options import Options
from onward._protocol.requests import Request
from onward._protocol.results import Outcome
from onward._protocol.settings import Settings
from onward._protocol.status import Status

_PROBE_CHECK_S = 0.1
_LONG_CALL_S = 30.0  # a probe after a shorter call would cost more than a hundredth of it


class Session:
    """Safe to call from several threads. Faults of the whole job raise OnwardError."""

    def __init__(self, options: Options, notify: Notify) -> None:
        began_at, plan = time.monotonic(), plan_calls(options)
        self.has_chat_template = plan.has_chat_template
        self._submitting = threading.Lock()
        self._digests = FolderDigests()
        self._loaded_adapters: dict[str, str] = {}
        self._told_of_replay = False
        try:
            self._job = Job(plan, notify, began_at=began_at)
        except SettingsChangedError:
            notify(Notice("The model has changed since these calls were recorded, so none is replayed."))
            plan.fresh = True
            self._job = Job(plan, notify, began_at=began_at)
        self._rows = CallRows(
            self._digests.of(plan.settings.task.model, lambda name: inspect_model(name).digest)
        )

    @property
    def settings(self) -> Settings:
        return self._job.plan.settings

    @property
    def status(self) -> Status:
        return self._job.status

    def answer(self, requests: Sequence[Request]) -> list[Outcome]:
        began_at, corruptions, revocations = time.monotonic(), self._corruptions(), self._job.revocations
        rows = self._submit(requests)
        while True:
            outcomes = [future.result() for future in self._job.futures(rows)]
            if time.monotonic() - began_at >= _LONG_CALL_S:
                self._wait_for_probe()
            if revocations == (revocations := self._job.revocations):
                return outcomes
            if corruptions != (corruptions := self._corruptions()) and len(rows) < self._rows.count:
                self._job.notify(
                    Notice("Answers of the last few calls may be corrupt. A rerun will mend them.")
                )

    def stream(self, requests: Sequence[Request]) -> Iterator[tuple[int, Outcome]]:
        """Each request's place and outcome, as it finishes. The work begins at once."""
        places = {future: place for place, future in enumerate(self._job.futures(self._submit(requests)))}
        return ((places[future], future.result()) for future in as_completed(places))

    def close(self, finished: bool) -> None:
        """After a finished script, the next run draws new samples."""
        if finished:
            self._job.expect(self._rows.count or None)
            self._job.end_input()
            self._job.wait(STOP_LIMIT_S)
        self._job.stop()

    def _submit(self, requests: Sequence[Request]) -> range:
        job, default = self._job, self.settings.task.adapter
        requests = (
            [replace(each, adapter=each.adapter or default) for each in requests] if default else requests
        )
        with self._submitting:
            names = {request.adapter for request in requests if request.adapter}
            adapters = {name: self._digests.of(name, inspect_adapter) for name in names}
            first = self._rows.count
            rows = [self._rows.row_for(request, adapters.get(request.adapter or "")) for request in requests]
            job.match(rows)
            new = [each for each, row in zip(requests, rows, strict=True) if not job.history.stands(row.row)]
            if len(new) < len(rows) and not self._told_of_replay:
                self._told_of_replay, folder = True, short_name(job.plan.folder.path)
                job.notify(
                    Notice(f"Replaying finished answers from {folder}. Delete it to compute them again.")
                )
            if new:
                self._prepare_engines(new, adapters)
            job.submit(rows)
            return range(first, self._rows.count)

    def _prepare_engines(self, requests: list[Request], adapters: dict[str, str]) -> None:
        """An engine must start again to take other settings, or to forget an adapter that has changed."""
        settings = fit(self.settings, requests)
        stale = any(self._loaded_adapters.get(name, digest) != digest for name, digest in adapters.items())
        self._loaded_adapters |= adapters
        if stale or settings != self.settings:
            self._job.restart_engines(settings)

    def _wait_for_probe(self) -> None:
        """Unless other calls keep the engine busy, in which case its regular probes must do."""
        job = self._job
        job.confirm_promptly()
        while job.has_unverified_rows and job.is_idle and not job.wait(_PROBE_CHECK_S):
            pass
        job.confirm_promptly(False)

    def _corruptions(self) -> int:
        return sum(incident.kind is Kind.CORRUPT for incident in list(self._job.history.incidents.values()))

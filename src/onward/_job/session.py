"""A job whose rows arrive in calls. The engine stays up between them, and a rerun replays finished ones."""

import contextlib
import dataclasses
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from onward._data.inputs.formats import short_name
from onward._engines.model_files import inspect_adapter, inspect_model
from onward._job.calls import CallFeed, FolderDigests, Numbering, resume_calls
from onward._job.options import Options
from onward._job.plan import Plan, make_plan
from onward._job.recorder import Notice, Notify
from onward._job.resume import SettingsChangedError, resume
from onward._job.run import Run
from onward._preflight.engine import fit
from onward._protocol.errors import OnwardError
from onward._protocol.incidents import Kind
from onward._protocol.requests import Request
from onward._protocol.results import FinishedRow, Outcome
from onward._protocol.rows import InputRow
from onward._protocol.settings import Settings
from onward._protocol.status import Status

_CHECK_INTERVAL_S = 0.1
_CLOSE_WAIT_S = 15.0
_LONG_CALL_S = 30.0  # a probe after a shorter call would cost more than a hundredth of it

_Answers = queue.SimpleQueue[tuple[int, Outcome]]


class Session:
    """Safe to call from several threads. Faults of the whole job raise OnwardError."""

    def __init__(self, options: Options, notify: Notify) -> None:
        began_at = time.monotonic()
        self._notify = notify
        self._planning = threading.Lock()
        self._handing_over = threading.Lock()
        self._waiting: dict[int, tuple[_Answers, int]] = {}
        self._digests = FolderDigests()
        self._loaded_adapters: dict[str, str] = {}
        self._told_of_replay = False
        self._calls = 0
        plan = make_plan([], options)
        self.has_chat_template = plan.has_chat_template
        try:
            self._open(plan, began_at, first=True)
        except SettingsChangedError:
            notify(Notice("The model has changed since these calls were recorded, so none is replayed."))
            self._open(dataclasses.replace(plan, fresh=True), began_at, first=True)
        model = self._digests.of(plan.settings.task.model, lambda name: inspect_model(name).digest)
        self._numbering = Numbering(self._run.history, model)

    @property
    def settings(self) -> Settings:
        return self._run.plan.settings

    @property
    def status(self) -> Status:
        return self._run.status

    def answer(self, requests: Sequence[Request]) -> list[Outcome]:
        began_at, corruptions = time.monotonic(), self._corruptions()
        rows = self._rows_for(requests)
        while True:
            outcomes = dict(self._collect(rows, self._submit(rows)))
            if time.monotonic() - began_at >= _LONG_CALL_S:
                self._wait_for_probe()
            if corruptions == (corruptions := self._corruptions()):
                return [outcomes[place] for place in range(len(rows))]
            if self._calls > 1:
                self._notify(Notice("Answers of the last few calls may be corrupt. A rerun will mend them."))

    def stream(self, requests: Sequence[Request]) -> Iterator[tuple[int, Outcome]]:
        """Each request's place and outcome, as it finishes. The work begins at once."""
        rows = self._rows_for(requests)
        return self._collect(rows, self._submit(rows))

    def close(self, finished: bool) -> None:
        """After a finished script, the next run draws new samples."""
        if finished:
            self._feed.close()
            self._run.wait(_CLOSE_WAIT_S)
        self._run.interrupt()
        self._run.wait(_CLOSE_WAIT_S)

    def _open(self, plan: Plan, began_at: float, *, first: bool) -> None:
        def make_feed(wake: Callable[[], None]) -> CallFeed:
            self._feed = CallFeed(wake)
            return self._feed

        self._submitted: set[int] = set()
        self._run = Run(
            plan,
            self._notify,
            began_at=began_at,
            resume=resume_calls if first else resume,
            make_feed=make_feed,
            on_finish=self._finished,
        )

    def _rows_for(self, requests: Sequence[Request]) -> list[InputRow]:
        with self._planning:
            self._calls += 1
            names = {request.adapter for request in requests if request.adapter}
            adapters = {name: self._digests.of(name, inspect_adapter) for name in names}
            rows = [
                self._numbering.row_for(request, adapters.get(request.adapter or "")) for request in requests
            ]
            index = self._run.history.index
            new = [request for request, row in zip(requests, rows, strict=True) if row.row not in index]
            if len(new) < len(rows) and not self._told_of_replay:
                self._told_of_replay = True
                folder = short_name(self._run.plan.folder.path)
                self._notify(
                    Notice(f"Replaying finished answers from {folder}. Delete it to compute them again.")
                )
            if new:
                self._prepare_engine(new, adapters)
            return rows

    def _prepare_engine(self, requests: list[Request], adapters: dict[str, str]) -> None:
        """An engine must start again to take other settings, or to forget an adapter that has changed."""
        settings = fit(self.settings, requests)
        stale = any(self._loaded_adapters.get(name, digest) != digest for name, digest in adapters.items())
        self._loaded_adapters |= adapters
        if stale or settings != self.settings:
            while self._waiting:
                self._pause()
            self.close(finished=False)
            plan = dataclasses.replace(self._run.plan, settings=settings, notes=[], warnings=[], fresh=False)
            self._open(plan, time.monotonic(), first=False)

    def _submit(self, rows: list[InputRow]) -> _Answers:
        answers = _Answers()
        with self._planning, self._handing_over:
            history = self._run.history
            done = {row.row: place for place, row in enumerate(rows) if row.row in history.index}
            for finished in history.read(done):
                answers.put((done[finished.row], finished.outcome))
            self._waiting |= {
                row.row: (answers, place) for place, row in enumerate(rows) if row.row not in done
            }
            new = [row for row in rows if row.row not in done and row.row not in self._submitted]
            self._submitted.update(row.row for row in new)
            self._feed.add(new, self._numbering.total)
        return answers

    def _finished(self, rows: list[FinishedRow]) -> None:
        with self._handing_over:
            for finished in rows:
                if waiter := self._waiting.pop(finished.row, None):
                    waiter[0].put((waiter[1], finished.outcome))

    def _collect(self, rows: list[InputRow], answers: _Answers) -> Iterator[tuple[int, Outcome]]:
        left = len(rows)
        while left:
            with contextlib.suppress(queue.Empty):
                yield answers.get(timeout=_CHECK_INTERVAL_S)
                left -= 1
                continue
            with self._planning:
                if answers.empty():
                    self._check_alive()

    def _wait_for_probe(self) -> None:
        """Unless other calls keep the engine busy, in which case its regular probes must do."""
        self._feed.wants_probe = True
        self._feed.wake()
        while self._run.has_unvouched_rows and not self._waiting:
            self._pause()
        self._feed.wants_probe = False

    def _pause(self) -> None:
        self._run.wait(_CHECK_INTERVAL_S)
        self._check_alive()

    def _check_alive(self) -> None:
        if self._run.wait(0):
            raise self._run.error or OnwardError("The engine has been closed.")

    def _corruptions(self) -> int:
        return sum(incident.kind is Kind.CORRUPT for incident in list(self._run.history.incidents.values()))

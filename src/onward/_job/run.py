"""One run of a job: claim its folder, coordinate in a thread, write the output, and record how it ended."""

import dataclasses
import errno
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

from msgspec.structs import replace

from onward._data.inputs.formats import short_name
from onward._data.outputs.export import write_output
from onward._diagnosis.secrets import without_secrets
from onward._job.coordinator import Coordinator
from onward._job.feed import Feed, InputFeed
from onward._job.plan import Plan
from onward._job.recorder import Notice, Notify, OnFinish, Recorder
from onward._job.resume import Resumption, resume, still_true
from onward._journal import entries
from onward._journal.history import History
from onward._journal.lock import JobLock
from onward._journal.writer import Writer
from onward._protocol.errors import OnwardError
from onward._protocol.results import FinishedRow
from onward._protocol.settings import Settings, Task
from onward._protocol.status import JobState, Status
from onward._supervisor.leftovers import sweep

_FENCE_CHECK_INTERVAL_S = 1.0


class _InterruptedError(Exception):
    pass


class Run:
    """The job runs in a thread of its own, so that neither a slow caller nor its event loop can hold it up.

    Making one claims the folder and may raise OnwardError. Later faults end up in `error`.
    """

    def __init__(
        self,
        plan: Plan,
        notify: Notify,
        *,
        began_at: float,
        resume: Callable[[History, Task], Resumption] = resume,
        make_feed: Callable[[Callable[[], None]], Feed] | None = None,
        on_finish: OnFinish | None = None,
    ) -> None:
        self.error: BaseException | None = None
        self._notify = notify
        self._interrupted = False
        self._fence_checked_at = 0.0
        self._final: Status | None = None
        self._ended = threading.Event()
        with ExitStack() as stack:
            try:
                self._lock = _claim(plan, notify)
                stack.callback(self._lock.release)
                self.history = History(plan.folder)
                self._checked = None if self.history.damage else self.history.checked
                resumption = resume(self.history, plan.settings.task)
                self.plan = dataclasses.replace(plan, settings=replace(plan.settings, task=resumption.task))
                earlier, stored = self.history.settings, without_secrets(self.plan.settings)
                self._writer = Writer(self.history, stored)
                stack.callback(self._writer.close)
                self._recorder = Recorder(self.history, self._writer, notify, on_finish)
                self._take_over(resumption, earlier, stored)
            except OSError as error:
                raise _storage_error(plan.folder.path, error) from error
            self._coordinator = Coordinator(
                self.plan,
                make_feed or self._input_feed,
                self._lock.marker,
                self._recorder,
                time.monotonic() - began_at,
            )
            plan.folder.write_snapshot(socket.gethostname(), self._coordinator.status)
            threading.Thread(target=self._work, name="onward-job", daemon=True).start()
            stack.pop_all()

    @property
    def status(self) -> Status:
        return self._final or self._coordinator.status

    @property
    def settled(self) -> int:
        return self._coordinator.settled

    @property
    def has_unvouched_rows(self) -> bool:
        return self._coordinator.has_unvouched_rows

    def interrupt(self) -> None:
        """Safe in a signal handler."""
        self._interrupted = True
        self._coordinator.wake()

    def wait(self, timeout_s: float) -> bool:
        return self._ended.wait(timeout_s)

    def _input_feed(self, wake: Callable[[], None]) -> Feed:
        return InputFeed(
            self.plan.source,
            self.plan.preparer(self.plan.settings.task),
            self.history.index,
            self._checked,
            wake,
        )

    def _take_over(self, resumption: Resumption, earlier: Settings | None, stored: Settings) -> None:
        history, recorder = self.history, self._recorder
        for damage in history.damage[:1]:
            more = f" (and {len(history.damage) - 1} more places)" if len(history.damage) > 1 else ""
            self._notify(Notice(f"{damage}{more}. Any rows that were lost there are redone."))
        for note in self.plan.notes:
            self._notify(Notice(note, routine=True))
        for warning in self.plan.warnings:
            recorder.notify_once(warning)
        if resumption.notice:
            self._notify(Notice(resumption.notice))
        recorder.revoke(resumption.void_rows, "settings")
        if self.plan.retry_failed:
            recorder.revoke(history.index.failed_rows(), "retry")
        for replica, lessons in history.lessons.items():
            if earlier and (kept := still_true(lessons, earlier.engine, stored.engine)) != lessons:
                recorder.learned(replica, kept)

    def _work(self) -> None:
        state = JobState.FAILED
        try:
            state = self._run_to_the_end()
        except OSError as error:
            self.error = _storage_error(self.plan.folder.path, error)
        except BaseException as error:  # handed to whoever waits for the run
            self.error = error
        try:
            self._close(state)
        finally:
            self._lock.release()
            self._ended.set()

    def _run_to_the_end(self) -> JobState:
        if not self._coordinator.run(self._keep_going):
            return JobState.INTERRUPTED
        if error := self._coordinator.input_error:
            self.error = error
            return JobState.FAILED
        self._coordinator.tally()
        if (edited := self._recorder.edited) > 1:
            self._notify(Notice(f"{edited:,} rows had changed, and were redone."))
        try:
            self._export()
        except _InterruptedError:
            return JobState.INTERRUPTED
        return JobState.COMPLETE

    def _keep_going(self) -> bool:
        if time.monotonic() - self._fence_checked_at >= _FENCE_CHECK_INTERVAL_S:
            self._fence_checked_at = time.monotonic()
            self._check_fence()
        return not self._interrupted

    def _check_fence(self) -> None:
        if self._writer.superseded():
            raise OnwardError(f"Another run has taken over {short_name(self.plan.folder.path)}.")

    def _export(self) -> None:
        settings, history = self.plan.settings, self.history

        def rows() -> Iterator[FinishedRow]:
            for row in history.read(range(history.total)):
                if self._interrupted:
                    raise _InterruptedError
                yield row

        if settings.output:
            self._check_fence()
            path = Path(settings.output)
            for text in write_output(
                path, rows, response_field=settings.response_field, model=settings.task.model
            ):
                self._notify(Notice(text))

    def _reason(self) -> str | None:
        return None if self.error is None else str(self.error) or type(self.error).__name__

    def _close(self, state: JobState) -> None:
        folder = self.plan.folder
        try:
            try:
                self._coordinator.tally()
                self._recorder.append(entries.Ended(time.time(), state, self._reason()))
            finally:
                self._writer.close()
        except OSError as error:
            state, self.error = JobState.FAILED, self.error or _storage_error(folder.path, error)
        self._final = replace(self.history.status(), state=state, reason=self._reason())
        if not self._writer.superseded():
            folder.write_snapshot(socket.gethostname(), self._final)


def _claim(plan: Plan, notify: Notify) -> JobLock:
    lock = JobLock(plan.folder)
    sweep(lock.marker)
    if not (plan.fresh and plan.folder.epochs()):
        return lock
    try:
        notify(Notice(f"The old job is set aside as {short_name(plan.folder.set_aside())}."))
    finally:
        lock.release()
    return JobLock(plan.folder)


def _storage_error(folder: Path, error: OSError) -> OnwardError:
    full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    advice = "The disk is full: free some space there." if full else "Mend that, or name another with --job."
    return OnwardError(f"Cannot write to the job folder {short_name(folder)}: {error.strerror}. {advice}")

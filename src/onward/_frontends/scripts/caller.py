"""A script's line to one model: its job, what the user is told, and the clean-up when the script ends."""

import atexit
import contextlib
import dataclasses
import itertools
import multiprocessing.util
import os
import shutil
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from onward._data.inputs.formats import short_name
from onward._frontends.scripts import script
from onward._frontends.scripts.engine_args import EngineArgs, translate
from onward._frontends.scripts.tokenizers import Tokenizers
from onward._frontends.scripts.variables import options_from_environment
from onward._frontends.scripts.watching import watching
from onward._frontends.session import Session
from onward._protocol.errors import OnwardError
from onward._protocol.requests import Request
from onward._protocol.results import Outcome
from onward._views.progress import say
from onward._views.words import counted

_SMALL_CALL_ROWS = 8  # a GPU has room for hundreds
_SMALL_CALLS_TO_TELL = 2  # one may be a trial or a warm-up

_callers: list["Caller"] = []
_registry = threading.Lock()

script.ENDING.watch()


class Caller:
    """Raises OnwardError for faults of the whole job."""

    def __init__(self, asked: EngineArgs, tokenizer: str | None = None) -> None:
        translation = translate(asked, options_from_environment())
        self.model = os.fspath(translation.options.model)
        self.tokenizers = Tokenizers(tokenizer or self.model, asked.trust_remote_code)
        self._pid = os.getpid()
        self._told: set[str] = set()
        self._errors: Counter[str] = Counter()
        self._small_calls = self._calls_in_flight = 0
        self._released = self._hinted = False
        with _registry:
            folder = script.job_folder(asked.model, (asked.revision, asked.dtype, asked.meaning))
            self._is_temporary = folder is None
            self._folder = _unused(folder) if folder else Path(tempfile.mkdtemp(".job"))
            self._options = dataclasses.replace(translation.options, job=self._folder)
            self._session = Session(self._options, lambda notice: say(f"onward: {notice.text}"))
            _callers.append(self)
            if len(_callers) == 1:
                _conclude_at_exit()
        if self._is_temporary:
            self.tell("There is no script to name a job after. Set ONWARD_JOB to keep answers for a rerun.")
        else:
            self.tell(f"Answers are kept in {short_name(self._folder)}.")
        if translation.notice:
            self.tell(translation.notice)

    @property
    def engine(self) -> str:
        return self._session.settings.engine.name

    @property
    def has_chat_template(self) -> bool | None:
        return self._session.has_chat_template

    def tell(self, text: str) -> None:
        """Once, however often the script gives cause."""
        if text not in self._told:
            self._told.add(text)
            say(f"onward: {text}")

    def answer(self, requests: Sequence[Request]) -> list[Outcome]:
        with self._call(requests), watching(lambda: self._session.status):
            outcomes = self._session.answer(requests)
        for outcome in outcomes:
            self.note(outcome)
        return outcomes

    def stream(self, requests: Sequence[Request]) -> Iterator[tuple[int, Outcome]]:
        with self._call(()):
            for place, outcome in self._session.stream(requests):
                self.note(outcome)
                yield place, outcome

    def note(self, outcome: Outcome) -> None:
        """Scripts seldom look at a finish reason, so the first error of each kind is said aloud."""
        if error := outcome.error:
            if not self._errors[error.code.value]:
                self.tell(f"A prompt failed ({error.code.value}): {error.message}")
            self._errors[error.code.value] += 1

    def release(self) -> None:
        """Stop the engine. Whether the script will finish is not known yet."""
        if not self._released and self._pid == os.getpid():
            self._released = True
            self._session.close(finished=False)

    def conclude(self, finished: bool) -> None:
        if finished and not self._is_temporary:
            try:
                # A job that was closed early is opened again, which starts no engine.
                session = Session(self._options, lambda _notice: None) if self._released else self._session
                session.close(finished=True)
                self._released = True
            except OnwardError as error:
                self.tell(f"Could not mark the job as finished, so a rerun will replay its samples. {error}")
        self.release()
        if self._errors:
            kinds = ", ".join(f"{count:,} {code}" for code, count in self._errors.most_common())
            self.tell(f"{counted(self._errors.total(), 'prompt')} failed: {kinds}.")
        if self._is_temporary:
            shutil.rmtree(self._folder, ignore_errors=True)
        elif not finished and (kept := self._session.status.rows.ok):
            self.tell(f"{counted(kept, 'answer')} kept. Run the same command to resume.")

    @contextlib.contextmanager
    def _call(self, requests: Sequence[Request]) -> Iterator[None]:
        if self._pid != os.getpid():
            raise OnwardError("A model cannot be called from a forked process. Use threads, or one list.")
        if self._released:
            raise OnwardError("This model has been closed.")
        self._hint_at_small_calls(len(requests))
        self._calls_in_flight += 1
        try:
            yield
        except OnwardError as error:
            if not script.ENDING.interrupted:  # else the job was closed under a thread
                script.ENDING.faulted = True
                self.tell(str(error))  # the script may swallow it
            raise
        except (KeyboardInterrupt, SystemExit):  # here, the second can come only from a signal handler
            script.ENDING.interrupted = True
            raise
        finally:
            self._calls_in_flight -= 1

    def _hint_at_small_calls(self, rows: int) -> None:
        is_small = 0 < rows <= _SMALL_CALL_ROWS and not self._calls_in_flight
        self._small_calls = self._small_calls + 1 if is_small else 0
        if self._small_calls == _SMALL_CALLS_TO_TELL and not any(caller._hinted for caller in _callers):
            self._hinted = True
            self.tell(
                f"This script sends {counted(rows, 'prompt')} a call, too few to fill a GPU. "
                "Send them all in one call, or use onward.run: each answer is saved as it finishes."
            )


def conclude_all() -> None:
    while _callers:
        _callers.pop().conclude(script.ENDING.finished)


def _conclude_at_exit() -> None:
    if multiprocessing.parent_process():  # its workers leave without running `atexit`
        multiprocessing.util.Finalize(None, _conclude_worker, exitpriority=0)
    else:
        atexit.register(conclude_all)


def _conclude_worker() -> None:
    error = sys.exc_info()[1]
    script.ENDING.succeeded = error is None or (isinstance(error, SystemExit) and not error.code)
    conclude_all()


def _unused(folder: Path) -> Path:
    """A model that is loaded twice must not be given its own samples again."""
    taken = {caller._folder for caller in _callers}
    others = (script.beside(folder, str(number)) for number in itertools.count(2))
    return next(path for path in itertools.chain([folder], others) if path not in taken)


os.register_at_fork(after_in_child=_callers.clear)

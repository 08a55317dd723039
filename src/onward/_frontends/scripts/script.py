"""The running script: where its calls are journalled, and whether it reached its end."""

import builtins
import dis
import functools
import hashlib
import multiprocessing
import os
import re
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import NoReturn

from onward._protocol.paths import expand_home

_WORKER_VARIABLES = ("SLURM_ARRAY_TASK_ID", "SLURM_PROCID", "RANK")  # they tell copies of one command apart
_NAME_CHARS = 40  # of a script's or a model's name in a folder's
_DIGEST_CHARS = 6


class Ending:
    """Python does not tell an exit handler the exit status, so it is worked out."""

    def __init__(self) -> None:
        self.interrupted = self.faulted = False  # these count even if the script caught the exception
        self.succeeded: bool | None = None  # set by `onward exec`, which sees the status itself
        self._outermost: FrameType | None = None
        self._asked_for_zero = False

    def watch(self) -> None:
        """Must run on import: `sys.exit(main())` looks `exit` up before `main` begins."""
        if self._outermost or _is_interactive():
            return
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        while frame.f_back:
            frame = frame.f_back
        self._outermost = frame
        for holder, name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit")):
            if hasattr(holder, name):
                setattr(holder, name, self._noting(getattr(holder, name)))

    @property
    def finished(self) -> bool:
        """In doubt it is not, which replays samples rather than losing them."""
        if self.interrupted or self.faulted:
            return False
        if self.succeeded is not None:
            return self.succeeded
        if (frame := self._outermost) is None:
            return False
        returned = dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")
        return returned or (self._asked_for_zero and not hasattr(sys, "last_value"))

    def _noting(self, leave: Callable[[object], NoReturn]) -> Callable[[object], NoReturn]:
        @functools.wraps(leave, updated=())
        def noting(code: object = None) -> NoReturn:
            if threading.current_thread() is threading.main_thread():
                self._asked_for_zero = code in (None, 0)
            leave(code)

        return noting


ENDING = Ending()


def script_path() -> Path | None:
    """None in a notebook, at the prompt, and for `python -c`."""
    name = getattr(sys.modules.get("__main__"), "__file__", None)
    return Path(name).resolve() if name and not _is_interactive() and Path(name).is_file() else None


def job_folder(model: str, variant: object) -> Path | None:
    """The same for each run of one command. `variant` is whatever else decides the model's answers."""
    if given := os.environ.get("ONWARD_JOB"):
        folder = Path(expand_home(given)).absolute()
        return beside(folder, worker) if (worker := _worker()) else folder
    if (script := script_path()) is None:
        return None
    place = str(Path(model).resolve()) if os.path.exists(model) else model  # noqa: PTH110 - for long names
    digest = hashlib.sha256(ascii((str(script), sys.argv[1:], _worker(), place, variant)).encode())
    names = [re.sub(r"[^\w-]+", "-", name)[:_NAME_CHARS] for name in (script.stem, Path(place).name)]
    return Path.cwd() / f"{names[0]}.{names[1]}.{digest.hexdigest()[:_DIGEST_CHARS]}.job"


def beside(folder: Path, label: str) -> Path:
    """`a.job` as `a-label.job`."""
    stem = folder.name.removesuffix(".job")
    return folder.with_name(f"{stem}-{label}{folder.name.removeprefix(stem)}")


def _is_interactive() -> bool:
    return hasattr(sys, "ps1") or "ipykernel" in sys.modules


def _worker() -> str:
    """Empty for a lone process, which a scheduler calls number 0."""
    marks = [(name.lower(), os.environ.get(name, "0")) for name in _WORKER_VARIABLES]
    words = [name + value for name, value in marks if value not in ("", "0")]
    words += [multiprocessing.current_process().name] if multiprocessing.parent_process() else []
    return re.sub(r"\W+", "-", " ".join(words))

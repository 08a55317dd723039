"""Ends an engine's processes and removes its files, whether or not its supervisor is there to do it."""

import contextlib
import os
import shutil
import signal
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from onward._supervisor import shared_memory

MARKER_VARIABLE = "ONWARD_REPLICA"
STACKS_VARIABLE = "ONWARD_STACKS"  # a folder in the scratch folder
SUPERVISOR = "onward._supervisor"  # its last arguments are its marker and its socket

_POLITE_WAIT_S = 1.0  # lets a wrapper such as `docker run` pass the signal on
_KILL_WAIT_S = 10.0  # beyond this it is stuck in a driver, and waiting will not help
_POLL_INTERVAL_S = 0.02


def make_scratch(marker: str) -> Path:
    return Path(tempfile.mkdtemp(prefix=_scratch_prefix(marker)))


def remove_scratch(scratch: Path) -> None:
    shared_memory.remove_noted(scratch)
    shutil.rmtree(scratch, ignore_errors=True)


def end_processes(find: Callable[[], list[psutil.Process]]) -> list[psutil.Process]:
    """Look again after each round, since a process may fork as it dies. Return any that would not go.

    psutil checks each start time before it signals, so a reused pid is safe.
    """
    began = time.monotonic()
    for process in dict.fromkeys(find()):  # once each: a second SIGTERM cuts short what the first began
        _signal(process, signal.SIGTERM, signal.SIGCONT)
    while (alive := [process for process in find() if _lives(process)]) and (
        waited_s := time.monotonic() - began
    ) < _KILL_WAIT_S:
        if waited_s >= _POLITE_WAIT_S:
            for process in alive:
                _signal(process, signal.SIGKILL)
        time.sleep(_POLL_INTERVAL_S)
    return alive


def sweep(marker: str, *, from_another_run: bool = False) -> None:
    """Clean up after a supervisor that was killed. The marker is inherited, and only visible on this host."""
    scratches = set(Path(tempfile.gettempdir()).glob(f"{_scratch_prefix(marker)}*"))

    def find() -> list[psutil.Process]:
        found = [process for process in psutil.process_iter() if _is_marked(process, marker)]
        for process in found:
            with contextlib.suppress(psutil.Error, OSError, KeyError):
                scratches.add(Path(process.environ()[STACKS_VARIABLE]).parent)
        return found

    # A scratch folder is made before any engine starts, and removed last. Another run's TMPDIR may differ.
    if scratches or from_another_run:
        end_processes(find)
    for scratch in scratches:
        with contextlib.suppress(OSError):
            if scratch.name.startswith(_scratch_prefix(marker)) and scratch.lstat().st_uid == os.getuid():
                remove_scratch(scratch)


def _scratch_prefix(marker: str) -> str:
    return f"onward-{marker}-"


def _is_marked(process: psutil.Process, marker: str) -> bool:
    """A job's marker also covers those of its replicas, which it begins."""
    try:
        words = process.cmdline()
        own = words[-2] if SUPERVISOR in words[-4:-3] else process.environ().get(MARKER_VARIABLE)
        return f"{own}-".startswith(f"{marker}-")
    except (psutil.Error, OSError):
        return False


def _lives(process: psutil.Process) -> bool:
    try:
        # A zombie's other threads may still be releasing its memory and ports.
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False


def _signal(process: psutil.Process, *signals: signal.Signals) -> None:
    with contextlib.suppress(psutil.Error):
        for number in signals:
            process.send_signal(number)

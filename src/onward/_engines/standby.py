"""A sleeping copy of an engine's process, with its imports done, from which the supervisor forks new ones.

The copy is made before any thread pool, GPU or model is touched, so nothing that later goes wrong with an
engine can be in it. This runs in the engine's own Python, so it needs only the standard library of 3.8.
"""

from __future__ import annotations

import array
import contextlib
import ctypes
import importlib
import json
import os
import signal
import socket
import sys
import time
from pathlib import Path
from typing import Iterable, NoReturn  # noqa: UP035

STANDBY_VARIABLE = "ONWARD_STANDBY_FD"  # the supervisor's socket, if it invites this process to leave one

_MESSAGE_BYTES = 1 << 20
_MOST_FDS = 8
_PR_SET_PDEATHSIG = 1
_ADOPTION_POLL_S = 0.001
_CUDA_NOT_INITIALIZED = 3


def leave_standby(imports: Iterable[str] = (), close: Iterable[int] = ()) -> list[int] | None:
    """Returns None at once. It returns again in each warm start, with the descriptors that were sent.

    By then `sys.argv`, the variables and the output are those of the new start. Only the standby loads
    `imports`, and it closes `close`.
    """
    fd = os.environ.pop(STANDBY_VARIABLE, "")
    if not fd:
        return None
    with socket.socket(fileno=int(fd)) as line:
        if _has_opened_a_gpu() or not _fork_for_the_supervisor(line):
            return None
        for inherited in close:
            os.close(inherited)
        for name in imports:
            with contextlib.suppress(Exception):  # releases differ, and a start imports what it lacks
                importlib.import_module(name)
        if _has_opened_a_gpu():
            _end()
        return _serve(line)


def _serve(line: socket.socket) -> list[int]:
    while True:
        fds = array.array("i")
        try:
            data, controls, _, _ = line.recvmsg(_MESSAGE_BYTES, socket.CMSG_SPACE(_MOST_FDS * fds.itemsize))
        except OSError:
            _end()
        if not data:
            _end()
        fds.frombytes(controls[0][2])
        sys.argv[1:], variables = json.loads(data)
        os.environ.update(variables)
        log, *others = fds
        for output in (1, 2):
            os.dup2(log, output)
        os.close(log)
        if _fork_for_the_supervisor(line):
            print("[onward] Starting warm, with the imports already done.", flush=True)
            return others
        for fd in others:
            os.close(fd)


def _fork_for_the_supervisor(line: socket.socket) -> bool:
    """True in the new process. It is orphaned, so that the supervisor adopts it and learns how it ends."""
    if middle := os.fork():
        os.waitpid(middle, 0)
        return False
    middle = os.getpid()
    try:
        if os.fork():
            _end()
        os.setsid()
        while os.getppid() == middle:
            time.sleep(_ADOPTION_POLL_S)
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
        line.send(b"%d" % os.getpid())
    except OSError:
        _end()
    return True


def _has_opened_a_gpu() -> bool:
    """A GPU's runtime does not survive a fork. NVML does, and opens the same files, so CUDA is asked."""
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        if driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_NOT_INITIALIZED:
            return True
    for fd in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if str(fd.resolve()).startswith(("/dev/kfd", "/dev/dxg", "/dev/davinci")):
                return True
    return False


def _end() -> NoReturn:
    os._exit(0)

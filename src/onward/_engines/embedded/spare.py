"""A sleeping copy of this process, with its imports done, from which the supervisor forks new ranks.

Imports are most of a small model's start. The copy is made before any thread pool, GPU or model is
touched, so nothing that later goes wrong with an engine can be in it.
"""

import contextlib
import ctypes
import os
import signal
import socket
import time
from pathlib import Path
from typing import NoReturn

import msgspec

from onward._protocol.engine_messages import SPARE_VARIABLE, Fork, Launch

_MESSAGE_BYTES = 1 << 20
_PR_SET_PDEATHSIG = 1
_ADOPTION_POLL_S = 0.001


def leave_spare(launch: Launch) -> Launch:
    """Returns at once with the same launch, and then again in each new rank, with that rank's."""
    if not (fd := os.environ.pop(SPARE_VARIABLE, "")):
        return launch
    with socket.socket(fileno=int(fd)) as line:
        if _has_opened_a_gpu() or not _fork_for_the_supervisor(line):
            return launch
        if launch.channel_fd is not None:
            os.close(launch.channel_fd)  # or the engine's death would not end its stream
        return _serve(line)


def _serve(line: socket.socket) -> Launch:
    while True:
        try:
            data, fds, _, _ = socket.recv_fds(line, _MESSAGE_BYTES, 2)
        except OSError:
            data = b""
        if not data:
            _end()
        order = msgspec.json.decode(data, type=Fork)
        os.environ.update(order.variables)
        log, *channel = fds
        for output in (1, 2):
            os.dup2(log, output)
        os.close(log)
        if _fork_for_the_supervisor(line):
            launch = msgspec.json.decode(order.launch, type=Launch)
            return msgspec.structs.replace(launch, channel_fd=channel[0] if channel else None)
        for fd in channel:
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
    """CUDA does not survive a fork, and some packages start it when they are imported."""
    for fd in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if str(fd.readlink()).startswith(("/dev/nvidia", "/dev/kfd", "/dev/dxg")):
                return True
    return False


def _end() -> NoReturn:
    os._exit(0)

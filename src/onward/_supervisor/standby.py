"""The supervisor's end of the standby process that an engine may leave, to be restarted from."""

import contextlib
import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
import psutil

from onward._engines.interface import Command
from onward._supervisor.leftovers import STACKS_VARIABLE

_FORK_WAIT_S = 2.0  # it takes milliseconds
_END_WAIT_S = 1.0
_PID_BYTES = 32
_MOST_FAILURES = 2  # in a row; then each restart would only cost a warm start as well as a cold one


@dataclass
class Forked:
    """A child by adoption, with as much of `Popen` as a process tree uses."""

    pid: int
    returncode: int | None = None

    def poll(self) -> int | None:
        if self.returncode is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode


class Standby:
    """It outlives each engine. Whenever it cannot help, the engine simply starts cold and leaves another."""

    def __init__(self) -> None:
        self.cold_log = ""  # of the start that left it, while what that measured still holds
        self.failures = 0
        self._line: socket.socket | None = None
        self._process: psutil.Process | None = None
        self._variables: dict[str, str] = {}

    @property
    def process(self) -> psutil.Process | None:
        if self._line and not self._process:
            with contextlib.suppress(OSError, ValueError, psutil.Error):
                self._line.setblocking(False)
                self._process = psutil.Process(int(self._line.recv(_PID_BYTES)))
        return self._process

    @property
    def is_of_use(self) -> bool:
        return self.failures < _MOST_FAILURES

    @contextlib.contextmanager
    def invitation(self, variables: dict[str, str]) -> Iterator[int]:
        """The socket for a process that is about to start with these variables."""
        self.discard()
        self._line, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._variables = variables
        with theirs:
            yield theirs.fileno()

    def fork(self, command: Command, variables: dict[str, str], log_fd: int) -> Forked | None:
        """Libraries read their variables when imported, so a remedy that changes one needs a cold start."""
        own = {
            name: value
            for name, value in variables.items()
            if name == STACKS_VARIABLE or value in command.secrets
        }
        if not (
            command.warm_arguments and self._line and self.process and self._variables | own == variables
        ):
            return None
        try:
            self._line.settimeout(_FORK_WAIT_S)
            order = msgspec.json.encode([command.warm_arguments(self.cold_log), own])
            socket.send_fds(self._line, [order], [log_fd, *command.pass_fds])
            return Forked(int(self._line.recv(_PID_BYTES)))
        except (OSError, ValueError):
            self.discard()
            return None

    def discard(self) -> None:
        if process := self.process:
            with contextlib.suppress(psutil.Error):
                process.kill()
                process.wait(_END_WAIT_S)
        if self._line:
            self._line.close()
        self._line = self._process = None
        self.cold_log = ""

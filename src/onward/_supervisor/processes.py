"""An engine's process tree: all the descendants of this supervisor, apart from the standby."""

import asyncio
import contextlib
import errno
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from onward._diagnosis.tools import pids_on_gpus
from onward._engines.interface import Command
from onward._engines.standby import STANDBY_VARIABLE
from onward._protocol.engine_messages import LOST_PEER_EXIT
from onward._protocol.errors import OnwardError
from onward._protocol.settings import EngineSettings
from onward._supervisor import gauges, leftovers, linux
from onward._supervisor.environment import engine_environment, stacks_folder
from onward._supervisor.shared_memory import SharedMemory
from onward._supervisor.standby import Forked, Standby

_RESCAN_INTERVAL_S = 1.0  # finding descendants reads all of /proc
_GPU_RELEASE_WAIT_S = 60.0
_NOT_A_PROGRAM = (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.EPERM, errno.ENOEXEC)


@dataclass(frozen=True)
class Exit:
    pid: int
    code: int | None  # negative for a signal; None if another parent has taken the status


class ProcessTree:
    """`on_exit` is called as soon as a rank ends, since its peers follow within a fraction of a second."""

    def __init__(self, scratch: Path, marker: str, standby: Standby, on_exit: Callable[[], None]) -> None:
        self.stacks = stacks_folder(scratch)
        self.members: list[psutil.Process] = []
        self.rank_pids: tuple[int, ...] = ()
        self._scratch = scratch
        self._marker = marker
        self._standby = standby
        self._on_exit = on_exit
        self._shared_memory = SharedMemory(scratch)
        self._children: dict[int, subprocess.Popen[bytes] | Forked] = {}
        self._exits: dict[int, Exit] = {}
        self._watched: dict[int, psutil.Process] = {}  # ranks that a server has started itself
        self._pidfds: set[int] = set()
        self._scanned_at = 0.0
        self.stacks.mkdir()

    @property
    def started_warm(self) -> bool:
        return isinstance(next(iter(self._children.values()), None), Forked)

    def rank_of(self, pid: int) -> int | None:
        return self.rank_pids.index(pid) if pid in self.rank_pids else None

    def spawn(self, commands: list[Command], engine: EngineSettings, log: Path) -> None:
        """Output goes to a file, because a pipe that is not read in time freezes the engine."""
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._note_exits)
        with log.open("ab") as output:
            for command in commands:
                variables = engine_environment(engine, dict(command.env), self._scratch, self._marker)
                child = self._start(command, variables, output.fileno(), engine.cores)
                self._children[child.pid] = child
        self.rank_pids = tuple(self._children)

    def refresh(self, *, now: bool = False) -> None:
        if not self._children or not (now or time.monotonic() - self._scanned_at >= _RESCAN_INTERVAL_S):
            return
        self._scanned_at = time.monotonic()
        self.members = self._descendants()
        if files := self._shared_memory.unclaimed():
            self._shared_memory.claim(files, (member.pid for member in self.members))

    def learn_ranks(self, find: Callable[[Mapping[int, str]], list[int] | None]) -> None:
        members = {member.pid: member for member in self.members}
        titles = {pid: linux.read_proc(pid, "cmdline").replace("\0", " ").strip() for pid in members}
        self.rank_pids = tuple(find(titles) or self.rank_pids)
        for pid in set(self.rank_pids) - self._children.keys() - self._watched.keys():
            self._watched[pid] = members[pid]
            with contextlib.suppress(OSError, AttributeError):  # on an older kernel, the tick must do
                self._pidfds.add(pidfd := os.pidfd_open(pid))
                asyncio.get_running_loop().add_reader(pidfd, self._pidfd_fired, pidfd)

    def first_exit(self) -> Exit | None:
        """The process that brought the others down: the first that did not end of its own accord."""
        self._note_exits()
        ends = list(self._exits.values())
        if not self._children.keys() <= self._exits.keys():
            ends = [end for end in ends if end.code != LOST_PEER_EXIT]  # the peer's own end is on its way
        return min(
            ends,
            key=lambda end: (end.code == LOST_PEER_EXIT, end.code is not None and end.code >= 0),
            default=None,
        )

    def killed_worker(self) -> Exit | None:
        """A server's own child that was killed, and that the server has failed to notice."""
        for member in self.members:
            if member.pid not in self._children and (code := linux.zombie_code(member.pid) or 0) < 0:
                return Exit(member.pid, code)
        return None

    def end(self) -> list[int]:
        """Return the pids of any that could not be killed."""
        self.refresh(now=True)
        for pidfd in list(self._pidfds):
            self._forget(pidfd)
        survivors = leftovers.end_processes(self._descendants) if self._children else []
        self._note_exits()
        self._descendants()
        return [survivor.pid for survivor in survivors]

    def wait_for_gpu_memory(self) -> None:
        """A driver frees a dead process's memory late, and the next engine would find the GPU taken."""
        deadline = time.monotonic() + _GPU_RELEASE_WAIT_S
        pids = {member.pid for member in self.members}
        while pids and pids & pids_on_gpus() and time.monotonic() < deadline:
            time.sleep(0.25)

    def _start(
        self, command: Command, variables: dict[str, str], log_fd: int, cores: tuple[int, ...] | None
    ) -> subprocess.Popen[bytes] | Forked:
        if forked := self._standby.fork(command, variables, log_fd):
            return forked
        invites = command.warm_arguments and self._standby.is_of_use and not self._children
        with self._standby.invitation(variables) if invites else contextlib.nullcontext(None) as fd:
            try:
                return subprocess.Popen(
                    command.argv,
                    stdin=subprocess.DEVNULL,
                    stdout=log_fd,
                    stderr=log_fd,
                    env=variables | ({STANDBY_VARIABLE: str(fd)} if fd else {}),
                    pass_fds=(*command.pass_fds, fd) if fd else command.pass_fds,
                    start_new_session=True,
                    preexec_fn=lambda: _settle_in(cores),
                )
            except OSError as error:
                if error.errno not in _NOT_A_PROGRAM:
                    raise
                raise OnwardError(f"Cannot run {command.argv[0]}: {error.strerror}.") from None

    def _note_exits(self) -> None:
        ended = [
            Exit(pid, child.returncode) for pid, child in self._children.items() if child.poll() is not None
        ]
        for pid, rank in self._watched.items():
            if gauges.state_of(rank) in (None, psutil.STATUS_ZOMBIE):
                ended.append(Exit(pid, linux.zombie_code(pid)))
        for end in ended:
            if end.pid not in self._exits:
                self._exits[end.pid] = end
                self._on_exit()

    def _pidfd_fired(self, pidfd: int) -> None:
        self._forget(pidfd)
        self._note_exits()

    def _forget(self, pidfd: int) -> None:
        asyncio.get_running_loop().remove_reader(pidfd)
        self._pidfds.remove(pidfd)
        os.close(pidfd)

    def _descendants(self) -> list[psutil.Process]:
        """Also reaps the orphans that this process has adopted."""
        found = []
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(ChildProcessError):
                if process.pid not in self._children and os.waitpid(process.pid, os.WNOHANG)[0]:
                    continue
            if process != self._standby.process:
                found.append(process)
        return found


def _settle_in(cores: tuple[int, ...] | None) -> None:
    linux.on_parent_death(signal.SIGKILL)
    if cores:
        os.sched_setaffinity(0, cores)

"""What psutil does not offer."""

import contextlib
import ctypes
import os
import re
import resource
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_MANY_FILES = 65_536  # not the hard limit, which can be a billion: some programs close each one in turn
_libc = ctypes.CDLL(None)


def adopt_orphans() -> None:
    """A process group misses children that call setsid. A subreaper inherits them all."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def allow_many_open_files() -> None:
    """Each row in flight is a socket, here and in the engine, and the usual limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MANY_FILES)), hard))


def on_parent_death(signal_number: int) -> None:
    """The "parent" is the thread that started this process, so start it from one that lasts."""
    _libc.prctl(_PR_SET_PDEATHSIG, int(signal_number), 0, 0, 0)


def read_proc(pid: int, name: str) -> str:
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except OSError:
        return ""


def catches(pid: int, signal_number: int) -> bool:
    mask = re.search(r"^SigCgt:\s*(\w+)", read_proc(pid, "status"), re.MULTILINE)
    return mask is not None and bool(int(mask[1], 16) >> (signal_number - 1) & 1)


def zombie_code(pid: int) -> int | None:
    """How a process ended, if its parent has not yet asked. Negative for a signal."""
    fields = read_proc(pid, "stat").rpartition(")")[2].split()
    return os.waitstatus_to_exitcode(int(fields[49])) if len(fields) > 49 and fields[0] == "Z" else None


def paged_in_bytes(pid: int) -> int:
    """At least: one major fault may read many pages."""
    fields = read_proc(pid, "stat").rpartition(")")[2].split()
    return int(fields[9]) * resource.getpagesize() if len(fields) > 9 else 0


def run_and_wait_ns(pid: int) -> tuple[int, int]:
    """How long its threads have run, and how long they have waited for a CPU to run on."""
    ran = waited = 0
    with contextlib.suppress(OSError):
        for task in Path(f"/proc/{pid}/task").iterdir():
            if counts := read_proc(pid, f"task/{task.name}/schedstat").split():
                ran, waited = ran + int(counts[0]), waited + int(counts[1])
    return ran, waited

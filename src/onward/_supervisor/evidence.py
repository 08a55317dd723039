"""What a bug report needs, taken from an engine before it is killed. It takes a few seconds at most."""

import contextlib
import importlib.metadata
import os
import platform
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import msgspec
import psutil

from onward._diagnosis import stacks, tools
from onward._diagnosis.endings import memory_events
from onward._diagnosis.secrets import without_secrets
from onward._engines.servers.catalog import PYTHON_SERVERS
from onward._protocol.settings import Settings
from onward._protocol.version import VERSION
from onward._supervisor import compilers, gauges, linux
from onward._supervisor.environment import STACK_SIGNAL
from onward._supervisor.processes import ProcessTree

_DUMP_WAIT_S = 1.0
_DUMP_POLL_S = 0.05
_BUSY_CPU_S = 0.02  # used while the stacks are dumped, which takes at least two polls
_MOST_PROCESSES = 64
_PACKAGES = ("torch", "transformers", "peft", *PYTHON_SERVERS, "triton", "nvidia-nccl-cu12")
_LIBRARIES = ("cuda", "hip", "rocr", "ascend", "nccl", "gloo", "torch", "pytorch", "omp", *PYTHON_SERVERS)
_TUNING_PREFIXES = tuple(f"{name.upper()}_" for name in _LIBRARIES)


@dataclass(frozen=True)
class Evidence:
    files: dict[str, str]
    odd_rank: int | None = None
    odd_frame: str | None = None
    compiling: bool = False


def take_evidence(
    tree: ProcessTree, settings: Settings, *, wake_stopped: bool = False, silent_s: float = 0.0
) -> Evidence:
    """A stopped process can dump its stack only if woken, which is fair once it is about to be killed."""
    members = tree.members[:_MOST_PROCESSES]
    began_at, cpu_before_s = time.monotonic(), list(map(gauges.cpu_s, members))
    files = {"setup.json": _setup(settings)}
    files["processes.txt"] = "".join(_describe(member, tree.rank_of(member.pid)) for member in members)
    with ThreadPoolExecutor(len(members) + 1) as pool:
        gpus = pool.submit(tools.gpu_state)
        stopped = gauges.stopped(members)
        dumps = _dump_all(pool, tree, [member for member in members if member.pid not in stopped], wake=False)
        # These go last, or their waking would move the ranks that are waiting for them.
        dumps |= _dump_all(
            pool, tree, [member for member in members if member.pid in stopped], wake=wake_stopped
        )
        files |= {"gpus.csv": gpus.result() or "", "memory-events.txt": memory_events()}
    if not members:
        return Evidence({name: text for name, text in files.items() if text})
    for pid, dump in dumps.items():
        rank = tree.rank_of(pid)
        files[f"stack-pid{pid}.txt" if rank is None else f"stack-rank{rank}.txt"] = dump
    by_rank = {rank: stacks.main_stack(dumps.get(pid, "")) for rank, pid in enumerate(tree.rank_pids)}
    odd = stacks.odd_rank(by_rank)
    files["stacks.txt"] = stacks.describe_groups(by_rank)
    frame = next(iter(by_rank[odd or 0]), None) if odd is not None or len(by_rank) == 1 else None
    compiling = any(
        compilers.works_inside(member, dumps[member.pid], within_s=silent_s + time.monotonic() - began_at)
        for member, before_s in zip(members, cpu_before_s, strict=True)
        if silent_s and gauges.cpu_s(member) - before_s >= _BUSY_CPU_S
    )
    return Evidence({name: text for name, text in files.items() if text}, odd, frame, compiling)


def _dump_all(
    pool: ThreadPoolExecutor, tree: ProcessTree, members: list[psutil.Process], *, wake: bool
) -> dict[int, str]:
    dumps = {member.pid: pool.submit(_dump, tree, member, wake=wake) for member in members}
    return {pid: dump.result() for pid, dump in dumps.items()}


def _dump(tree: ProcessTree, process: psutil.Process, *, wake: bool) -> str:
    path = tree.stacks / str(process.pid)
    with contextlib.suppress(OSError, psutil.Error):
        if process.status() == psutil.STATUS_ZOMBIE:
            return ""
        # Without its handler, the signal would kill the process.
        if path.exists() and linux.catches(process.pid, STACK_SIGNAL):
            os.truncate(path, 0)
            process.send_signal(STACK_SIGNAL)
            if wake:
                process.send_signal(signal.SIGCONT)
            deadline, size = time.monotonic() + _DUMP_WAIT_S, 0
            while time.monotonic() < deadline and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_DUMP_POLL_S)
                size, before = path.stat().st_size, size
                if size and size == before:
                    break
            if size:
                return path.read_text(errors="replace")
        return tools.py_spy_dump(process.pid) or ""
    return ""


def _describe(process: psutil.Process, rank: int | None) -> str:
    title = f"pid {process.pid}" + ("" if rank is None else f", rank {rank}")
    try:
        with process.oneshot():
            return (
                f"{title}: {process.status()}, waiting in {linux.read_proc(process.pid, 'wchan') or '?'}, "
                f"{sum(process.cpu_times()[:2]):.1f} s of CPU, {process.memory_info().rss >> 20} MiB, "
                f"{process.num_threads()} threads\n    {' '.join(process.cmdline())}\n"
            )
    except psutil.Error:
        return f"{title}: ended\n"


def _setup(settings: Settings) -> str:
    versions = {"onward": VERSION, "python": platform.python_version(), "platform": platform.platform()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    tuning = {name: value for name, value in sorted(os.environ.items()) if name.startswith(_TUNING_PREFIXES)}
    setup = {"versions": versions, "settings": without_secrets(settings), "environment": tuning}
    return msgspec.json.format(msgspec.json.encode(setup)).decode() + "\n"

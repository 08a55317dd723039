"""Readings of what an engine's processes are doing."""

import contextlib

import psutil

from onward._supervisor import compilers, linux
from onward._supervisor.startup import Vitals

_STARVED_NS = 100_000_000  # a sleeping process's rare wake-ups say nothing, however late each one is


def state_of(process: psutil.Process) -> str | None:
    try:
        return process.status()
    except psutil.Error:
        return None


def stopped(processes: list[psutil.Process]) -> list[int]:
    return [process.pid for process in processes if state_of(process) == psutil.STATUS_STOPPED]


def cpu_s(process: psutil.Process) -> float:
    try:
        return sum(process.cpu_times()[:2])
    except psutil.Error:
        return 0.0


def vitals(processes: list[psutil.Process], *, log_bytes: int, steps: int) -> Vitals:
    busy_s, read, written, memory = 0.0, 0, 0, 0
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError, ValueError), process.oneshot():
            busy_s += sum(process.cpu_times()[:4])
            memory += process.memory_info().rss
            io = process.io_counters()
            read += io.read_chars + io.read_bytes + linux.paged_in_bytes(process.pid)
            written += io.write_chars
    return Vitals(
        busy_s, read, written - log_bytes, memory, log_bytes, steps, compilers.program_runs(processes)
    )


class CpuShare:
    def __init__(self) -> None:
        self._ran_ns = self._waited_ns = 0

    def read(self, processes: list[psutil.Process]) -> float:
        """Of the CPU time that they have asked for since the last reading, the part that they got."""
        counts = [linux.run_and_wait_ns(process.pid) for process in processes]
        ran_ns, waited_ns = sum(ran for ran, _ in counts), sum(waited for _, waited in counts)
        ran, waited = max(0, ran_ns - self._ran_ns), waited_ns - self._waited_ns
        self._ran_ns, self._waited_ns = ran_ns, waited_ns
        return ran / (ran + waited) if waited > _STARVED_NS else 1.0

"""Checks of the host: shared memory, disks and the limits of its control group."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil

from onward._engines.servers.catalog import PYTHON_SERVERS
from onward._preflight.findings import Finding, fine, problem, size
from onward._protocol.paths import expand_home
from onward._protocol.settings import EngineSettings

_SHM = Path("/dev/shm")
_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_SHM_BYTES = 512 << 20  # vLLM's queue can take 240 MiB, and NCCL takes more for each rank
_LOW_DISK_BYTES = 1 << 30  # compiled kernels alone take hundreds of megabytes


def check_shared_memory(engine: EngineSettings, *, on_gpus: bool) -> Iterator[Finding]:
    free = free_bytes(_SHM) if _SHM.is_dir() else 0
    if free < _SHM_BYTES and on_gpus and (engine.tp > 1 or engine.name in PYTHON_SERVERS):
        text = f"/dev/shm has {size(free)} free, and the engine's processes may need {size(_SHM_BYTES)}."
        yield problem("shm-too-small", text)
    else:
        yield fine(f"/dev/shm has {size(free)} free.")


def check_disks(job_folder: Path) -> Iterator[Finding]:
    """One finding for each disk, however many of the folders are on it."""
    folders = {
        "results": job_folder,
        "temporary files": Path(os.environ.get("TMPDIR") or "/tmp"),
        "compiled kernels": Path(os.environ.get("TRITON_CACHE_DIR") or expand_home("~/.triton")),
    }
    disks: dict[int, list[str]] = {}
    for use, folder in folders.items():
        disks.setdefault(_existing(folder).stat().st_dev, []).append(use)
    for uses in disks.values():
        folder = _existing(folders[uses[0]])
        free = free_bytes(folder)
        text = f"{folder} has {size(free)} free, for {', '.join(uses)}."
        # Some network file systems report no space at all, so not even zero is certain.
        yield fine(text) if free >= _LOW_DISK_BYTES else problem("disk-full", text)


def check_limits() -> Iterator[Finding]:
    cores = min([len(os.sched_getaffinity(0)), *_cpu_quotas()])
    limited = " (the control group's limit)" if memory_bytes() < psutil.virtual_memory().total else ""
    yield fine(f"A job may use {cores:g} cores and {size(memory_bytes())} of RAM{limited}.")


def free_bytes(folder: Path) -> int:
    return shutil.disk_usage(_existing(folder)).free


def memory_bytes() -> int:
    limits = _limits("memory", "memory.max", "memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *(int(words[0]) for words in limits)])


def _cpu_quotas() -> list[float]:
    older = zip(_limits("cpu", "cpu.cfs_quota_us"), _limits("cpu", "cpu.cfs_period_us"), strict=False)
    pairs = [*_limits("cpu", "cpu.max"), *(quota + period for quota, period in older)]
    return [round(int(quota) / int(period), 1) for quota, period in pairs]


def _limits(controller: str, *names: str) -> Iterator[list[str]]:
    """The limits set on this process's group and on those above it, in either version of the hierarchy."""
    for line in _read(_OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        own = Path(path.lstrip("/"))
        files = (_CGROUPS / controllers / group / name for group in (own, *own.parents) for name in names)
        yield from (words for file in files if (words := _read(file).split()) and words[0].isdecimal())


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _existing(folder: Path) -> Path:
    folder = folder.absolute()
    return next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))

"""Is a silent engine compiling? It may start a compiler, or run Triton or Inductor in its own Python."""

import contextlib
import itertools
import re
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from onward._supervisor import linux
from onward._supervisor.environment import COMPILE_CACHES

_PROGRAMS = {"cc1", "cc1plus", "cicc", "clang", "clang++", "g++", "gcc", "hipcc", "ninja", "nvcc", "ptxas"}
# Not all of _dynamo or _inductor: compiled code runs under their frames too, and may hang there.
_FRAMES = re.compile(
    r"triton/compiler/|torch/_dynamo/convert_frame\.py|torch/_inductor/compile_fx\.py|flashinfer/jit/"
    r"|outlines(_core)?/fsm/"  # older engines compile a schema for most of a minute
)
_MOST_CACHE_ENTRIES = 1100  # Inductor spreads its files over 1,024 folders


def program_runs(processes: list[psutil.Process]) -> bool:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if linux.read_proc(process.pid, "comm").strip() in _PROGRAMS and process.status() == "running":
                return True
    return False


def works_inside(process: psutil.Process, stacks: str, *, within_s: float) -> bool:
    """For a process that is using the CPU. `within_s` is how lately one of its caches must have grown."""
    if _FRAMES.search(stacks):
        return True
    since = time.time() - within_s
    for cache in _caches(process):
        with contextlib.suppress(OSError):
            entries = itertools.chain([cache], itertools.islice(cache.iterdir(), _MOST_CACHE_ENTRIES))
            if any(entry.stat().st_mtime > since for entry in entries):
                return True
    return False


def _caches(process: psutil.Process) -> Iterator[Path]:
    with contextlib.suppress(psutil.Error):
        given = process.environ()
        home, temporary = given.get("HOME", "/"), given.get("TMPDIR", "/tmp")
        usual = (
            f"{home}/.triton/cache",
            f"{temporary}/torchinductor_{process.username()}",
            f"{home}/.cache/vllm",
        )
        yield from (Path(given.get(name, path)) for name, path in zip(COMPILE_CACHES, usual, strict=True))

"""Watches a live process tree for a moment. It only reads: no signal is sent, and nothing is paused."""

import contextlib
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

import psutil

from onward._diagnosis import tools
from onward._diagnosis.gpus import survey
from onward._diagnosis.places import telling_stack
from onward._diagnosis.stacks import Stack
from onward._protocol.errors import OnwardError

_INTERVAL_S = 1.5  # between the two samples; a healthy step is far shorter
_PY_SPY_LIMIT_S = 8.0
_NVML_LIMIT_S = 5.0
_MOST_PROCESSES = 128
_MOST_AT_ONCE = 16
_BUSY_SHARE = 0.05  # of a core; low, since a spinning process on a crowded host gets little
_STATES = {"T": "stopped", "t": "stopped", "Z": "dead", "X": "dead", "D": "disk-wait"}


class Blindness(Enum):
    REFUSED = "refused"
    NO_PY_SPY = "no-py-spy"


@dataclass(frozen=True, kw_only=True)
class Observed:
    pid: int
    parent: int
    command: str
    state: str  # running, sleeping, disk-wait, stopped or dead
    cpu_percent: int = 0
    wait: str = ""  # the kernel function in which the main thread sleeps
    wakeups: int = 0  # of the main thread, between the samples
    stacks: tuple[Stack, Stack] = ((), ())  # of the most telling thread, in each sample
    threads: frozenset[str] = frozenset()  # their names
    rank: str | None = None  # as a launcher put it in the environment
    gpu_percent: int | None = None
    blindness: Blindness | None = None


@dataclass(frozen=True)
class _Sample:
    at_s: float
    status: dict[str, str]
    cpu_s: float
    stack: Stack
    blindness: Blindness | None


def observe(pid: int) -> list[Observed]:
    """The process and its descendants, without any that ended meanwhile."""
    try:
        root = psutil.Process(pid)
        tree = [member for member in (root, *root.children(recursive=True)) if member.pid != os.getpid()]
    except (psutil.NoSuchProcess, ValueError, OverflowError):
        raise OnwardError(f"There is no process {pid} on this host, or in this container.") from None
    except psutil.AccessDenied:
        raise OnwardError(f"/proc hides process {pid} from this user. Run this as its owner.") from None
    tree = tree[:_MOST_PROCESSES]
    with ThreadPoolExecutor(_MOST_AT_ONCE) as pool:
        surveyed = pool.submit(survey, _NVML_LIMIT_S)
        before = list(pool.map(_sample, tree))
        time.sleep(_INTERVAL_S)
        after = list(pool.map(_sample, tree))
    found = surveyed.result()
    loads = {pid: gpu.busy_percent for gpu in (found.gpus if found else ()) for pid in gpu.pids}
    observed = []
    for process, first, second in zip(tree, before, after, strict=True):
        if first and second:
            with contextlib.suppress(psutil.Error):
                observed.append(_compare(process, first, second, loads.get(process.pid)))
    if not observed:
        raise OnwardError(f"Process {pid} has just ended. `onward explain` can read its log.")
    return observed


def _sample(process: psutil.Process) -> _Sample | None:
    try:
        at_s, cpu_s = time.monotonic(), sum(process.cpu_times()[:2])
    except psutil.Error:
        return None
    lines = (line.partition(":") for line in _read(process.pid, "status").splitlines())
    status = {name: value.strip() for name, _, value in lines}
    return _Sample(at_s, status, cpu_s, *_python_stack(process.pid)) if "State" in status else None


def _python_stack(pid: int) -> tuple[Stack, Blindness | None]:
    for _ in range(2):  # reading a process that runs on can meet a frame half written
        if (outcome := tools.py_spy(pid, _PY_SPY_LIMIT_S, "--json", "--full-filenames")) is None:
            return (), Blindness.NO_PY_SPY
        if outcome.code == 0:
            with contextlib.suppress(ValueError):
                return _main_first(json.loads(outcome.output), pid), None
        if any(words in outcome.output.lower() for words in ("permission denied", "not permitted")):
            return (), Blindness.REFUSED
        if outcome.code is None:
            break
    return (), None


def _main_first(threads: list[dict[str, Any]], pid: int) -> Stack:
    threads.sort(key=lambda thread: thread["os_thread_id"] != pid and thread["thread_name"] != "MainThread")
    return telling_stack(
        [
            tuple(f"{frame['name']} ({frame['filename']}:{frame['line']})" for frame in thread["frames"])
            for thread in threads
        ]
    )


def _compare(process: psutil.Process, first: _Sample, second: _Sample, gpu_percent: int | None) -> Observed:
    share = (second.cpu_s - first.cpu_s) / (second.at_s - first.at_s)
    letters = {sample.status["State"][0] for sample in (first, second)}
    letter = second.status["State"][0]
    busy = share >= _BUSY_SHARE or letters == {"R"}
    passing = letter == "D" and len(letters) > 1  # every read from a disk is such a wait
    switches = [int(sample.status.get("voluntary_ctxt_switches", 0)) for sample in (first, second)]
    variables = dict(item.partition("=")[::2] for item in _read(process.pid, "environ").split("\0"))
    return Observed(
        pid=process.pid,
        parent=int(second.status["PPid"]),
        command=_read(process.pid, "cmdline").replace("\0", " ").strip() or second.status["Name"],
        state=_STATES[letter] if letter in _STATES and not passing else "running" if busy else "sleeping",
        cpu_percent=round(100 * share),
        wait=_read(process.pid, "wchan").strip().removeprefix("0"),
        wakeups=switches[1] - switches[0],
        stacks=(first.stack, second.stack),
        threads=_thread_names(process.pid),
        rank=variables.get("RANK") or variables.get("LOCAL_RANK"),
        gpu_percent=gpu_percent,
        blindness=second.blindness,
    )


def _thread_names(pid: int) -> frozenset[str]:
    try:
        return frozenset(
            _read(pid, f"task/{task.name}/comm").strip() for task in Path(f"/proc/{pid}/task").iterdir()
        )
    except OSError:
        return frozenset()


def _read(pid: int, name: str) -> str:
    try:
        return Path("/proc", str(pid), name).read_bytes().decode(errors="replace")
    except OSError:
        return ""

"""An `onward run` in a process of its own, seen only through its job folder and the process table."""

import contextlib
import json
import os
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from onward._job.reading import read_status
from onward._journal.folder import JobFolder
from onward._protocol.errors import OnwardError
from onward._protocol.interpreter import python_running
from onward._protocol.status import JobState, ReplicaState, Status
from onward._supervisor import linux

_POLL_INTERVAL_S = 0.05
_PATIENCE_S = 3600.0  # only a backstop: the job's own watchdogs end it sooner
_ROWS = 200_000  # more than any drill gets through, so that the job is always in full swing
_TOPICS = ("rivers", "bread", "glass", "maps", "bees", "clocks", "salt", "bridges", "wool", "comets", "ink")
_OPENINGS = ("A short note on {}:", "What most people get wrong about {} is", "The history of {} begins")


def write_rows(path: Path) -> None:
    """Of nearly one length, so that they run in order: the audit must finish all up to the last that ran."""
    with path.open("w") as file:
        for row in range(_ROWS):
            opening = _OPENINGS[row % len(_OPENINGS)].format(_TOPICS[row % len(_TOPICS)])
            print(
                json.dumps({"prompt": f"Page {row}. {opening}", "params": {"max_tokens": 15 + row % 2}}),
                file=file,
            )


class Subject:
    def __init__(self, rows: Path, output: Path, flags: list[str]) -> None:
        self.output = output
        self.folder = JobFolder(Path(f"{output}.job"))
        self.log = output.with_suffix(".log")
        self._argv = [*python_running("onward"), "run", str(rows), "-o", str(output), *flags]
        self._process: subprocess.Popen[bytes] | None = None
        self._seen: set[psutil.Process] = set()

    @property
    def process(self) -> subprocess.Popen[bytes]:
        assert self._process is not None, "start it first"
        return self._process

    def start(self, *flags: str) -> None:
        path = [str(Path(__file__).with_name("saboteur")), os.environ.get("PYTHONPATH")]
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                [*self._argv, *flags],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, path))},
                preexec_fn=lambda: linux.on_parent_death(signal.SIGKILL),
            )

    def status(self) -> Status:
        return read_status(self.folder)

    def family(self) -> list[psutil.Process]:
        """The coordinator and all below it."""
        with contextlib.suppress(psutil.Error):
            coordinator = psutil.Process(self.process.pid)
            family = [coordinator, *coordinator.children(recursive=True)]
            self._seen.update(family)
            return family
        return []

    def wait_for(self, condition: Callable[[Status], bool], limit_s: float = _PATIENCE_S) -> Status | None:
        """None if the time runs out. Raises OnwardError if the job ends."""
        deadline = time.monotonic() + limit_s
        while time.monotonic() < deadline:
            if self.process.poll() is not None:
                raise self._failure(f"ended with code {self.process.returncode}")
            snapshot = self.folder.read_snapshot()
            if snapshot and snapshot.status.state is JobState.RUNNING and condition(snapshot.status):
                return snapshot.status
            time.sleep(_POLL_INTERVAL_S)
        return None

    def wait_for_a_row(self) -> None:
        """Until the engine serves, and has finished a row since."""
        serving = self.wait_for(lambda now: now.replicas[0].state is ReplicaState.SERVING)
        if not (serving and self.wait_for(lambda now: now.rows.ok > serving.rows.ok)):
            raise self._failure("has made no progress for an hour")
        self.family()

    def wait_for_exit(self) -> int:
        self.family()
        return self.process.wait(_PATIENCE_S)

    def stop(self) -> None:
        if self._process and self._process.poll() is None:
            for member in self.family():
                with contextlib.suppress(psutil.Error):
                    member.resume()
            self._process.terminate()
            self.wait_for_exit()

    def survivors(self, grace_s: float = 5.0) -> list[int]:
        """Processes that the job has ever had, and that outlive it."""
        deadline = time.monotonic() + grace_s
        while (
            alive := [process.pid for process in self._seen if _lives(process)]
        ) and time.monotonic() < deadline:
            time.sleep(_POLL_INTERVAL_S)
        return alive

    def _failure(self, what: str) -> OnwardError:
        """It quotes the log, which goes with the drill's folder."""
        words = "\n".join(self.log.read_text(errors="replace").splitlines()[-8:])
        return OnwardError(f"The drilled job {what}:\n{words}")


def _lives(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False

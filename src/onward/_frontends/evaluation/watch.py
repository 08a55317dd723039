"""The watchdog of a child that is not an engine: an install, or a piece of OpenCompass's work."""

import contextlib
import time
from pathlib import Path

import psutil

from onward._supervisor import gauges
from onward._supervisor.leftovers import end_processes
from onward._supervisor.startup import StartupWatch

TICK_S = 0.25
_LONGEST_TICK_S = 2.0  # a longer one means that the whole job was suspended


class Watch:
    def __init__(self, pid: int, log: Path, quiet_limit_s: float) -> None:
        self._root: list[psutil.Process] = []
        with contextlib.suppress(psutil.Error):  # it may be over already
            self._root = [psutil.Process(pid)]
        self._log = log
        self._judge = StartupWatch(quiet_limit_s)
        self._log_bytes = self._steps = 0
        self._looked_at = time.monotonic()

    def hang(self) -> str | None:
        """Words for how it hangs, if it does. Cheap to call often."""
        if (tick_s := time.monotonic() - self._looked_at) < TICK_S:
            return None
        self._looked_at += tick_s
        self._read_log()
        vitals = gauges.vitals(self._tree(), log_bytes=self._log_bytes, steps=self._steps)
        if not self._judge.hung(min(tick_s, _LONGEST_TICK_S), vitals):
            return None
        if self._judge.quiet_s >= self._judge.quiet_limit_s:
            return f"showed no sign of life for {self._judge.quiet_s:.0f} s"
        return f"made no progress for {self._judge.fruitless_s:.0f} s"

    def end(self) -> None:
        known = self._tree()  # children are no longer found through a parent that has gone
        end_processes(lambda: [*known, *self._tree()])

    def _tree(self) -> list[psutil.Process]:
        try:
            return [each for root in self._root for each in (root, *root.children(recursive=True))]
        except psutil.Error:
            return []

    def _read_log(self) -> None:
        """A progress bar is redrawn only when it moves, so that counts as work, and other lines do not."""
        with contextlib.suppress(OSError), self._log.open("rb") as log:
            log.seek(self._log_bytes)
            news = log.read()
            self._log_bytes += len(news)
            self._steps += news.count(b"\r")


def last_words(log: Path) -> str:
    """The last line that names an error, or else the last line."""
    lines = [line.strip() for line in log.read_text(errors="replace")[-8000:].splitlines() if line.strip()]
    return next((line for line in reversed(lines) if "error" in line.lower()), lines[-1] if lines else "")

"""Is a starting engine hung, or downloading, loading or compiling?"""

from dataclasses import dataclass

QUIET_LIMIT_S = 120.0  # with no sign of life at all
_BUSY_LIMIT_S = 1800.0  # with only signs that a spin or a retry loop would give too
_REAL_BYTES = 1 << 20  # less than this is a log or a poll, not a model
_SHARD_BYTES = 64 << 20  # memory that is freed and filled again by less may be only a retry loop
_BUSY_CPU_SHARE = 0.1
_WINDOW_S = 2.0  # CPU time is counted in coarse steps, so it is judged over several ticks


@dataclass(frozen=True)
class Vitals:
    """Totals over the engine's processes."""

    cpu_s: float = 0.0
    read_bytes: int = 0  # with page faults, which some file systems leave out of their count
    written_bytes: int = 0
    memory_bytes: int = 0
    log_bytes: int = 0
    steps: int = 0  # taken for the test request
    compiling: bool = False


class StartupWatch:
    def __init__(self, quiet_limit_s: float) -> None:
        self.quiet_limit_s = quiet_limit_s
        self.activity = "starting"
        self.quiet_s = 0.0
        self.fruitless_s = 0.0
        self._at_last_gain = Vitals()
        self._at_window_start = Vitals()
        self._window_s = 0.0
        self._least_memory_bytes = 0  # since the last gain

    def hung(self, tick_s: float, vitals: Vitals) -> bool:
        self.quiet_s += tick_s
        self.fruitless_s += tick_s
        self._window_s += tick_s
        self._least_memory_bytes = min(self._least_memory_bytes, vitals.memory_bytes)
        if gain := self._gain(vitals):
            self.activity, self._at_last_gain, self._least_memory_bytes = gain, vitals, vitals.memory_bytes
            self.quiet_s = self.fruitless_s = 0.0
        if self._window_s >= min(_WINDOW_S, self.quiet_limit_s / 2):
            self._judge_window(vitals)
        return self.quiet_s >= self.quiet_limit_s or self.fruitless_s >= max(
            _BUSY_LIMIT_S, self.quiet_limit_s
        )

    def _gain(self, now: Vitals) -> str | None:
        before = self._at_last_gain
        if now.steps > before.steps:
            return "answering a test request"
        if now.written_bytes - before.written_bytes >= _REAL_BYTES:
            return "compiling" if now.compiling else "downloading"
        grown = max(now.read_bytes - before.read_bytes, now.memory_bytes - before.memory_bytes)
        if grown >= _REAL_BYTES or now.memory_bytes - self._least_memory_bytes >= _SHARD_BYTES:
            return "compiling" if now.compiling else "loading"
        return None

    def _judge_window(self, now: Vitals) -> None:
        before = self._at_window_start
        computing = now.cpu_s - before.cpu_s >= _BUSY_CPU_SHARE * self._window_s
        if computing or now.compiling or now.log_bytes > before.log_bytes:
            self.quiet_s = 0.0
        if self.fruitless_s >= self._window_s:
            self.activity = "compiling" if now.compiling else "computing" if computing else "waiting"
        self._at_window_start, self._window_s = now, 0.0

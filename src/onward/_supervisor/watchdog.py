"""Is a serving engine stalled? Progress is tokens or prefill work, never a health route or GPU load."""

from enum import Enum, auto

DEADLINE_FLOOR_S = 30.0
_GAP_MULTIPLE = 5.0  # of the longest silence that ended well
_PROBE_WINDOW_S = 5.0  # between suspicion and the kill: time for evidence and for one token
_LONGEST_TICK_S = 1.0  # a longer one means that the watchdog itself was suspended or starved
_FAIR_CPU_SHARE = 0.25  # an engine that gets less of the CPU time that it asks for is given more time
_COMPILE_LIMIT_S = 1800.0  # cold kernel builds take 10 to 20 minutes
_PREFILL_S_PER_CHAR = 0.002  # about 125 tokens a second: a large model on a CPU
_OVERTAKEN_ROUNDS = 2  # a fair queue lets at most one round of rows pass a waiting one


class Stage(Enum):
    HEALTHY = auto()
    SUSPECT = auto()  # take evidence, and send a probe
    OVERDUE = auto()  # the probe's fate says whether the engine or only its rows are stuck


def counted_time(elapsed_s: float, cpu_share: float = 1.0) -> float:
    """The part of a tick that may be held against an engine. The monotonic clock runs on through SIGSTOP."""
    return min(elapsed_s, _LONGEST_TICK_S) * min(1.0, cpu_share / _FAIR_CPU_SHARE)


class Watchdog:
    """Outlives its engines, so that what it has learned of their pace is kept."""

    def __init__(self, fixed_s: float | None) -> None:
        self.patience = 1.0
        self.silent_s = 0.0
        self._fixed_s = fixed_s
        self._compiling_s = 0.0
        self._longest_gap_s = 0.0
        self._longest_row_gap_s = 0.0

    def deadline_s(self, unread_chars: int = 0) -> float:
        """`unread_chars` is the longest prompt whose prefill may be going on unseen."""
        if self._fixed_s is not None:
            return self._fixed_s
        learned_s = _GAP_MULTIPLE * self._longest_gap_s
        return self.patience * max(DEADLINE_FLOOR_S, learned_s, unread_chars * _PREFILL_S_PER_CHAR)

    def end_silence(self, *, ended_well: bool) -> None:
        """It ends well in progress. It may also end because there is no work, or in an incident."""
        if ended_well:
            self._longest_gap_s = max(self._longest_gap_s, self.silent_s)
        self.silent_s = self._compiling_s = 0.0

    def silence(self, tick_s: float, *, compiling: bool = False, unread_chars: int = 0) -> Stage:
        if compiling and self._compiling_s < _COMPILE_LIMIT_S:
            self._compiling_s += tick_s
        else:
            self.silent_s += tick_s
        deadline_s = self.deadline_s(unread_chars)
        if self.silent_s >= deadline_s:
            return Stage.OVERDUE
        if self.silent_s >= deadline_s - min(_PROBE_WINDOW_S, deadline_s / 2):
            return Stage.SUSPECT
        return Stage.HEALTHY

    def excuse_as_compiling(self) -> bool:
        """The silence so far was a compiler's. Return whether there is still time for that."""
        if self._compiling_s >= _COMPILE_LIMIT_S:
            return False
        self._compiling_s, self.silent_s = self._compiling_s + self.silent_s, 0.0
        return True

    def row_progress(self, silent_s: float) -> None:
        self._longest_row_gap_s = max(self._longest_row_gap_s, silent_s)

    def row_is_stuck(
        self,
        silent_s: float,
        *,
        overtaken_by: int,
        in_flight: int,
        unread_chars: int,
        unseen_tokens: int = 0,
        tokens_each: float = 0.0,
    ) -> bool:
        """Judge one silent row while others move. It may only be queued, unless many have passed it.

        It may also be writing up to `unseen_tokens`, unless each of the others has written far more since.
        """
        deadline_s = self.deadline_s(unread_chars)
        if self._fixed_s is None:
            deadline_s = max(deadline_s, _GAP_MULTIPLE * self._longest_row_gap_s)
        overtaken = overtaken_by > _OVERTAKEN_ROUNDS * in_flight
        return silent_s >= deadline_s and overtaken and tokens_each >= _OVERTAKEN_ROUNDS * unseen_tokens

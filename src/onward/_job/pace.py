"""How fast a job has been going lately."""

from collections import deque
from typing import NamedTuple

from onward._protocol.status import Rates

_WINDOW_S = 60.0  # long enough to smooth over rows that finish in waves


class _Reading(NamedTuple):
    at_s: float
    rows: int
    tokens: int


class Pace:
    def __init__(self) -> None:
        self._readings: deque[_Reading] = deque()

    def rates(self, now_s: float, *, rows: int, tokens: int, pending: int) -> Rates:
        """Take a reading of the running totals. Time before the first token does not count."""
        if not tokens and not rows:
            self._readings.clear()
        self._readings.append(_Reading(now_s, rows, tokens))
        while len(self._readings) > 2 and now_s - self._readings[1].at_s >= _WINDOW_S:
            self._readings.popleft()
        first = self._readings[0]
        if (span_s := now_s - first.at_s) <= 0:
            return Rates()
        rows_per_s = (rows - first.rows) / span_s
        left_s = round(pending / rows_per_s, 1) if rows_per_s else None
        return Rates(round(rows_per_s, 3), round((tokens - first.tokens) / span_s, 1), left_s)

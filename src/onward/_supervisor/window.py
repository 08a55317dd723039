"""How many sequences a server should hold: all that it can run at once, and a short queue behind them.

Its real limit may be a flag, a default that depends on the GPU, or the room in its cache. So it is learned,
from how many the server is seen to run. Without a queue, the batch drains while new rows are on their way.
A long one would hold up the probes, and keep rows from replicas that have room.
"""

from collections import deque

MOST_SEQUENCES = 8192
_SHORTEST_QUEUE = 16
_QUEUE_SHARE = 8  # of the batch: a probe then waits for an eighth of a round at most
_REFILL_S = 2.0  # the queue covers what finishes in this time; a busy server takes a second over 400 rows
_REFILL_SEQUENCES = 256  # or a batch, if that is more: the most that can finish before the refill comes
_REVIEW_S = 30.0


class Window:
    """It grows at once, and shrinks only after a whole period in which it was full and too large."""

    def __init__(self, first_batch: int, most: int = MOST_SEQUENCES) -> None:
        self.batch = min(first_batch, most)
        self.size = min(max(first_batch, min(2 * first_batch, _REFILL_SEQUENCES)), most)
        self._most = most
        self._now_s = self._reviewed_at_s = 0.0
        self._finishes: deque[tuple[float, int]] = deque()
        self._most_running = 0
        self._period_running = self._period_needed = 0

    def observe(self, tick_s: float, *, running: int, sent: int, preparing: int, finished: int) -> None:
        """`sent` includes `running`. `preparing` are yet to be sent; `finished` is since the last call."""
        self._now_s += tick_s
        self._finishes.append((self._now_s, finished))
        while self._finishes[0][0] <= self._now_s - _REFILL_S:
            self._finishes.popleft()
        needed = min(running + self._queue_behind(running), self._most)
        self.size, self.batch = max(self.size, needed), max(self.batch, min(running, self._most))
        self._most_running = max(self._most_running, running)

        was_full = 4 * (sent + preparing) >= 3 * self.size
        self._period_needed = max(self._period_needed, needed + preparing if was_full else self.size)
        self._period_running = max(self._period_running, running)
        if self._now_s - self._reviewed_at_s >= _REVIEW_S:
            self._review()

    def _queue_behind(self, running: int) -> int:
        if running > self._most_running + self._most_running // _QUEUE_SHARE:  # the limit is not in sight yet
            return max(running, _SHORTEST_QUEUE)
        refill = min(sum(count for _, count in self._finishes), max(running, _REFILL_SEQUENCES))
        return max(refill, running // _QUEUE_SHARE, _SHORTEST_QUEUE)

    def _review(self) -> None:
        if self._period_needed < self.size:
            self.size, self._most_running = self._period_needed, self._period_running
            # A row that is only scored is never seen running.
            self.batch = max(self._period_running, self.size // 2)
        self._reviewed_at_s, self._period_running, self._period_needed = self._now_s, 0, 0

"""Whether an answer is streamed.

A stream shows each row's progress, but an event for every token costs a server's front end more time than a
GPU takes to make the token. So an answer comes whole where its progress can be seen in another way.
"""

from onward._engines.http.counters import Counters
from onward._protocol.requests import Request

INTERVAL_TOKENS = 64  # between events, where a server can be told; an answer this short has little to show
_QUICK_S = 0.25  # a watchdog's tick: it would not have seen the tokens of such an answer anyway
_QUICK_ANSWERS = 64


class Streaming:
    def __init__(self, interval_tokens: int | None, counters: Counters | None) -> None:
        """`interval_tokens` is None for a server that has no such setting."""
        self._interval_tokens = interval_tokens or 1
        self._counters = counters
        self._quick_in_a_row = 0

    def is_wanted(self, request: Request) -> bool:
        if request.row < 0:
            return True
        short = request.sampling.max_tokens <= INTERVAL_TOKENS
        if self._counters and self._counters.show_tokens:
            return self._interval_tokens > 1 and not short
        return not (short and self._quick_in_a_row >= _QUICK_ANSWERS)

    def unseen_tokens(self, request: Request, *, streamed: bool) -> int:
        """How many the row may write without a sign of it."""
        most = request.sampling.max_tokens
        return min(self._interval_tokens, most) - 1 if streamed else most

    def answered(self, seconds: float) -> None:
        self._quick_in_a_row = self._quick_in_a_row + 1 if seconds < _QUICK_S else 0

"""Which replica may start now, and when to stop starting it."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass

_FAILED_STARTS = 3
_HUNG_STARTS = 2  # each holds the GPUs for minutes
_FAILED_STARTS_WITH_REMEDIES = 6  # two remedies can pull against each other, so the search is bounded
_WAVE = 8  # on one host; more would only queue for its disk and its memory

_AT_ONCE_S = 15.0
_FIRST_PAUSE_S = 10.0
_LONGEST_PAUSE_S = 300.0
_EVERYONE = ""


@dataclass
class _Failures:
    count: int = 0
    hung: int = 0


class Starts:
    """One replica goes first, and then one on each host: simultaneous cold starts corrupt compile caches.

    Until one has started, they take turns on one budget, since the fault may be the job's or one GPU's.
    """

    def __init__(self, *, independent: bool) -> None:
        """`independent` replicas, such as URLs, have nothing to learn from each other."""
        self.proven = self._independent = independent
        self._warm_hosts: set[str] = set()
        self._failures: dict[str, _Failures] = defaultdict(_Failures)
        self._turns: Counter[str] = Counter()
        self._stalls: dict[str, float] = {}
        self._paused_until, self._pause_s = -math.inf, _FIRST_PAUSE_S

    def turn(self, replica: str) -> int:
        """Those with the lowest go first."""
        return self._turns[replica]

    def may_start(self, host: str, starting: Collection[str], now_s: float) -> bool:
        """`starting` has the host of each replica that is on its first start."""
        if self.paused(now_s):
            return False
        if self._independent:
            return True
        if not self.proven:
            return not starting
        return sum(other == host for other in starting) < (_WAVE if host in self._warm_hosts else 1)

    def patience(self, replica: str) -> float:
        return 2.0 ** self._of(replica).count

    def succeeded(self, replica: str, host: str) -> None:
        self.proven = True
        self._warm_hosts.add(host)
        self.forgive(replica)

    def forgive(self, replica: str) -> None:
        self._failures.pop(replica, None)

    def failed(self, replica: str, *, hung: bool, next_is_different: bool) -> str | None:
        """Return the reason to give up, if there is one."""
        failures = self._of(replica)
        failures.count += 1
        failures.hung += hung
        if next_is_different:
            spent = failures.count >= _FAILED_STARTS_WITH_REMEDIES
        else:
            self._turns[replica] += 1
            spent = failures.count >= _FAILED_STARTS or failures.hung >= _HUNG_STARTS
        return (
            f"The engine failed {failures.count} times before it could answer a test request"
            if spent
            else None
        )

    def stalled(self, replica: str, now_s: float, replicas: int) -> float | None:
        """If most replicas have stalled at once, pause all starts, and return for how long."""
        self._stalls = {name: at for name, at in self._stalls.items() if now_s - at <= _AT_ONCE_S}
        self._stalls[replica] = now_s
        if len(self._stalls) <= max(1, replicas / 2) or self.paused(now_s):
            return None
        again = now_s - self._paused_until < _LONGEST_PAUSE_S
        self._pause_s = min(_LONGEST_PAUSE_S, 2 * self._pause_s) if again else _FIRST_PAUSE_S
        self._paused_until = now_s + self._pause_s
        self._stalls.clear()
        return self._pause_s

    def paused(self, now_s: float) -> bool:
        return now_s < self._paused_until

    def _of(self, replica: str) -> _Failures:
        return self._failures[replica if self.proven else _EVERYONE]

"""Is one replica doing so much worse than its peers that the job is better off without it?"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median, median_low

_FAR_SLOWER = 5.0  # beyond the gap between two generations of GPU
_SLOW_FOR_S = 15.0
_MEMORY_S = 60.0
_LEAST_MEASURED_S = 1.0
_MOST_FAULTS = 6  # one more than it takes to convict a row
_MOST_DOUBT = 8.0
_TRUSTED_BELOW = 4.0
_ANSWER_WEIGHT = 0.5  # against one rejection, so doubt grows where more than a third are rejected


@dataclass
class TrackRecord:
    """One replica's record, since it was last given a fresh chance."""

    answers: int = 0
    faults: set[int] = field(default_factory=set)  # incidents that neither a row nor the load explains
    _rejecting: float = 0.0
    _doubt: float = 0.0
    _full_s: float = 0.0  # these three fade with time
    _tokens: float = 0.0
    _admitted: float = 0.0
    _quiet_s: float = 0.0
    _moved_after_s: float = 0.0
    _slow_s: float = 0.0

    @property
    def trusted(self) -> bool:
        """Whether its rejection of a row says something about the row."""
        return self.answers > 0 and self._rejecting < _TRUSTED_BELOW

    @property
    def rejects_everything(self) -> bool:
        return self._rejecting >= _MOST_DOUBT

    def answered(self, rows: int) -> None:
        self.answers += rows
        self._rejecting = max(0.0, min(self._rejecting, _MOST_DOUBT) - _ANSWER_WEIGHT * rows)
        self._doubt = max(0.0, self._doubt - _ANSWER_WEIGHT * rows)

    def rejected(self) -> None:
        self._rejecting += 1

    def overruled(self) -> None:
        """Another replica has answered a row that this one rejected."""
        self._doubt += 1

    def worked(self, tick_s: float, *, tokens: int, admitted: int) -> None:
        """Only time at full load counts. `admitted` is the size of the rows that it took on."""
        kept = math.exp(-tick_s / _MEMORY_S)
        self._full_s = kept * self._full_s + tick_s
        self._tokens = kept * self._tokens + tokens
        self._admitted = kept * self._admitted + admitted
        self._quiet_s += tick_s
        if tokens or admitted:  # a replica that does not move at all is the watchdog's business
            self._moved_after_s, self._quiet_s = self._moved_after_s + self._quiet_s, 0.0

    def complaint(self, peers: Sequence["TrackRecord"], *, case_is_open: bool) -> str | None:
        """Why to bench it, if at all. Call every few seconds; `case_is_open` while its rows are on trial."""
        working = [peer for peer in peers if peer.answers]
        slowness = self._slowness([peer for peer in working if peer._full_s >= _LEAST_MEASURED_S])
        self._slow_s = self._slow_s + self._moved_after_s if slowness >= _FAR_SLOWER else 0.0
        self._moved_after_s = 0.0
        if not working:
            return None
        if self._doubt >= _MOST_DOUBT:
            return "It rejects rows that other replicas answer."
        usual = median_low(len(peer.faults) for peer in working)
        if len(self.faults) >= _MOST_FAULTS * (usual + 1) and not (case_is_open and self.answers):
            return f"It has failed {len(self.faults)} times, and the other replicas have not."
        if self._slow_s >= _SLOW_FOR_S:
            return f"It is {min(slowness, 999):.0f} times slower than the other replicas."
        return None

    def _slowness(self, peers: list["TrackRecord"]) -> float:
        """Long prompts give few tokens, and long answers few admissions. A slow replica has few of both."""
        if not peers or self._full_s < _LEAST_MEASURED_S:
            return 0.0
        theirs = (
            median(peer._tokens / peer._full_s for peer in peers),
            median(peer._admitted / peer._full_s for peer in peers),
        )
        own = (self._tokens / self._full_s, self._admitted / self._full_s)
        ratios = [
            usual / rate if rate else math.inf for usual, rate in zip(theirs, own, strict=True) if usual
        ]
        return min(ratios, default=0.0)

"""Books every second of a job under one heading. With several replicas, each has an equal part of it."""

from collections import defaultdict
from collections.abc import Mapping
from enum import Enum, auto

from msgspec.structs import astuple, replace

from onward._protocol.status import Times

_SUSPENDED_S = 10.0  # the loop ticks several times a second, so a gap this long was not spent working


class Phase(Enum):
    WORKING = auto()
    STARTING = auto()
    IDLE = auto()


class Ledger:
    """Work is booked as useful, and moved once a fault shows that it was not."""

    def __init__(self, earlier: Times, preparing_s: float) -> None:
        self._time = replace(earlier, startup_s=earlier.startup_s + preparing_s)
        self._useful_s: dict[str, float] = defaultdict(float)  # booked since each replica's last fault
        self._part = 1.0

    def spend(self, elapsed_s: float, phases: Mapping[str, Phase]) -> None:
        """`phases` has what each replica was doing."""
        time, self._part = self._time, 1 / len(phases)
        part_s = self._part * elapsed_s
        for replica, phase in phases.items():
            if phase is Phase.IDLE or elapsed_s >= _SUSPENDED_S:
                time.idle_s += part_s
            elif phase is Phase.STARTING:
                time.startup_s += part_s
            else:
                time.useful_s += part_s
                self._useful_s[replica] += part_s

    def fault(self, replica: str, silent_s: float, lost_share: float) -> None:
        """`lost_share` is the part of its work since its last fault that must be done again."""
        useful_s = self._useful_s.pop(replica, 0.0)
        stalled_s = min(self._part * silent_s, useful_s)
        redone_s = (useful_s - stalled_s) * min(1.0, max(0.0, lost_share))
        self._time.useful_s -= stalled_s + redone_s
        self._time.stalled_s += stalled_s
        self._time.redone_s += redone_s

    def times(self) -> Times:
        return Times(*(round(max(0.0, seconds), 3) for seconds in astuple(self._time)))

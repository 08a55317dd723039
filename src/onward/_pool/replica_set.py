"""All of a pool's replicas: as many as the placement has room for."""

from collections.abc import Callable, Iterator
from functools import partial

from onward._pool.ledger import Phase
from onward._pool.placement.interface import Link, Placement
from onward._pool.replica import Replica
from onward._protocol.errors import OnwardError
from onward._protocol.status import ReplicaState
from onward._supervisor.startup import QUIET_LIMIT_S

_SHORTAGE_AFTER_S = 10.0  # Ray places an actor in a second or two
_SHORTAGE_INTERVAL_S = 300.0


class ReplicaSet:
    def __init__(
        self, placement: Placement, connect: Callable[[str], Link], start_timeout_s: float | None
    ) -> None:
        self._replicas: dict[str, Replica] = {}
        self._placement, self._connect = placement, connect
        self._stranded_limit_s = start_timeout_s or QUIET_LIMIT_S
        self._short_s = self._stranded_s = 0.0
        self._shortage_due_s = _SHORTAGE_AFTER_S

    def __iter__(self) -> Iterator[Replica]:
        return iter(self._replicas.values())

    def __getitem__(self, name: str) -> Replica:
        return self._replicas[name]

    @property
    def in_use(self) -> list[Replica]:
        return [replica for replica in self if not replica.benched]

    def grow(self) -> dict[int, Replica]:
        """Return the new ones, by number."""
        names = {number: f"r{number}" for number in range(len(self._replicas), self._placement.replicas)}
        self._replicas |= {name: Replica(name, partial(self._connect, name)) for name in names.values()}
        return {number: self._replicas[name] for number, name in names.items()}

    def phases(self) -> dict[str, Phase]:
        return {replica.name: _phase(replica) for replica in self if not replica.unplaced}

    def shortage(self, tick_s: float) -> str | None:
        """What to tell the user of replicas that have no host. Raises OnwardError if none has had one."""
        in_use = self.in_use
        waiting = [replica.name for replica in in_use if replica.unplaced]
        self._short_s = self._short_s + tick_s if waiting else 0.0
        self._stranded_s = self._stranded_s + tick_s if len(waiting) == len(in_use) else 0.0
        if not waiting:
            self._shortage_due_s = _SHORTAGE_AFTER_S
        elif self._stranded_s >= self._stranded_limit_s:
            raise OnwardError(
                f"No replica could be placed in {self._stranded_s:.0f} s. {self._placement.shortage()}\n"
                "If nodes are on their way, allow more time with --start-timeout."
            )
        elif self._short_s >= self._shortage_due_s:
            self._shortage_due_s += _SHORTAGE_INTERVAL_S
            return f"No place yet for {', '.join(waiting)}. {self._placement.shortage()}"
        return None

    def stop(self) -> None:
        for replica in self:
            replica.hang_up()
        for replica in self:
            replica.stop()


def _phase(replica: Replica) -> Phase:
    if replica.working:
        return Phase.WORKING
    starting = replica.shown_state in (ReplicaState.STARTING, ReplicaState.RESTARTING)
    return Phase.STARTING if starting else Phase.IDLE

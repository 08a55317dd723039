"""How a replica is doing, in the terms of someone who watches the job."""

from collections import Counter
from collections.abc import Sequence
from enum import Enum

from onward._protocol.status import ReplicaState, ReplicaStatus
from onward._views.words import counted, duration, one_line

_SILENT_S = 5.0  # long before the watchdog acts, and longer than most prefills


class Condition(str, Enum):
    """The most worrying first."""

    SILENT = "silent"
    RESTARTING = "restarting"
    BENCHED = "benched"
    RATE_LIMITED = "rate-limited"
    STARTING = "starting"
    IDLE = "idle"
    STOPPED = "stopped"
    SERVING = "serving"


def condition_of(replica: ReplicaStatus) -> Condition:
    if replica.state is not ReplicaState.SERVING:
        return Condition(replica.state.value)
    if not replica.in_flight:
        return Condition.IDLE
    if replica.rate_limited:
        return Condition.RATE_LIMITED
    return Condition.SILENT if replica.silent_s >= _SILENT_S else Condition.SERVING


def worst_first(replicas: Sequence[ReplicaStatus]) -> list[ReplicaStatus]:
    """Those that are in trouble or starting."""
    order = [
        Condition.SILENT,
        Condition.RESTARTING,
        Condition.BENCHED,
        Condition.RATE_LIMITED,
        Condition.STARTING,
    ]
    return [replica for condition in order for replica in replicas if condition_of(replica) is condition]


def replica_text(replica: ReplicaStatus) -> str:
    condition = condition_of(replica)
    text, detail = f"{replica.name} {condition.value}", replica.activity
    if condition in (Condition.SERVING, Condition.SILENT):
        text += f" for {duration(replica.silent_s)}" if condition is Condition.SILENT else ""
        detail = f"{counted(replica.in_flight, 'row')} in flight"
    elif condition is Condition.RATE_LIMITED:
        detail = f"{counted(replica.in_flight, 'row')} waiting"
    elif condition in (Condition.STARTING, Condition.RESTARTING):
        text += f" for {duration(replica.starting_s)}" if replica.starting_s >= 1 else ""
        detail = " | ".join(part for part in (detail, replica.log_line) if part not in ("", "starting"))
    return one_line(f"{text}: {detail}" if detail else text)


def census_text(replicas: Sequence[ReplicaStatus]) -> str:
    counts = Counter(map(condition_of, replicas))
    return ", ".join(f"{counts[one]} {one.value}" for one in reversed(Condition) if counts[one])

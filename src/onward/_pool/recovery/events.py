"""All that goes into `Recovery`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from onward._pool.pending import PendingRequest, Result
from onward._pool.placement.interface import Host
from onward._protocol.engine_messages import Ready
from onward._protocol.incidents import Fault
from onward._protocol.replica_messages import Room
from onward._protocol.settings import Settings
from onward._protocol.status import ReplicaState


class ReplicaView(Protocol):
    """What `Recovery` may read of a replica. It changes one only through actions."""

    @property
    def name(self) -> str: ...
    @property
    def state(self) -> ReplicaState: ...
    @property
    def serving(self) -> bool: ...
    @property
    def has_served(self) -> bool: ...
    @property
    def host(self) -> Host | None: ...
    @property
    def unplaced(self) -> bool: ...
    @property
    def in_flight(self) -> Mapping[int, PendingRequest]: ...


@dataclass(slots=True)
class Added:
    replicas: Sequence[tuple[ReplicaView, Settings]]


@dataclass(slots=True)
class Submitted:
    requests: list[PendingRequest]


@dataclass(slots=True)
class Waiting:
    """These have a host and work to do, but no engine."""

    replicas: list[str]


@dataclass(slots=True)
class Started:
    """Its engine has answered the test request."""

    replica: str
    ready: Ready


@dataclass(slots=True)
class CannotStart:
    """And another try would end the same way."""

    replica: str
    reason: str
    device: bool = False  # its own GPU may be at fault


@dataclass(slots=True)
class Resized:
    replica: str
    room: Room


@dataclass(slots=True)
class Answered:
    replica: str
    results: list[Result]


@dataclass(slots=True)
class ProbePassed:
    replica: str
    answers: int  # that the engine had given by then
    growing: list[PendingRequest]  # in flight, with more saved tokens than before


@dataclass(slots=True)
class Worked:
    replica: str
    tick_s: float
    load: int  # requests in flight
    tokens: int
    sent_chars: int


@dataclass(slots=True)
class Faulted:
    replica: str
    fault: Fault
    unanswered: list[PendingRequest]  # taken off the engine
    number: int  # the lowest that its incident may have
    now_s: float
    at: float  # by the calendar
    gpus_left: tuple[str, ...] | None = None  # if it could go on without the one that failed


@dataclass(slots=True)
class Tick:
    """Once a turn, before the queue is dealt."""

    now_s: float


@dataclass(slots=True)
class Dealt:
    """Once a turn, after that."""

    queued: int
    probe_wanted: bool = False  # as soon as a replica has nothing else to do
    probe_urgent: bool = False  # at once


Event = (
    Added
    | Submitted
    | Waiting
    | Started
    | CannotStart
    | Resized
    | Answered
    | ProbePassed
    | Worked
    | Faulted
    | Tick
    | Dealt
)

"""All that comes out of `Recovery`: commands for the pool, and events that it passes on to its clients."""

from dataclasses import dataclass

from onward._pool.client import PoolEvent
from onward._pool.pending import PendingRequest
from onward._protocol.settings import Settings


class Command:
    pass


@dataclass(frozen=True)
class Enqueue(Command):
    requests: list[PendingRequest]


@dataclass(frozen=True)
class Retry(Command):
    """At the head of the queue, with nothing held against them."""

    requests: list[PendingRequest]


@dataclass(frozen=True)
class Send(Command):
    replica: str
    requests: list[PendingRequest]
    patience: float


@dataclass(frozen=True)
class Probe(Command):
    replica: str


@dataclass(frozen=True)
class Start(Command):
    replica: str
    settings: Settings  # with the remedies in force
    patience: float
    delay_s: float


@dataclass(frozen=True)
class BookLoss(Command):
    """Some of the replica's time since its last fault was not useful after all."""

    replica: str
    silent_s: float = 0.0
    engine_ended: bool = True
    revoked_tokens: int = 0


@dataclass(frozen=True)
class Bench(Command):
    """Stop it, retry what it holds, and go on without it."""

    replica: str
    reason: str


@dataclass(frozen=True)
class Recall(Command):
    replica: str


@dataclass(frozen=True)
class GiveUp(Command):
    reason: str


Action = Command | PoolEvent

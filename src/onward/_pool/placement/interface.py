"""What the coordinator needs from any place that can run supervisors."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from onward._protocol.replica_messages import FromSupervisor, ToSupervisor
from onward._protocol.settings import Settings


@dataclass(frozen=True)
class Host:
    name: str
    identity: str  # two nodes of a cluster may have one name


@dataclass(frozen=True)
class Lost:
    """The supervisor has gone. It is the link's last event."""

    with_host: str | None = None  # how its machine was lost, if that is what happened


Event = FromSupervisor | Lost


class Link(Protocol):
    """To one supervisor. Nothing that it does, or fails to do, can block the caller."""

    host: Host | None  # once it has one

    def send(self, message: ToSupervisor) -> None: ...

    def receive(self) -> list[Event]: ...

    def hang_up(self) -> None:
        """Have it end, with all that it started."""

    def close(self) -> int | None:
        """Hang up, and wait a moment for the end. Return the supervisor's exit status, if that is known."""


class Placement(Protocol):
    @property
    def replicas(self) -> int:
        """How many to run. It may rise while the job runs."""

    def settings_for(self, replica: int, settings: Settings) -> Settings:
        """With that replica's own GPUs, cores or URL."""

    def connect(self, marker: str, log: Path, wake: Callable[[], None]) -> Link: ...

    def shortage(self) -> str:
        """What a link that has no host is waiting for."""

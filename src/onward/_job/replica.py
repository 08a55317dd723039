"""The coordinator's view of one replica: its supervisor, and whether its engine is up."""

from collections.abc import Callable, Iterator
from functools import partial

from msgspec.structs import replace

from onward._diagnosis.endings import cause_of_exit, describe_exit
from onward._job.pulse import Pulse
from onward._journal.folder import JobFolder
from onward._pool.placement.interface import Host, Link, Lost, Placement
from onward._protocol.engine_messages import Ready, Refused
from onward._protocol.errors import OnwardError
from onward._protocol.incidents import Fault, Kind
from onward._protocol.replica_messages import Report, Room, Seen, Start, ToSupervisor, Verified
from onward._protocol.settings import Settings
from onward._protocol.status import ReplicaState, ReplicaStatus
from onward._supervisor.watchdog import counted_time

NODE_LOST = "node-lost"

_SUPERVISOR_SILENCE_S = 20.0  # it reports several times a second, except while it waits for a kill
_NOTHING = Seen((), (), "")


class GaveUp(OnwardError):
    """One replica cannot go on. Whether the job can is for the fleet to say."""

    def __init__(self, message: str, *, device: bool = False) -> None:
        super().__init__(message)
        self.device = device  # its own GPU is at fault


class Replica:
    def __init__(
        self, name: str, placement: Placement, folder: JobFolder, marker: str, wake: Callable[[], None]
    ) -> None:
        self.name = name
        self.state = ReplicaState.STOPPED
        self.has_served = False
        self._folder = folder
        self._new_link = partial(placement.connect, f"{marker}-{name}", folder.engine_log(name), wake)
        self._link: Link | None = None
        self._seen = _NOTHING
        self._pulse = Pulse()
        self._silent_s = 0.0
        self._host_name = ""

    @property
    def host(self) -> Host | None:
        return self._link.host if self._link else None

    @property
    def unplaced(self) -> bool:
        return self._link is not None and self._link.host is None

    @property
    def rate_limited(self) -> bool:
        return self._seen.rate_limited

    def find_host(self) -> Host | None:
        """Starts its supervisor, or the wait for a place for one."""
        return self._connect().host

    def start(self, settings: Settings, patience: float = 1.0, delay_s: float = 0.0) -> None:
        self._connect().send(Start(settings, patience, after_fault=self.has_served, delay_s=delay_s))
        self._pulse = Pulse()
        self.state = ReplicaState.RESTARTING if self.has_served else ReplicaState.STARTING

    def send(self, message: ToSupervisor) -> None:
        assert self._link is not None, "only a serving replica is sent work"
        self._link.send(message)

    def hang_up(self) -> None:
        """So that many can stop at once."""
        if self._link:
            self._link.hang_up()

    def stop(self) -> int | None:
        """Return the supervisor's exit status, if that is known. Whatever it still says goes unheard."""
        link, self._link, self._seen, self._silent_s = self._link, None, _NOTHING, 0.0
        self.state = ReplicaState.STOPPED
        return link.close() if link else None

    def events(
        self, elapsed_s: float, in_flight: Callable[[], tuple[int, ...]]
    ) -> Iterator[Ready | Report | Room | Verified | Fault]:
        """`state` changes after an event is handled. The loss of the supervisor is a fault like any other."""
        if (link := self._link) is None:
            return
        events = link.receive()
        self._pulse.tick(counted_time(elapsed_s))
        self._silent_s = 0.0 if events or not link.host else self._silent_s + counted_time(elapsed_s)
        if self._silent_s >= _SUPERVISOR_SILENCE_S:
            yield from self._unless_stopped(self._silence(link, in_flight()))
        for event in events:
            if isinstance(event, Refused):
                raise GaveUp(event.message)
            if isinstance(event, Seen):
                self._seen = event
            elif isinstance(event, Lost):
                yield from self._unless_stopped(self._loss(link, event, in_flight()))
            else:
                yield event
                self._follow(event)

    def status(self, in_flight: int) -> ReplicaStatus:
        seen, self._host_name = self._seen, self.host.name if self.host else self._host_name
        status = ReplicaStatus(
            self.name, self.state, self._host_name, seen.pids, seen.rank_pids, in_flight, seen.activity
        )
        return self._pulse.shown_on(replace(status, rate_limited=seen.rate_limited))

    def _connect(self) -> Link:
        self._link = self._link or self._new_link()
        return self._link

    def _follow(self, event: Ready | Report | Room | Verified | Fault) -> None:
        if isinstance(event, Ready):
            self.state, self.has_served = ReplicaState.SERVING, True
        elif isinstance(event, Fault) and not event.engine_lives:
            self.state, self._seen = ReplicaState.STOPPED, _NOTHING
        elif isinstance(event, Report):
            self._pulse.hear(event, starting=self.state is not ReplicaState.SERVING)
            if event.log:
                self._folder.append_engine_log(self.name, event.log)

    def _unless_stopped(self, fault: Fault) -> Iterator[Fault]:
        """A supervisor that is lost between two engines has taken no row with it."""
        if self.state is not ReplicaState.STOPPED:
            yield fault
        self.stop()

    def _silence(self, link: Link, rows: tuple[int, ...]) -> Fault:
        remote = link.host is not None and link.host.identity != "local"
        who = f"the node {link.host.name}" if remote and link.host else "the engine's supervisor"
        return Fault(
            kind=Kind.STALL,
            cause=NODE_LOST if remote else "unknown",
            summary=f"{who} was silent for {self._silent_s:.0f} s",
            silent_s=self._silent_s,
            rows=rows,
        )

    def _loss(self, link: Link, lost: Lost, rows: tuple[int, ...]) -> Fault:
        if lost.with_host:
            return Fault(
                kind=Kind.CRASH, cause=NODE_LOST, summary=lost.with_host, silent_s=self._silent_s, rows=rows
            )
        code = link.close() or 0
        summary = f"the engine's supervisor {describe_exit(code)}"
        return Fault(kind=Kind.CRASH, cause=cause_of_exit(code, oom_kills=0), summary=summary, rows=rows)

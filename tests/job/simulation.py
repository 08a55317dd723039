"""The real fleet, with its policies and its journal, on simulated engines and a simulated clock."""

import heapq
from collections import Counter
from dataclasses import dataclass, field

from msgspec.structs import replace

from onward._job.backlog import Backlog
from onward._job.fleet import Fleet
from onward._job.recorder import Recorder
from onward._journal.folder import JobFolder
from onward._journal.history import History
from onward._journal.writer import Writer
from onward._pool.ledger import Ledger
from onward._pool.placement.interface import Host
from onward._protocol.engine_messages import Ready
from onward._protocol.incidents import Fault, Kind
from onward._protocol.replica_messages import Answer, Probe, Report, Run, Start, Verified
from onward._protocol.requests import Request, Sampling
from onward._protocol.results import Choice, ErrorCode, Outcome
from onward._protocol.rows import InputRow
from onward._protocol.settings import EngineSettings, Settings, Task
from onward._protocol.status import Times

SETTINGS = Settings(task=Task(model="m"), engine=EngineSettings(name="sim"))
PROBE_INTERVAL_S = 60
_SAMPLING, _CHOICES = Sampling(), (Choice("", "stop"),)


@dataclass
class Machine:
    """How one replica behaves. A row takes a second for each token, times `slowness`."""

    host: str = "here"
    start_s: int = 5
    slowness: int = 1
    starts: bool = True
    rejects: bool = False
    dies_on: range | set = field(default_factory=set)
    faults: list = field(default_factory=list)  # of (when, the seconds until it is noticed), in order
    started_at: list = field(default_factory=list)
    rows: list = field(default_factory=list)  # that it was sent


class _Engine:
    def __init__(self, world, machine):
        self._world, self._machine, self.host = world, machine, Host(machine.host, machine.host)
        self._ready_at = self._noticed_at = None
        self._running, self._events, self._serving, self._answers, self._silent_s = [], [], False, 0, 0

    def send(self, message):
        world, machine = self._world, self._machine
        if isinstance(message, Start):
            machine.started_at.append(world.now)
            self._ready_at = world.now + machine.start_s
        elif isinstance(message, Probe) and self._noticed_at is None:
            self._events.append(Verified(self._answers))
        elif isinstance(message, Run):
            for request in message.requests:
                takes_s = 0 if machine.rejects else world.length_of(request.row) * machine.slowness
                heapq.heappush(self._running, (world.now + takes_s, request.row))
                machine.rows.append(request.row)
                if request.row in machine.dies_on:
                    self._noticed_at = world.now

    def receive(self):
        now, faults = self._world.now, self._machine.faults
        events, self._events = self._events, []
        if self._serving and self._noticed_at is None and faults and faults[0][0] <= now:
            self._silent_s = faults.pop(0)[1]
            self._noticed_at = now + self._silent_s
        if self._ready_at is not None and now >= self._ready_at:
            self._ready_at, self._serving, self._answers = None, self._machine.starts, 0
            events.append(Ready("simulated", self._world.concurrency) if self._serving else self._fault())
        elif self._noticed_at is None:
            events.append(self._report())
            if self._serving and now % PROBE_INTERVAL_S == 0:
                events.append(Verified(self._answers))
        else:
            events.append(self._fault() if now >= self._noticed_at else Report())
        return events

    def hang_up(self):
        pass

    close = hang_up

    def _report(self):
        world, answers = self._world, []
        generated = len(self._running) * (world.now % self._machine.slowness == 0)
        while self._running and self._running[0][0] <= world.now:
            row = heapq.heappop(self._running)[1]
            outcome = Outcome(choices=_CHOICES, completion_tokens=world.length_of(row))
            answers.append(
                Answer(row, Outcome.failed(ErrorCode.REJECTED, "no") if self._machine.rejects else outcome, 0)
            )
        self._answers += len(answers)
        return Report(answers, generated)

    def _fault(self):
        rows, silent_s = tuple(row for _, row in self._running), self._silent_s
        self._running, self._serving, self._noticed_at, self._silent_s = [], False, None, 0
        return Fault(
            kind=Kind.STALL if silent_s else Kind.CRASH, summary="simulated", silent_s=silent_s, rows=rows
        )


class _Rows:
    wants_probe = False

    def __init__(self, total, index):
        self.total, self.position, self._index = total, 0, index

    @property
    def exhausted(self):
        return self.position == self.total

    def has_passed(self, row):
        return self.position > row

    def take(self):
        while self.position in self._index:
            self.position += 1
        if self.exhausted:
            return None
        row, self.position = self.position, self.position + 1
        return InputRow(row, row, b"{}", f"row {row}", Request(row=row, sampling=_SAMPLING, prompt=str(row)))

    def wake(self):
        pass


class World:
    """It is also the fleet's placement."""

    def __init__(
        self, path, machines, rows, *, concurrency=4, length_of=lambda row: 3, probes=True, lessons=None
    ):
        self.machines, self.concurrency, self.length_of = machines, concurrency, length_of
        self.replicas, self.now, self.notices, self.recorded = len(machines), 0, [], Counter()
        (folder := JobFolder(path)).journal.mkdir(parents=True, exist_ok=True)
        self.history, self.ledger = History(folder), Ledger(Times(), 0.0)
        self._writer = Writer(self.history, SETTINGS)
        recorder = Recorder(
            self.history, self._writer, lambda notice: self.notices.append(notice.text), self.finished
        )
        for replica, learned in (lessons or {}).items():  # as an earlier run would have left them
            recorder.learned(replica, learned)
        backlog = Backlog(_Rows(rows, self.history.index), recorder)
        settings = replace(SETTINGS, engine=replace(SETTINGS.engine, probes=probes))
        self.fleet = Fleet(settings, self, backlog, recorder, self.ledger, "job", lambda: None)

    def settings_for(self, replica, settings):
        return settings

    def connect(self, marker, log, wake):
        return _Engine(self, self.machines[int(marker.rpartition("-r")[2])])

    def finished(self, rows):
        self.recorded.update(row.row for row in rows)

    def run(self, until=lambda world: False):
        try:
            while not (self.fleet.supply() or self.fleet.is_done() or until(self)):
                self.now += 1
                self.fleet.listen(1.0)
                assert self.now < 200_000, "the job never ends"
        finally:
            self._writer.close()
        return self

    @property
    def states(self):
        return [state.value for state in self.fleet.states]

    @property
    def errors(self):
        failed = self.history.read(self.history.index.failed_rows())
        return {row.row: row.outcome.error.code.value for row in failed}

"""A job with no processes and no clock: the real blame policy, against an engine that fails as told."""

from collections import deque
from dataclasses import dataclass, field

import msgspec

from onward._pool.recovery.blame import Blame
from onward._protocol.incidents import Fault, Kind, Lessons


@dataclass
class World:
    rows: int
    concurrency: int
    killers: set[int] = field(default_factory=set)
    crash_chance: float = 0.0  # each time that a row is about to finish
    most_load: int | None = None
    resume_chance: float = 0.0  # after each fault
    queue: int = 0  # rows that wait inside the engine, behind its batch


class Simulation:
    def __init__(self, world, chance):
        self.world, self.chance = world, chance
        self.blame = self._new_blame(Lessons())
        self.backlog = deque(range(world.rows))
        self.in_flight, self.unsent = [], []
        self.passed, self.convicted = [], []
        self.restarts = 0

    def run(self):
        while self._fill():
            row = self.chance.choice(self._running())
            if self._crashes(row):
                self._restart()
            else:
                self.in_flight.remove(row)
                self.passed.append(row)
                self._note(self.blame.passed([row]))
            assert self.restarts < 50 * self.world.rows, "it is going round in circles"
        self._note(self.blame.convict_accused())
        return self

    def _new_blame(self, lessons):
        blame = Blame(lessons)
        blame.wanted, blame.with_queue = self.world.concurrency, self.world.concurrency + self.world.queue
        return blame

    def _running(self):
        return self.in_flight[: self.world.concurrency]

    def _fill(self):
        blame = self.blame
        if blame.investigating and blame.running is None and not self.in_flight:
            self.unsent = blame.begin_trial()
        while len(self.in_flight) < blame.rows_in_flight and (
            self.unsent or (blame.admits_others and self.backlog)
        ):
            self.in_flight.append(self.unsent.pop(0) if self.unsent else self.backlog.popleft())
        return bool(self.in_flight)

    def _crashes(self, next_row):
        world = self.world
        # Some killers strike as soon as they are admitted, and some only when they would have finished.
        early = any(row % 2 for row in world.killers.intersection(self._running()))
        overloaded = world.most_load is not None and len(self._running()) > world.most_load
        return early or overloaded or next_row in world.killers or self.chance.random() < world.crash_chance

    def _restart(self):
        self.restarts += 1
        taken = self.blame.lessons.suspects().union(self.in_flight)
        suspects = (*reversed(self._running()), *self.in_flight[self.world.concurrency :])
        self.blame.failed(Fault(kind=Kind.CRASH, summary="", rows=suspects), self.restarts)
        self.backlog.extendleft(taken - self.blame.lessons.suspects())
        self.in_flight, self.unsent = [], []
        if self.chance.random() < self.world.resume_chance:
            stored = msgspec.json.encode(self.blame.lessons)
            self.blame = self._new_blame(msgspec.json.decode(stored, type=Lessons))

    def _note(self, findings):
        self.convicted += [finding.conviction.row for finding in findings if finding.conviction]

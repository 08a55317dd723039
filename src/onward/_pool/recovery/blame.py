"""Which row, if any, is to blame for a fault? Decided by experiment, never by counting crashes.

The rows in flight are retried together, then in groups, then singly. Only a row that keeps failing on its own
is convicted. The caller reports a fault only once a new engine has passed the test request.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from onward._protocol.incidents import Conviction, Fault, Kind, Lessons, Trial, Verdict
from onward._protocol.remedies import Remedy
from onward._protocol.results import ErrorCode

_GROUP_ROWS = 16
_MOST_GROUPS = 16
_FULL_SHARE = 0.75
_STRIKES = 2
_MOST_STRIKES = 8
_TOLERATED_INJUSTICE = 1e-8  # the chance that random crashes alone give an innocent row all its strikes


@dataclass(frozen=True)
class Finding:
    incidents: list[int]
    verdict: Verdict
    conviction: Conviction | None = None
    remedy: str | None = None


class Blame:
    """Changes `lessons` in place."""

    def __init__(self, lessons: Lessons) -> None:
        self.lessons = lessons
        self.wanted = 1  # rows that run at once, by the word of the user or the engine
        self.with_queue = 0  # those and the rows that wait behind them, for an engine that queues
        self.running: Trial | None = None
        self.rows_passed = 0
        self._heaviest_passed = 0  # the largest trial of this investigation that ran clean

    @property
    def investigating(self) -> bool:
        return bool(self.lessons.trials)

    @property
    def admits_others(self) -> bool:
        """Trials run alone. But most faults never recur, and a first retry has a long, thin tail."""
        if (trial := self.running) is None:
            return not self.investigating
        first_retry = len(trial.incidents) == len(self.lessons.trials) == 1 and not trial.probed
        return first_retry and len(trial.rows) < _FULL_SHARE * min(trial.size, self.limit)

    @property
    def limit(self) -> int:
        """Of rows that run at once."""
        halvings = sum(done.remedy is Remedy.LOWER_LOAD for done in self.lessons.remedies)
        return max(1, min(self.wanted, self.lessons.load_limit or self.wanted) >> halvings)

    @property
    def rows_in_flight(self) -> int:
        """A queue would fill the places that a lower limit leaves free, and add suspects to a trial."""
        if self.limit < self.wanted or self.investigating:
            return self.limit
        return max(self.limit, min(self.with_queue, self.lessons.load_limit or self.with_queue))

    @property
    def patience(self) -> float:
        """A wrong guess at a stall should cost time, and not a row."""
        return 2.0**self.running.stalls if self.running else 1.0

    def begin_trial(self) -> list[int]:
        """Call on an engine with nothing in flight."""
        self.running = self.lessons.trials[0]
        return list(self.running.rows)

    def passed(self, rows: Sequence[int]) -> list[Finding]:
        """These rows ended without harming the engine."""
        self.rows_passed += len(rows)
        findings = self.convict_accused() if rows else []
        if rows and self.running:
            self.running.stalls = 0  # the engine is past the point where it stalled
        for trial in self._remove(set(rows)):
            if trial is self.running:
                self.running = None
                findings += self._acquit(trial)
        return findings

    def forget(self, rows: set[int]) -> None:
        """These rows are no longer waiting to be run."""
        self._remove(rows)
        self.lessons.accused = [accused for accused in self.lessons.accused if accused.row not in rows]

    def failed(self, fault: Fault, incident: int, *, needs_probe: bool = False) -> None:
        trial, self.running = self.running, None
        needs_probe |= fault.kind is Kind.CORRUPT
        if trial is None or set(trial.rows).isdisjoint(fault.rows):
            self._suspect(fault, incident, needs_probe)
        elif fault.stuck_again:  # the engine may have been damaged before the trial, which is held again
            for each in self._siblings(trial):
                each.incidents = [*each.incidents, incident]
        elif trial.size > 1:
            trial.probed |= needs_probe
            self._split(trial, fault, incident)
        else:
            self._strike(trial, fault, incident)

    def convict_accused(self) -> list[Finding]:
        """Done when another row passes, which shows that rows can. Call it too when no other row is left."""
        accused, self.lessons.accused = self.lessons.accused, []
        return [Finding(conviction.incidents, Verdict.ROW, conviction) for conviction in accused]

    def _remove(self, rows: set[int]) -> list[Trial]:
        """Return the trials that this empties."""
        for trial in self.lessons.trials:
            trial.rows = [row for row in trial.rows if row not in rows]
        emptied = [trial for trial in self.lessons.trials if not trial.rows]
        self.lessons.trials = [trial for trial in self.lessons.trials if trial.rows]
        return emptied

    def _suspect(self, fault: Fault, incident: int, probed: bool) -> None:
        held = self.lessons.suspects()
        if rows := [row for row in fault.rows if row not in held]:
            self._heaviest_passed = 0
            stalls = int(fault.kind is Kind.STALL)
            trial = Trial(rows=rows, size=len(rows), incidents=[incident], stalls=stalls, probed=probed)
            self.lessons.trials.insert(0, trial)

    def _split(self, trial: Trial, fault: Fault, incident: int) -> None:
        self._take_out(trial)
        rank = {row: place for place, row in enumerate(fault.rows)}
        # Rows that had not been sent yet had no part in it. Those beside a stuck row are still running.
        involved = trial.rows if fault.engine_lives else filter(rank.__contains__, trial.rows)
        rows = sorted(involved, key=lambda row: rank.get(row, len(rank)))
        size = _GROUP_ROWS if len(rows) > _GROUP_ROWS else 1
        load = min(trial.size, self.limit)
        under_load = len(rank.keys() & rows) >= _FULL_SHARE * load  # and not once the trial was half over
        self.lessons.trials[:0] = [
            Trial(
                rows=(part := rows[start : start + size]),
                size=len(part),
                incidents=[*trial.incidents, incident],
                stalls=trial.stalls if fault.engine_lives else 0,
                parent_load=load if under_load else 0,
                probed=trial.probed,
            )
            for start in range(0, len(rows), size)
        ]

    def _strike(self, trial: Trial, fault: Fault, incident: int) -> None:
        self._take_out(trial)
        trial.strikes += 1
        trial.stalls += fault.kind is Kind.STALL
        trial.parent_load = 0
        trial.incidents = [*trial.incidents, incident]
        # A row that sticks while the engine answers others has singled itself out once already.
        if not fault.engine_lives and trial.strikes < self._strikes_needed():
            self.lessons.trials.insert(0, trial)  # first, so that it meets a fresh engine
            return
        code = ErrorCode.STALLS_ENGINE if fault.kind is Kind.STALL else ErrorCode.KILLS_ENGINE
        self.lessons.accused.append(Conviction(trial.rows[0], code, trial.incidents))
        if len(self.lessons.accused) > 1:
            self.lessons.trials.reverse()  # bad rows come in runs, so look for a good one at the far end

    def _take_out(self, failed: Trial) -> None:
        """A part has failed, so its siblings' passing will no longer show that load was the cause."""
        self.lessons.trials = [trial for trial in self.lessons.trials if trial is not failed]
        siblings = self._siblings(failed)
        for sibling in siblings:
            sibling.parent_load = 0
        if len(siblings) > _MOST_GROUPS and failed.size > 1:
            self._merge(siblings)

    def _merge(self, groups: list[Trial]) -> None:
        """The fault is explained, and running the rest of a large batch 16 rows at a time would take long."""
        rows = [row for group in groups for row in group.rows]
        size = math.ceil(len(rows) / _MOST_GROUPS)
        for number, group in enumerate(groups):
            group.rows = rows[number * size : (number + 1) * size]
            group.size = len(group.rows)
        self._remove(set())

    def _siblings(self, trial: Trial) -> list[Trial]:
        return [other for other in self.lessons.trials if other.incidents == trial.incidents]

    def _acquit(self, trial: Trial) -> list[Finding]:
        self._heaviest_passed = max(self._heaviest_passed, min(trial.size, self.limit))
        if self._siblings(trial):
            return []
        if trial.parent_load > self._heaviest_passed:
            return [Finding(trial.incidents, Verdict.LOAD, remedy=self._lighten(trial.parent_load))]
        if len(trial.incidents) > 1 and not trial.strikes and not trial.parent_load:
            return []  # a sibling failed, and that explains it
        self.lessons.unexplained += 1
        return []

    def _lighten(self, load: int) -> str | None:
        """This many rows failed together, and all of them passed in smaller groups."""
        before = self.limit
        if load // 2 >= before:
            return None
        # What is proved takes the place of what was guessed.
        self.lessons.load_limit = load // 2
        self.lessons.remedies = [
            done for done in self.lessons.remedies if done.remedy is not Remedy.LOWER_LOAD
        ]
        return f"concurrency lowered from {before} to {self.limit}"

    def _strikes_needed(self) -> int:
        """An engine that also crashes at random needs more proof."""
        if not self.lessons.unexplained:
            return _STRIKES
        crash_chance = self.lessons.unexplained / (self.lessons.unexplained + self.rows_passed + 1)
        needed = math.ceil(math.log(_TOLERATED_INJUSTICE) / math.log(crash_chance))
        return max(_STRIKES, min(_MOST_STRIKES, needed))

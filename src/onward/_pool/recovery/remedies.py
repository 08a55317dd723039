"""Which remedy to try after a fault, and when to take one back. One changes at a time."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from onward._protocol.incidents import Applied, Lessons
from onward._protocol.remedies import Remedy

_RECURRENCES = 3  # faults of one cause that make a pattern
_CLOSE_ROUNDS = 10  # faults further apart than this many rounds of rows cost too little to act on
_HELPED_RATIO = 2.0  # a remedy has helped if the faults now come this much further apart


@dataclass(frozen=True)
class Change:
    undone: tuple[Remedy, ...] = ()
    applied: Remedy | None = None


class Remedies:
    """Changes `lessons.remedies` in place. `options` are those that can be used now, the mildest first."""

    def __init__(self, lessons: Lessons) -> None:
        self._lessons = lessons
        self._sightings: dict[str, dict[int, int]] = defaultdict(dict)  # incident to rows passed by then
        self._spacing: dict[str, float] = {}
        self._useless: set[tuple[str, Remedy]] = set()

    def now(self, cause: str, incident: int, options: Sequence[Remedy]) -> Change:
        """A plain restart would meet the same fault."""
        last = self._last(cause)
        undone = self._give_up(last) if last and not last.remedy.goes_in_steps else ()
        return Change(undone, self._apply(cause, incident, options))

    def if_it_recurs(
        self, cause: str, incident: int, options: Sequence[Remedy], *, passed: int, round_rows: int
    ) -> Change:
        """A plain restart often does, so act only on a pattern. `passed` counts the rows so far."""
        sightings = self._sightings[cause]
        sightings[incident] = passed
        if len(sightings) < _RECURRENCES:
            return Change()
        spacing = (passed - min(sightings.values())) / (_RECURRENCES - 1)
        sightings.clear()
        if spacing > _CLOSE_ROUNDS * round_rows:
            return Change()
        last, before, self._spacing[cause] = self._last(cause), self._spacing.get(cause, 0.0), spacing
        undone = self._give_up(last) if last and spacing <= _HELPED_RATIO * before else ()
        return Change(undone, self._apply(cause, incident, options))

    def explained(self, incidents: Sequence[int]) -> None:
        """These belong to no pattern."""
        for sightings in self._sightings.values():
            for incident in incidents:
                sightings.pop(incident, None)

    def retract(self, incidents: Sequence[int]) -> Change:
        """A row was to blame for these, so what was done about them was not needed."""
        return Change(self._remove([done for done in self._lessons.remedies if done.incident in incidents]))

    def _last(self, cause: str) -> Applied | None:
        return next((done for done in reversed(self._lessons.remedies) if done.cause == cause), None)

    def _give_up(self, last: Applied) -> tuple[Remedy, ...]:
        self._useless.add((last.cause, last.remedy))
        return self._remove([last])

    def _remove(self, unwanted: list[Applied]) -> tuple[Remedy, ...]:
        self._lessons.remedies = [done for done in self._lessons.remedies if done not in unwanted]
        return tuple(dict.fromkeys(done.remedy for done in unwanted))

    def _apply(self, cause: str, incident: int, options: Sequence[Remedy]) -> Remedy | None:
        uses = Counter(done.remedy for done in self._lessons.remedies)
        untried = [
            remedy
            for remedy in options
            if (cause, remedy) not in self._useless and (remedy.goes_in_steps or not uses[remedy])
        ]
        if remedy := min(untried, key=uses.__getitem__, default=None):
            self._lessons.remedies.append(Applied(remedy, cause, incident))
        return remedy

"""When to try a heavier load again. A burst of unrelated faults must not slow a long job for good."""

from onward._protocol.incidents import Lessons
from onward._protocol.remedies import Remedy

_CALM_S = 600.0  # long beside the two restarts that a wrong try costs
_BACKOFF = 4.0  # for each try that ended in a fault


class Easing:
    def __init__(self, lessons: Lessons) -> None:
        self._lessons = lessons
        self._calm_s = 0.0
        self._needed_s = _CALM_S
        self._on_trial = False

    def fault(self) -> None:
        self._needed_s *= _BACKOFF if self._on_trial else 1.0
        self._calm_s, self._on_trial = 0.0, False

    def worked(self, tick_s: float) -> bool:
        """Count work done under a lowered limit. Return whether the limit has just been doubled."""
        self._calm_s += tick_s
        if self._calm_s < self._needed_s:
            return False
        self._calm_s, self._on_trial = 0.0, True
        lessons = self._lessons
        if guesses := [done for done in lessons.remedies if done.remedy is Remedy.LOWER_LOAD]:
            lessons.remedies.remove(guesses[-1])
        elif lessons.load_limit:
            lessons.load_limit *= 2
        return True

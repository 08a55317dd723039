"""When to stop restarting a replica. Each check returns the reason, or None to go on."""

from onward._protocol.incidents import Lessons

_FRUITLESS_FAULTS = 24  # room to take a group of rows apart while the engine also crashes at random
_ACCUSED_IF_NONE_PASSED = 4
_ACCUSED_IN_A_ROW = 16
_GROWTH = 4  # so that the work that resumes repeat is small beside what they add


class FaultBudget:
    """It counts within one run, and allows more rows to fail than the run that last gave up did."""

    def __init__(self, lessons: Lessons, *, rows_have_passed: bool, retried_killers: int = 0) -> None:
        self._lessons = lessons
        self._rows_have_passed = rows_have_passed
        self._retried_killers = retried_killers
        self._fruitless_faults = 0
        self._accused = 0

    def faulted(self) -> str | None:
        self._fruitless_faults += 1
        if self._fruitless_faults < _FRUITLESS_FAULTS:
            return None
        return f"The engine failed {self._fruitless_faults} times without finishing a row"

    def accused(self) -> str | None:
        self._accused += 1
        self._fruitless_faults = 0
        usual = _ACCUSED_IN_A_ROW if self._rows_have_passed else _ACCUSED_IF_NONE_PASSED
        if self._accused < max(usual, _GROWTH * self._lessons.most_accused) + self._retried_killers:
            return None
        self._lessons.most_accused = self._accused
        return f"The engine answers a test request, but failed on each of {self._accused} rows run alone"

    def passed(self) -> None:
        self._rows_have_passed = True
        self._fruitless_faults = self._accused = 0

"""When to stop trying. Each check returns the reason, or None to go on.

They count within one run, so that a resume always gets further.
"""

from onward._protocol.results import ErrorCode, Outcome

_FRUITLESS_FAULTS = 24  # room to take a group of rows apart while the engine also crashes at random
_ACCUSED_IF_NONE_PASSED = 4
_ACCUSED_IN_A_ROW = 16
_SAMPLE_ROWS = 200  # enough to tell a bad patch of the input from a bad job
_CONVICTIONS = 16
_ENGINE_ERRORS = (ErrorCode.REJECTED, ErrorCode.KILLS_ENGINE, ErrorCode.STALLS_ENGINE)


class FaultBudget:
    """Of one replica."""

    def __init__(self, *, rows_have_passed: bool) -> None:
        self._rows_have_passed = rows_have_passed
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
        if self._accused < (_ACCUSED_IN_A_ROW if self._rows_have_passed else _ACCUSED_IF_NONE_PASSED):
            return None
        return f"The engine answers a test request, but failed on each of {self._accused} rows run alone"

    def passed(self) -> None:
        self._rows_have_passed = True
        self._fruitless_faults = self._accused = 0


class ErrorBudget:
    """Of the whole job."""

    def __init__(self) -> None:
        self._ok = 0
        self._errors = 0
        self._convicted = 0

    def ended(self, outcome: Outcome) -> str | None:
        if outcome.error is None:
            self._ok += 1
            return None
        if outcome.error.code not in _ENGINE_ERRORS:
            return None
        self._errors += 1
        self._convicted += outcome.error.code is not ErrorCode.REJECTED
        if self._errors > self._ok and (self._errors >= _SAMPLE_ROWS or self._convicted >= _CONVICTIONS):
            return f"Most rows are failing ({self._errors} of {self._errors + self._ok})"
        return None

"""When to stop restarting a replica. Each check returns the reason, or None to go on.

They count within one run, so that a resume always gets further.
"""

_FRUITLESS_FAULTS = 24  # room to take a group of rows apart while the engine also crashes at random
_ACCUSED_IF_NONE_PASSED = 4
_ACCUSED_IN_A_ROW = 16


class FaultBudget:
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

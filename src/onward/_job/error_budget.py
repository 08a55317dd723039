"""When so many rows fail that the job should stop. It counts within one run."""

from onward._protocol.results import HARM_BY_CODE, ErrorCode, Outcome

_SAMPLE_ROWS = 200  # enough to tell a bad patch of the input from a bad job
_CONVICTIONS = 16


class ErrorBudget:
    def __init__(self) -> None:
        self._ok = self._errors = self._convicted = 0

    def ended(self, outcome: Outcome) -> str | None:
        """Return the reason to stop, if there is one."""
        if outcome.error is None:
            self._ok += 1
            return None
        if outcome.error.code not in (ErrorCode.REJECTED, *HARM_BY_CODE):
            return None
        self._errors += 1
        self._convicted += outcome.error.code in HARM_BY_CODE
        if self._errors <= self._ok or (self._errors < _SAMPLE_ROWS and self._convicted < _CONVICTIONS):
            return None
        return (
            f"Most rows are failing ({self._errors} of {self._errors + self._ok}). "
            f"The last one: {outcome.error.message}\nOnce that is mended, add --retry-failed to redo them."
        )

"""When so many rows fail that the job should stop, or are empty that its user should hear of it."""

from onward._protocol.results import HARM_BY_CODE, ErrorCode, Outcome

_SAMPLE_ROWS = 200  # enough to tell a bad patch of the input from a bad job
_CONVICTIONS = 16
_FIRST_ANSWERS = 32
_MOSTLY_EMPTY = 0.9


class ErrorBudget:
    """It counts within one run."""

    def __init__(self, retried_errors: int = 0) -> None:
        """As many rows as are retried may fail for free, so that --retry-failed always gets to its end."""
        self.reason_to_stop: str | None = None
        self._free = retried_errors
        self._failed: set[int] = set()
        self._ok = self._empty = self._errors = self._convicted = 0

    def ended(self, outcome: Outcome, row: int) -> None:
        if outcome.error is None:
            self._ok += 1
            self._empty += outcome.is_empty
        elif outcome.error.code in (ErrorCode.REJECTED, *HARM_BY_CODE) and row not in self._failed:
            self._failed.add(row)  # it may be revoked, and fail again
            if len(self._failed) <= self._free:
                return
            self._errors += 1
            self._convicted += outcome.error.code in HARM_BY_CODE
            if self._errors > self._ok and (self._errors >= _SAMPLE_ROWS or self._convicted >= _CONVICTIONS):
                self.reason_to_stop = (
                    f"Most rows are failing ({self._errors} of {self._errors + self._ok}). The last one: "
                    f"{outcome.error.message}\nOnce that is mended, add --retry-failed to redo them."
                )

    @property
    def warning(self) -> str | None:
        if self._ok < _FIRST_ANSWERS or self._empty < _MOSTLY_EMPTY * self._ok:
            return None
        return "Warning: nearly all answers so far are empty. Check the prompt, its template and --stop."

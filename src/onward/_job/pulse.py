"""An engine's signs of life, for those who watch the job. No decision rests on them."""

import re

from msgspec.structs import replace

from onward._diagnosis.endings import without_prefix
from onward._protocol.replica_messages import Report
from onward._protocol.status import ReplicaState, ReplicaStatus

_LINE_CHARS = 200
_TAIL_CHARS = 4000


class Pulse:
    """For one engine's life."""

    def __init__(self) -> None:
        self._age_s = self._silent_s = 0.0
        self._log_line = ""

    def tick(self, elapsed_s: float) -> None:
        self._age_s += elapsed_s
        self._silent_s += elapsed_s

    def hear(self, report: Report, *, starting: bool) -> None:
        if report.generated or report.answers:
            self._silent_s = 0.0
        if starting:  # a progress bar ends its lines with a carriage return
            lines = (
                without_prefix(line).strip() for line in re.split(r"[\r\n]", report.log[-_TAIL_CHARS:])[::-1]
            )
            self._log_line = next(filter(None, lines), self._log_line)[:_LINE_CHARS]

    def shown_on(self, status: ReplicaStatus) -> ReplicaStatus:
        if not status.in_flight or status.rate_limited:  # having nothing to say is no silence
            self._silent_s = 0.0
        if status.state in (ReplicaState.STARTING, ReplicaState.RESTARTING):
            return replace(status, starting_s=round(self._age_s, 1), log_line=self._log_line)
        return replace(status, silent_s=round(self._silent_s, 1))

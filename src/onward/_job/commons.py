"""What all the replicas of a job share."""

from dataclasses import dataclass, field

from onward._job.appeals import Appeals
from onward._job.backlog import Backlog
from onward._job.recorder import Notice, Recorder
from onward._job.ticket import Ticket
from onward._pool.ledger import Ledger
from onward._pool.recovery.budget import ErrorBudget
from onward._pool.recovery.starts import Starts
from onward._protocol.errors import OnwardError
from onward._protocol.results import Outcome


@dataclass
class Commons:
    backlog: Backlog
    recorder: Recorder
    ledger: Ledger
    starts: Starts
    appeals: Appeals = field(default_factory=Appeals)
    errors: ErrorBudget = field(default_factory=ErrorBudget)
    now_s: float = 0.0  # since the run began
    active: frozenset[str] = frozenset()  # replicas that have a host, and are not benched
    serving: frozenset[str] = frozenset()

    def finish(self, ended: list[tuple[Ticket, Outcome]]) -> None:
        self.recorder.finish(
            (row, outcome, ticket.attempts)
            for ticket, outcome in ended
            for row in (ticket.input, *ticket.twins)
        )

    def check_errors(self, ended: list[tuple[Ticket, Outcome]]) -> None:
        """Raises OnwardError once most rows have failed."""
        for _, outcome in ended:
            if (reason := self.errors.ended(outcome)) and outcome.error:
                raise OnwardError(
                    f"{reason}. The last one: {outcome.error.message}\n"
                    "Once that is mended, add --retry-failed to redo them."
                )

    def tell(self, text: str, *, routine: bool = False) -> None:
        self.recorder.notify(Notice(text, routine))

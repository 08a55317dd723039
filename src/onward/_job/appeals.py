"""A row that one replica rejects is put to another, so that a broken one cannot fail the whole queue."""

from onward._job.ticket import Ticket
from onward._protocol.results import Outcome


class Appeals:
    def __init__(self) -> None:
        self.overruled: list[str] = []  # a replica for each rejection that another has proved wrong
        self._waiting: list[tuple[Ticket, Outcome]] = []

    def __len__(self) -> int:
        return len(self._waiting)

    def lodge(self, ticket: Ticket, rejection: Outcome) -> None:
        self._waiting.append((ticket, rejection))

    def answered(self, ticket: Ticket) -> None:
        if ticket.rejected_by:
            self.overruled += ticket.rejected_by
            ticket.rejected_by = ()

    def take_overruled(self) -> list[str]:
        overruled, self.overruled = self.overruled, []
        return overruled

    def are_for(self, replica: str) -> bool:
        return any(replica not in ticket.rejected_by for ticket, _ in self._waiting)

    def are_against(self, replica: str) -> bool:
        return any(replica in ticket.rejected_by for ticket, _ in self._waiting)

    def take(self, replica: str, count: int) -> list[Ticket]:
        taken: list[Ticket] = []
        left = []
        for ticket, rejection in self._waiting:
            if len(taken) < count and replica not in ticket.rejected_by:
                taken.append(ticket)
            else:
                left.append((ticket, rejection))
        self._waiting = left
        return taken

    def dismiss(self, replicas: frozenset[str]) -> list[tuple[Ticket, Outcome]]:
        """Take out those that none of `replicas` is left to hear. Their rejections stand."""
        appeals, self._waiting, lost = self._waiting, [], list[tuple[Ticket, Outcome]]()
        for ticket, rejection in appeals:
            unheard = not replicas or replicas.difference(ticket.rejected_by)
            (self._waiting if unheard else lost).append((ticket, rejection))
        return lost

"""The one queue of rows that wait for an engine."""

from collections import defaultdict, deque
from collections.abc import Iterable

from msgspec.structs import replace

from onward._job.feed import Feed
from onward._job.recorder import Recorder
from onward._job.ticket import Ticket
from onward._pool.order import arrange
from onward._protocol.requests import Request
from onward._protocol.results import Outcome
from onward._protocol.rows import InputRow

_WINDOW_ROWS = 4096  # are put in order together; the queue holds up to three times as many
_WINDOW_BYTES = 32 << 20
_ROWS_A_TURN = 4096  # a long run of bad rows must not keep the loop from its other duties


class Backlog:
    """Rows that need no engine are recorded as they are met.

    A replica takes a group of rows that share a prefix into its hand. Others take from that hand once the
    queue is empty, so no replica is idle while a row waits.
    """

    def __init__(self, feed: Feed, recorder: Recorder) -> None:
        self._feed = feed
        self._recorder = recorder
        self._arrivals: list[Ticket] = []
        self._arrival_bytes = 0
        self._firsts: dict[int, Ticket] = {}  # among the arrivals, by fingerprint
        self._retries: deque[Ticket] = deque()
        self._groups: deque[list[Ticket]] = deque()
        self._hands: dict[str, deque[Ticket]] = defaultdict(deque)
        self._queued = 0  # in the three above
        self._refill_below = 1
        self._reserved: dict[int, Ticket | None] = {}

    def __len__(self) -> int:
        return self._queued + len(self._arrivals)

    @property
    def all_read(self) -> bool:
        return self._feed.exhausted

    @property
    def exhausted(self) -> bool:
        return not self and self.all_read

    @property
    def wants_probe(self) -> bool:
        return self.exhausted or self._feed.wants_probe

    def refill(self) -> None:
        """Call once a turn, before rows are taken."""
        for _ in range(_ROWS_A_TURN):
            if self._window_is_full():
                if self._queued >= self._refill_below and not self._reserved:
                    return
                self._arrange()
            if (row := self._feed.take()) is None:
                if self._arrivals and self.all_read:
                    self._arrange(last=True)
                return
            self._admit(row)
        self._feed.wake()

    def take(self, replica: str, count: int) -> list[Ticket]:
        if count > self._queued and self._arrivals:
            self._arrange()
        count, hand = min(count, self._queued), self._hands[replica]
        self._queued -= count
        tickets = [self._retries.popleft() for _ in range(min(count, len(self._retries)))]
        while len(tickets) < count:
            if hand:
                tickets.append(hand.popleft())
            elif self._groups:
                hand += self._groups.popleft()
            else:
                tickets.append(max(self._hands.values(), key=len).popleft())
        return tickets

    def put_back(self, tickets: Iterable[Ticket]) -> None:
        """They go first, to whichever replica has room."""
        returned = sorted(tickets, key=lambda ticket: -ticket.input.row)
        self._retries.extendleft(returned)
        self._queued += len(returned)

    def release(self, replica: str) -> None:
        """Its cache is gone."""
        if hand := self._hands.pop(replica, None):
            self._groups.appendleft(list(hand))

    def reserve(self, rows: Iterable[int]) -> None:
        """Keep these out of the queue, for `collect`. Call before the first `refill`."""
        self._reserved |= dict.fromkeys(rows)

    def collect(self, rows: set[int]) -> list[Ticket] | None:
        """Those of the reserved `rows` that are still to be run. None until the input is read that far."""
        return self.unreserve(rows) if self._feed.has_passed(max(rows)) else None

    def unreserve(self, rows: set[int]) -> list[Ticket]:
        """Return those that have been read so far. The rest will join the queue like any other row."""
        return [ticket for row in rows if (ticket := self._reserved.pop(row, None))]

    def _window_is_full(self) -> bool:
        return len(self._arrivals) >= _WINDOW_ROWS or self._arrival_bytes >= _WINDOW_BYTES

    def _admit(self, row: InputRow) -> None:
        if self._recorder.carry_over(row):
            return
        if isinstance(row.work, Outcome):
            self._recorder.finish([(row, row.work, 0)])
            return
        ticket = Ticket(row, row.work)
        if row.row in self._reserved:
            self._reserved[row.row] = ticket
            return
        self._arrival_bytes += len(row.fields)
        first = self._firsts.setdefault(row.fingerprint, ticket)
        if first is not ticket and len(first.twins) < _WINDOW_ROWS and _same_answer(first.request, row.work):
            first.twins += (row,)
        else:
            self._arrivals.append(ticket)

    def _arrange(self, *, last: bool = False) -> None:
        """Earlier windows stay ahead, so that no row starves. The last takes them in, for a short tail."""
        tickets, self._arrivals, self._arrival_bytes, self._firsts = self._arrivals, [], 0, {}
        self._queued += len(tickets)
        self._refill_below = len(tickets)
        if last:
            tickets[:0] = (ticket for group in self._groups for ticket in group)
            self._groups.clear()
        groups = arrange([ticket.request for ticket in tickets])
        self._groups += ([tickets[place] for place in group] for group in groups)


def _same_answer(one: Request, other: Request) -> bool:
    """A sampled prompt that is repeated is meant to be, and `extra` may ask for anything."""
    return one.sampling.temperature == 0 and not one.extra and replace(one, row=other.row) == other

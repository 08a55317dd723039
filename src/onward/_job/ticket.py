"""A row, for as long as it may have to be sent."""

from msgspec import Struct

from onward._protocol.requests import Request
from onward._protocol.rows import InputRow


class Ticket(Struct, eq=False, gc=False):
    input: InputRow
    request: Request
    twins: tuple[InputRow, ...] = ()  # later rows with the same deterministic request, which end as it does
    attempts: int = 0
    tokens: int = 0  # in its answer
    rejected_by: tuple[str, ...] = ()  # replicas

    @property
    def rows(self) -> list[int]:
        return [row.row for row in (self.input, *self.twins)]

"""A supervisor's messages to the coordinator, in order and in batches."""

import asyncio
from collections.abc import Callable

from msgspec.structs import replace

from onward._diagnosis.secrets import Redactor
from onward._protocol.framing import frame
from onward._protocol.replica_messages import Answer, FromSupervisor, Report

_LINGER_S = 0.1  # waking the coordinator costs as much as a row does


class Uplink:
    """Never blocks. What it buffers for a suspended coordinator is bounded by the rows in flight."""

    def __init__(self, write: Callable[[bytes], None]) -> None:
        self.redact = Redactor()
        self._write = write
        self._answers: list[Answer] = []
        self._due = False  # a flush is about to run

    def answer(self, answer: Answer, may_linger: bool = False) -> None:
        """It may wait a moment for others, if the engine has enough to do without the next rows."""
        if error := answer.outcome.error:  # a server may quote the key that it was sent
            outcome = replace(answer.outcome, error=replace(error, message=self.redact(error.message)))
            answer = replace(answer, outcome=outcome)
        if not may_linger and not self._due:
            self._due = True
            asyncio.get_running_loop().call_soon(self._flush)
        elif not self._answers:
            asyncio.get_running_loop().call_later(_LINGER_S, self._flush)
        self._answers.append(answer)

    def send(self, message: FromSupervisor) -> None:
        self._flush()
        self._write(frame(message))

    def _flush(self) -> None:
        self._due = False
        if self._answers:
            answers, self._answers = self._answers, []
            self._write(frame(Report(answers)))

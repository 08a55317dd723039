"""One rank of the simulator."""

import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from onward._engines.channel import Channel
from onward._engines.sim import answers, ranks
from onward._engines.sim.script import Script, parse_script
from onward._protocol.engine_messages import (
    WROTE_EVERY_TOKENS,
    Abort,
    Done,
    Launch,
    Ready,
    Refused,
    Stepped,
    ToEngine,
    Wrote,
)
from onward._protocol.errors import OnwardError
from onward._protocol.partial import Written
from onward._protocol.requests import Request
from onward._protocol.results import Outcome

_CONCURRENCY = 256
_IDLE_WAIT_S = 1.0


@dataclass
class _Work:
    request: Request
    outcome: Outcome
    steps_left: int
    unreported: list[int]  # the tokens of a lone choice that can be continued
    reported: int


class Simulator:
    def __init__(self, launch: Launch, script: Script, channel: Channel) -> None:
        self._launch = launch
        self._script = script
        self._has_triggers = any((script.crash_on, script.hang_on, script.corrupt_on, script.stick_on))
        self._channel = channel
        self._leader = ranks.Leader(launch)
        self._work: dict[int, _Work] = {}
        self._answered = self._rows_answered = 0
        self.corrupt = self._hanging = False

    def serve(self) -> None:
        self._channel.send(Ready("no model", _CONCURRENCY))
        while True:
            for message in self._channel.receive(0.0 if self._work else _IDLE_WAIT_S):
                self._take(message)
            if self._work:
                self._step()

    def _take(self, message: ToEngine) -> None:
        if isinstance(message, Abort):
            self._work.pop(message.ticket, None)
            return
        script, request = self._script, message.request
        if self._has_triggers:
            text = answers.prompt_text(request)
            if any(trigger in text for trigger in script.crash_on):
                raise RuntimeError("scripted crash on a row")
            self._hanging |= any(trigger in text for trigger in script.hang_on)
            self.corrupt |= any(trigger in text for trigger in script.corrupt_on)
            if any(trigger in text for trigger in script.stick_on):
                return
        outcome = answers.answer(request, padded_to=script.tokens, max_model_len=self._launch.max_model_len)
        tokens = answers.tokens_of(outcome) if request.can_continue and script.token_s else []
        saved = list(request.partial[0][: len(tokens) - 1]) if request.partial and tokens else []
        steps = outcome.completion_tokens - len(saved)
        outcome = outcome if saved == tokens[: len(saved)] else answers.rubbish(request)
        self._work[message.ticket] = _Work(request, outcome, steps, tokens[len(saved) :], len(saved))

    def _step(self) -> None:
        script = self._script
        if script.crash_after is not None and self._answered >= script.crash_after:
            raise RuntimeError("scripted crash after some requests")
        if (
            script.crash_above is not None
            and sum(w.request.row >= 0 for w in self._work.values()) > script.crash_above
        ):
            raise MemoryError("scripted crash under load")
        self._leader.step(hang=self._hanging)
        time.sleep(script.token_s)
        generated = 0
        for work in self._work.values():
            tokens = min(1, work.steps_left) if script.token_s else work.steps_left
            work.steps_left -= tokens
            generated += tokens
        step = Stepped(list(self._work), generated)
        finished = [ticket for ticket, work in self._work.items() if not work.steps_left]
        self._channel.send(step, *self._news(), *(Done(ticket, self._finish(ticket)) for ticket in finished))

    def _news(self) -> Iterator[Wrote]:
        for ticket, work in self._work.items():
            if work.steps_left and (count := len(work.unreported) - work.steps_left) >= WROTE_EVERY_TOKENS:
                tokens = (0,) * count if self.corrupt else tuple(work.unreported[:count])
                yield Wrote(ticket, Written(0, work.reported, tokens))
                work.unreported, work.reported = work.unreported[count:], work.reported + count

    def _finish(self, ticket: int) -> Outcome:
        work, limit = self._work.pop(ticket), self._script.corrupt_after
        self.corrupt |= limit is not None and self._rows_answered >= limit
        self._answered += 1
        self._rows_answered += work.request.row >= 0
        return answers.rubbish(work.request) if self.corrupt else work.outcome


def main() -> None:
    launch = msgspec.json.decode(sys.argv[1], type=Launch)
    if launch.channel_fd is None:
        ranks.follow(launch)
        return
    channel = Channel(launch.channel_fd)
    try:
        script = parse_script(launch.args)
    except OnwardError as error:
        channel.send(Refused(str(error)))
        return
    time.sleep(script.start_s)
    Simulator(launch, script, channel).serve()


if __name__ == "__main__":
    main()

"""An answer whose tokens are saved is checked as any other is."""

import asyncio

from onward._engines.http.client import HttpEngine
from onward._engines.http.plain import PlainDialect
from onward._engines.http.target import Target
from onward._engines.interface import Progress, TokenLog
from onward._protocol.requests import THINKING_OFF, Request, Sampling
from onward._protocol.results import Choice, Outcome
from onward._protocol.settings import EngineSettings, Settings, Task


class KeepsThinking(PlainDialect):
    def can_continue(self, request):
        return True

    async def go_on(self, request, wire):
        return Outcome(choices=(Choice("Yes", "stop", reasoning="Well"),))


def test_thinking_that_was_switched_off_is_pointed_out():
    target = Target(
        url="http://127.0.0.1:1", key=None, dialect=KeepsThinking("m", {}), description="", concurrency=1
    )
    extra = {"chat_template_kwargs": THINKING_OFF}
    request = Request(row=0, prompt="Hi", chat=True, sampling=Sampling(max_tokens=4000), extra=extra)

    async def notices():
        engine = HttpEngine(
            target, Settings(task=Task(model="m"), engine=EngineSettings(name="sim")), after_fault=False
        )
        await engine.answer(request, Progress(logs=[TokenLog([], 0)]))
        await engine.close()
        return engine.notices.take()

    assert asyncio.run(notices()) == [
        "The model is thinking although that was switched off. Its server may ignore the switch."
    ]

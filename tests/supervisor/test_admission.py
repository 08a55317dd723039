"""Which requests a server that queues is given, and when."""

import asyncio

import pytest

from onward._engines.interface import Meter, Progress
from onward._protocol.requests import Request, Sampling
from onward._protocol.results import Choice, ErrorCode, Outcome, RowError
from onward._supervisor.admission import Admission
from onward._supervisor.prefetch import Prefetch
from onward._supervisor.window import Window


class CountingEngine:
    """A row's prompt is the number of steps that it takes. Each choice's text is its seed."""

    def __init__(self):
        self.meter, self.asked = Meter(), []
        self.holds = self.most_held = 0

    async def answer(self, request, progress):
        sampling = request.sampling
        self.asked.append((request.row, sampling.n))
        self.holds += sampling.n
        self.most_held = max(self.most_held, self.holds)
        try:
            for _ in range(abs(int(request.prompt))):
                await asyncio.sleep(0)
            if request.prompt.startswith("-"):
                raise RowError(ErrorCode.REJECTED, "no")
        finally:
            self.holds -= sampling.n
        choices = tuple(Choice(str(sampling.seed + index), "stop") for index in range(sampling.n))
        return Outcome(choices=choices, prompt_tokens=3, completion_tokens=sampling.n)


def admit(steps, *, window, n=1):
    engine, sampling = CountingEngine(), Sampling(n=n, temperature=1.0, seed=100)
    admission = Admission(engine, Window(window, most=window))
    rows = [Request(row=row, prompt=str(count), sampling=sampling) for row, count in enumerate(steps)]

    async def answer_all():
        calls = (admission.answer(request, Progress()) for request in rows)
        return await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), 30)

    return engine, asyncio.run(answer_all())


def test_rows_go_in_their_order_and_the_engine_holds_no_more_than_the_window():
    engine, outcomes = admit([5, 9, 2] * 10, window=4)
    assert [row for row, _ in engine.asked] == list(range(30)) and engine.most_held == 4
    assert {outcome.response for outcome in outcomes} == {"100"}


def test_a_row_that_is_sent_in_parts_comes_back_as_if_it_had_been_sent_whole():
    engine, (outcome,) = admit([3], window=16, n=4)
    assert engine.asked == [(0, 1), (0, 3)]
    assert [choice.text for choice in outcome.choices] == ["100", "101", "102", "103"]
    assert (outcome.prompt_tokens, outcome.completion_tokens) == (3, 4)


def test_the_other_samples_of_a_long_row_overtake_those_of_short_rows():
    engine, _ = admit([10] * 20 + [2000] + [10] * 60, window=8, n=4)
    assert next(row for row, samples in engine.asked if samples == 3) == 20


@pytest.mark.parametrize("n", [1, 4])
def test_rows_that_fail_give_their_places_back(n):
    engine, outcomes = admit([-3] * 20 + [3], window=2, n=n)
    assert [isinstance(outcome, RowError) for outcome in outcomes] == [True] * 20 + [False]
    assert engine.holds == 0


def test_a_quick_url_gets_spare_rows_but_never_more_at_once():
    engine, rooms = CountingEngine(), []
    prefetch = Prefetch(engine, concurrency=4)

    async def tick(finishing):
        rows = [Request(row=row, prompt="3", sampling=Sampling(seed=0)) for row in range(finishing)]
        await asyncio.gather(*(prefetch.answer(request, Progress()) for request in rows))
        prefetch.observe(0.25, preparing=0)
        rooms.append(prefetch.room.rows)

    async def ticks():
        for finishing in (3, 100, 5, 0):
            await tick(finishing)

    asyncio.run(ticks())
    assert (rooms, engine.most_held) == ([4, 16, 8, 4], 4)


def test_a_burst_reaches_an_idle_engine_a_few_rows_at_a_time():
    async def scene():
        engine, held = CountingEngine(), []
        admission = Admission(engine, Window(200, most=200))
        rows = [Request(row=row, prompt=str(10**9), sampling=Sampling(seed=0)) for row in range(300)]
        tasks = [asyncio.create_task(admission.answer(request, Progress())) for request in rows]
        while engine.holds < 200:
            await asyncio.sleep(0)
            held.append(engine.holds)
        for task in tasks:
            task.cancel()
        return sorted(set(held) - {0})

    assert asyncio.run(asyncio.wait_for(scene(), 30)) == [32, 64, 96, 128, 160, 192, 200]


def test_a_row_that_waits_here_is_resting_and_may_be_cancelled():
    async def scene():
        engine = CountingEngine()
        admission, watched = Admission(engine, Window(1, most=1)), [Progress() for _ in range(3)]
        rows = [Request(row=row, prompt="50", sampling=Sampling(seed=0)) for row in range(3)]
        tasks = [asyncio.create_task(admission.answer(*each)) for each in zip(rows, watched, strict=True)]
        await asyncio.sleep(0)
        assert [progress.resting for progress in watched] == [False, True, True]
        tasks[1].cancel()
        await asyncio.wait_for(tasks[2], 30)
        return engine.asked

    assert asyncio.run(scene()) == [(0, 1), (2, 1)]

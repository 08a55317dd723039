import asyncio

from onward._protocol.framing import Unframer
from onward._protocol.replica_messages import Answer, FromSupervisor, Verified
from onward._protocol.results import Outcome
from onward._supervisor.uplink import Uplink


def test_answers_that_linger_go_together_and_are_never_overtaken_or_forgotten():
    async def scene():
        sent, unframer = [], Unframer(FromSupervisor)
        uplink = Uplink(lambda data: sent.extend(unframer.feed(data)))
        for row, may_linger in enumerate([True, True, False, True]):
            uplink.answer(Answer(row, Outcome(), 0), may_linger)
            await asyncio.sleep(0)
        uplink.send(Verified(4))
        uplink.answer(Answer(4, Outcome(), 0), True)
        await asyncio.sleep(0.3)
        return [
            each if isinstance(each, Verified) else [answer.row for answer in each.answers] for each in sent
        ]

    assert asyncio.run(scene()) == [[0, 1, 2], [3], Verified(4), [4]]

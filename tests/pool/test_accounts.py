import random

import pytest

from onward._job.pace import Pace
from onward._pool.ledger import Ledger, Phase
from onward._protocol.status import Rates, Times


def test_every_second_is_booked_once():
    chance, ledger, wall_s = random.Random(0), Ledger(Times(useful_s=5), preparing_s=1), 6.0
    for _ in range(2000):
        wall_s += (elapsed_s := chance.choice([0.01, 0.2, 120]))
        ledger.spend(elapsed_s, {name: chance.choice(list(Phase)) for name in "abc"[: chance.randint(1, 3)]})
        if chance.random() < 0.05:
            ledger.fault(chance.choice("abc"), chance.uniform(0, 2), chance.uniform(-0.5, 1.5))
    assert ledger.times().total_s() == pytest.approx(wall_s, abs=0.01)


def test_a_fault_moves_its_silence_and_its_lost_work_out_of_useful_time():
    ledger = Ledger(Times(), preparing_s=0)
    for _ in range(130):
        ledger.spend(1, {"r0": Phase.WORKING})
    ledger.fault("r0", silent_s=30, lost_share=0.25)
    assert ledger.times() == Times(useful_s=75, stalled_s=30, redone_s=25)


def test_the_pace_leaves_out_the_start_and_follows_the_last_minute():
    pace = Pace()
    for second in range(100):
        assert pace.rates(second, rows=0, tokens=0, pending=50).left_s is None
    assert pace.rates(109, rows=20, tokens=100, pending=30) == Rates(2, 10, 15)
    for second in range(110, 200):
        rates = pace.rates(second, rows=20, tokens=100, pending=30)
    assert rates == Rates(0, 0, None)

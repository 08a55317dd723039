"""Scheduling over many replicas, in simulated time."""

import random

import pytest

from onward._protocol.errors import OnwardError
from onward._protocol.incidents import Lessons, Trial
from tests.job.simulation import Machine, World


@pytest.fixture
def finish(tmp_path):
    def finish(machines, rows, errors=None, **options):
        world = World(tmp_path, machines, rows, **options).run()
        assert world.recorded == dict.fromkeys(range(rows), 1)
        assert world.errors == (errors or {})
        return world

    return finish


def healthy(count, **traits):
    return [Machine(**traits) for _ in range(count)]


def test_one_replica_starts_alone_and_the_rest_in_waves(finish):
    world = finish(healthy(12), 2000)
    assert [machine.started_at for machine in world.machines] == [[0]] + [[5]] * 8 + [[10]] * 3


def test_the_first_replica_leaves_the_others_their_share_of_a_small_job(finish):
    world = finish(healthy(4), 40, concurrency=64, length_of=lambda row: 100)
    assert [len(machine.rows) for machine in world.machines] == [10] * 4


def test_the_others_take_the_rows_of_one_that_is_slow_to_restart(finish):
    world = finish([Machine(), Machine(start_s=500, faults=[(520, 0)])], 800)
    assert world.states == ["serving", "restarting"]


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        ({"starts": False}, "failed 3 times before"),
        ({"rejects": True}, "rejects rows that other replicas answer"),
        ({"slowness": 20}, "times slower"),
        ({"dies_on": range(10**6)}, "failed 6 times"),
    ],
)
@pytest.mark.parametrize("place", [0, 2])
def test_a_bad_replica_is_benched_and_costs_no_row(finish, bad, reason, place):
    machines = healthy(3)
    machines[place] = Machine(**bad)
    world = finish(machines, 600)
    assert [state == "benched" for state in world.states] == [number == place for number in range(3)]
    assert any(reason in notice for notice in world.notices)
    assert len(machines[place].rows) < 100


def test_a_replica_that_is_only_somewhat_slower_stays(finish):
    assert finish([Machine(), Machine(slowness=3)], 1000).states == ["serving"] * 2


def test_a_benched_replica_is_tried_again_ever_more_rarely(finish):
    world = finish([Machine(), Machine(starts=False)], 5000)
    assert [at // 100 for at in world.machines[1].started_at] == [0] * 3 + [6] * 3 + [30] * 3


def test_a_slow_replica_is_recalled_when_no_other_is_left(finish):
    world = finish([Machine(dies_on=range(200, 400)), Machine(slowness=6)], 400)
    assert world.states[0] == "benched"


def test_a_job_whose_engines_cannot_start_stops_after_three_tries_in_all(tmp_path):
    world = World(tmp_path, healthy(8, starts=False), 100)
    with pytest.raises(OnwardError, match="no row is to blame"):
        world.run()
    assert sum(len(machine.started_at) for machine in world.machines) == 3


def test_a_job_that_every_replica_rejects_stops(tmp_path):
    with pytest.raises(OnwardError, match="Most rows are failing"):
        World(tmp_path, healthy(4, rejects=True), 5000).run()


def test_a_killer_visits_one_replica(finish):
    world = finish(healthy(8, dies_on={300}), 4000, {300: "kills-engine"}, concurrency=32)
    assert sum(300 in machine.rows for machine in world.machines) == 1


def test_a_replica_that_has_never_answered_convicts_nobody(finish):
    finish([Machine(), Machine(start_s=1, dies_on=range(10))], 2, concurrency=1)


def test_most_replicas_stalling_at_once_pauses_the_restarts(finish):
    world = finish([Machine(faults=[(50, 30)]) for _ in range(4)], 1000)
    assert all(machine.started_at[1] >= 90 for machine in world.machines)


def test_suspicion_survives_a_resume_on_fewer_replicas(tmp_path):
    first = World(tmp_path, healthy(4, dies_on={35}), 200).run(
        lambda world: len(world.history.incidents) == 3
    )
    assert first.history.incidents[1].replica != "r0"
    second = World(tmp_path, healthy(1, dies_on={35}), 200).run()
    assert second.errors == {35: "kills-engine"}
    assert first.recorded + second.recorded == dict.fromkeys(range(200), 1)
    assert len(second.history.incidents) <= 5


def test_suspects_of_corruption_can_pass_on_a_resume_without_probes(finish):
    trial = Trial(rows=[2, 3], size=2, incidents=[1], probed=True)
    finish(healthy(1), 10, probes=False, lessons={"r0": Lessons(trials=[trial])})


def test_a_replica_that_is_benched_before_its_suspects_are_read_gives_them_up(finish, monkeypatch):
    monkeypatch.setattr("onward._job.backlog._ROWS_A_TURN", 1)
    trial = Trial(rows=[2, 150], size=2, incidents=[1])
    world = finish([Machine(), Machine(starts=False)], 200, lessons={"r1": Lessons(trials=[trial])})
    assert world.states[1] == "benched"


@pytest.mark.parametrize("seed", range(40))
def test_whatever_happens_each_row_is_recorded_once_and_only_killers_fail(finish, seed):
    chance = random.Random(seed)
    rows = chance.randrange(1, 400)
    killers = set(chance.sample(range(rows), min(rows // 50, chance.randrange(3))))
    troubles = [{}, {}, {}, {"starts": False}, {"rejects": True}, {"slowness": 30}, {"start_s": 90}]
    machines = [Machine()] + [Machine(**chance.choice(troubles)) for _ in range(chance.randrange(6))]
    chance.shuffle(machines)
    if not any(machine.starts for machine in machines[:3]):
        machines.reverse()
    for machine in machines:
        machine.dies_on = set() if machine.rejects else killers
        machine.faults = sorted(
            (chance.randrange(300), chance.choice((0, 30))) for _ in range(chance.randrange(2))
        )
    lengths = [chance.choice((1, 2, 3, 40)) for _ in range(rows)]
    errors = dict.fromkeys(killers, "kills-engine")
    finish(machines, rows, errors, concurrency=chance.choice((1, 4, 32)), length_of=lengths.__getitem__)

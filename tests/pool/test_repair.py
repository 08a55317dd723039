"""Benching a GPU, and raising the load again. The GPUs are stand-ins: only the decision is under test."""

import pytest
from msgspec.structs import replace

from onward._diagnosis import gpus
from onward._pool.placement.devices import gpus_left
from onward._pool.recovery.blame import Blame
from onward._pool.recovery.remedies import Remedies
from onward._pool.recovery.repair import RepairPlanner
from onward._protocol.incidents import Fault, Kind, Lessons, Verdict
from onward._protocol.remedies import Remedy
from onward._protocol.settings import EngineSettings
from onward._supervisor.environment import engine_environment
from tests.pool.simulation import SETTINGS


@pytest.fixture
def planner_with(monkeypatch):
    def make(tp, healthy):
        monkeypatch.setattr(gpus, "visible_gpus", lambda: ["0", "1", "2"])
        monkeypatch.setattr(gpus, "healthy_gpus", lambda: healthy)
        return RepairPlanner(replace(SETTINGS, engine=EngineSettings(name="torch", tp=tp)), Blame(Lessons()))

    return make


def repair(planner, cause, incident=1):
    fault = Fault(kind=Kind.CRASH, summary="", cause=cause, rank=0)
    return planner.plan(fault, incident, starting=False, gpus_left=gpus_left(planner.settings.engine, fault))


def test_a_lost_gpu_is_benched_and_a_spare_takes_its_place(planner_with, tmp_path):
    planned = repair(planner := planner_with(tp=2, healthy=["0", "2"]), "gpu-fell-off-bus")
    assert (planned.verdict, planned.hopeless) == (Verdict.DEVICE, False)
    assert engine_environment(planner.settings.engine, {}, tmp_path, "")["CUDA_VISIBLE_DEVICES"] == "0,2"


def test_without_a_spare_the_job_stops(planner_with):
    assert repair(planner_with(tp=3, healthy=["0", "2"]), "gpu-fell-off-bus").hopeless


def test_a_gpu_that_still_answers_is_benched_at_its_second_memory_error(planner_with):
    planner, in_use = planner_with(tp=1, healthy=["0", "1", "2"]), []
    for incident in (1, 2):
        repair(planner, "ecc-error", incident)
        in_use.append(planner.settings.engine.gpus)
    assert in_use == [None, ("1", "2")]


def test_a_lowered_load_comes_back_in_calm_times_and_ever_more_rarely_if_that_fails():
    blame = Blame(Lessons(load_limit=32))
    blame.wanted, planner = 256, RepairPlanner(SETTINGS, blame)
    Remedies(blame.lessons).now("x", 1, [Remedy.LOWER_LOAD])

    def next_raise():
        return next(second for second in range(1, 10**5) if planner.worked(1)), blame.limit

    assert (blame.limit, next_raise(), next_raise()) == (16, (600, 32), (600, 64))
    repair(planner, "unknown")
    assert next_raise() == (2400, 128)

"""Benching a GPU. The GPUs are stand-ins: only the decision is under test."""

import pytest

from onward._diagnosis import gpus
from onward._job.medic import Medic
from onward._pool.recovery.blame import Blame
from onward._protocol.incidents import Fault, Kind, Lessons, Verdict
from onward._protocol.settings import EngineSettings, Settings, Task
from onward._supervisor.environment import engine_environment


@pytest.fixture
def medic_with(monkeypatch):
    def make(tp, healthy):
        monkeypatch.setattr(gpus, "visible_gpus", lambda: ["0", "1", "2"])
        monkeypatch.setattr(gpus, "healthy_gpus", lambda: healthy)
        return Medic(
            Settings(task=Task(model="m"), engine=EngineSettings(name="torch", tp=tp)), Blame(Lessons())
        )

    return make


def fault(cause):
    return Fault(kind=Kind.CRASH, summary="", cause=cause, rank=0)


def test_a_lost_gpu_is_benched_and_a_spare_takes_its_place(medic_with, tmp_path):
    medic = medic_with(tp=2, healthy=["0", "2"])
    prescription = medic.prescribe(fault("gpu-fell-off-bus"), 1, starting=False)
    assert (prescription.verdict, prescription.hopeless) == (Verdict.DEVICE, False)
    assert engine_environment(medic.settings.engine, {}, tmp_path, "")["CUDA_VISIBLE_DEVICES"] == "0,2"


def test_without_a_spare_the_job_stops(medic_with):
    assert (
        medic_with(tp=3, healthy=["0", "2"]).prescribe(fault("gpu-fell-off-bus"), 1, starting=False).hopeless
    )


def test_a_gpu_that_still_answers_is_benched_at_its_second_memory_error(medic_with):
    medic, in_use = medic_with(tp=1, healthy=["0", "1", "2"]), []
    for incident in (1, 2):
        medic.prescribe(fault("ecc-error"), incident, starting=False)
        in_use.append(medic.settings.engine.gpus)
    assert in_use == [None, ("1", "2")]

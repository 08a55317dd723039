"""Whatever Onward runs inside an engine's environment works on Python 3.8."""

import os
import subprocess
from pathlib import Path

import pytest

from onward._drill.saboteur import sitecustomize as saboteur
from tests.embedded.models import SMOLLM, located
from tests.engines.installs import VLLM_ENV, installed, loopback_only
from tests.job.harness import wait_until

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def environment():
    folder = installed("vllm-0.5.3.post1")
    assert subprocess.check_output([folder / "bin/python", "-V"], text=True).startswith("Python 3.8.")
    return folder


@pytest.fixture
def flags(environment, work):
    work.env |= VLLM_ENV | {"VLLM_CPU_KVCACHE_SPACE": "1"}
    engine = ["--engine=vllm", f"--engine-python={environment}"]
    with loopback_only():
        yield [*engine, f"--model={located(SMOLLM)}", "--dtype=float32", "--max-model-len=256"]


def test_doctor_runs_its_trials(work, flags):
    done = work.onward("doctor", *flags)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "torch 2.3.1" in done.stdout


def test_a_hung_engine_gives_its_stacks_and_is_restarted(work, flags):
    work.env["PYTHONPATH"] = str(Path(saboteur.__file__).parent)
    work.write(24)
    job = work.start(*flags, "--max-tokens=8", "--concurrency=2", "--stall-timeout=15")
    wait_until(lambda: "is ready" in work.stderr() or job.poll() is not None, 300)
    (rank,) = work.wait_until_serving()["rank_pids"]
    os.kill(rank, saboteur.DEADLOCK)
    assert job.wait(400) == 0, work.stderr()

    (incident,) = work.status()["incidents"]
    assert "_deadlock" in (work.job / incident["evidence"] / "stacks.txt").read_text()
    assert [record["onward"]["status"] for record in work.output()] == ["ok"] * 24
    assert "sitecustomize" not in (work.job / "logs/r0.log").read_text()  # where Python reports its errors

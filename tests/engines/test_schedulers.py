"""The manual's sbatch scripts on a real Slurm, and a real Ray cluster that loses its head."""

import json
import os
import signal
from pathlib import Path

import pytest

from tests.engines.installs import installed
from tests.engines.slurm import GPUS, Slurm
from tests.job.cluster import Cluster
from tests.job.harness import ONWARD, sim, wait_until

pytestmark = pytest.mark.timeout(600)

SCRIPTS = Path(__file__).parents[2] / "examples/slurm"


@pytest.fixture
def slurm():
    installed("slurm")
    slurm = Slurm()
    try:
        slurm.wait_until_idle()
        yield slurm
    finally:
        slurm.close()


def journal(work):
    return [
        [json.loads(line[9:]) for line in path.read_text().splitlines()]
        for path in sorted(work.job.glob("journal/*.log"))
    ]


@pytest.mark.parametrize(("script", "replicas"), [("one-node.sbatch", GPUS), ("ray.sbatch", 1)])
def test_a_job_outlasts_a_time_limit_and_a_requeue(work, slurm, script, replicas):
    work.write(100_000)
    env = work.env | {"PATH": f"{Path(ONWARD).parent}:{os.environ['PATH']}"}
    del env["CUDA_VISIBLE_DEVICES"]
    flags = ["rows.jsonl", "-o", "out.jsonl", "--model=m", *sim("token-s=0.1"), "--concurrency=4"]
    sbatch = ["sbatch", "--parsable", "--nodes=1", f"--chdir={work.path}", SCRIPTS / script]
    number = slurm.run(*sbatch, *flags, env=env)

    def requeued(times):
        wait_until(lambda: slurm.job(number)["JobState"] == "PENDING")
        assert slurm.job(number)["Restarts"] == str(times)
        assert journal(work)[-1][-1] | {"at": 0} == {
            "is": "ended",
            "at": 0,
            "state": "interrupted",
            "reason": None,
        }
        wait_until(
            lambda: not any("ray" in str(argv) or "onward" in str(argv) for argv in slurm.programs()), 10
        )
        return work.status()["rows"]["ok"]

    work.wait_until_serving(ok=20)
    slurm.run("scontrol", "update", f"JobId={number}", "TimeLimit=2")  # so its warning is due
    done = requeued(1)
    slurm.run("scontrol", "update", f"JobId={number}", "TimeLimit=60")
    work.wait_until_serving(ok=done + 20)
    slurm.run("scontrol", "requeue", number)  # as a pre-emption does
    done = requeued(2)
    work.write(rows := done + 100)
    wait_until(lambda: slurm.job(number)["JobState"] == "COMPLETED")

    assert [record["response"] for record in work.output()] == [f"Sim: say {row}" for row in range(rows)]
    status = work.status()
    assert len(status["replicas"]) == replicas
    assert {incident["cause"] for incident in status["incidents"]} <= {"preempted", "node-lost"}


def test_a_job_finds_ray_by_itself_stops_when_the_head_dies_and_resumes_on_a_new_cluster(
    work, tmp_path_factory
):
    def on_a_new_cluster(act):
        cluster = Cluster(hidden=tmp_path_factory.getbasetemp())
        try:
            cluster.start_head()
            cluster.add("a")
            work.prefix = cluster.enter
            act(cluster)
        finally:
            cluster.close()

    def lose_the_head(cluster):
        job = work.start(*sim("token-s=0.1"), "--ray=auto", "--concurrency=4")
        assert cluster.node_of(work.wait_until_serving(ok=20)["pids"][0]) == "a"
        cluster.signal("head", signal.SIGKILL)
        assert job.wait(100) == 1, work.stderr()
        assert work.stderr().splitlines()[-1].startswith("onward: Ray's head (auto) has not answered")
        wait_until(lambda: not cluster.engines())

    work.write(5000)
    on_a_new_cluster(lose_the_head)
    status = work.status()
    assert status["state"] == "failed" and status["rows"]["ok"] >= 20
    on_a_new_cluster(lambda cluster: work.run(*sim(), "--ray=auto"))
    assert [record["response"] for record in work.output()] == [f"Sim: say {row}" for row in range(5000)]

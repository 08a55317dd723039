"""What a replica asks Ray for."""

from types import SimpleNamespace

import pytest

from onward._pool.placement import cluster
from onward._protocol.settings import EngineSettings


@pytest.mark.parametrize(
    ("gpus", "args", "need"),
    [
        (0, (), "4 CPUs"),
        (8, (), "1 GPU"),
        (0, ("--device=cuda",), "1 GPU"),
        (8, ("--device", "cpu"), "4 CPUs"),
    ],
)
def test_a_named_device_wins_over_the_nodes_that_have_joined(monkeypatch, gpus, args, need):
    joined = SimpleNamespace(nodes=[cluster.Node(cpus=4, gpus=gpus)], free={})
    monkeypatch.setattr(cluster, "join", lambda address: joined)
    placement = cluster.RayPlacement(EngineSettings(name="torch", ray="auto", args=args))
    assert f"needs {need} on one Ray node" in placement.shortage()

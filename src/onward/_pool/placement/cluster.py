"""Replicas on a Ray cluster: how many it holds, and what each reserves."""

import logging
import math
import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from onward._diagnosis.gpus import ask_nvml
from onward._diagnosis.nvml import Gpu
from onward._engines.servers.catalog import PYTHON_SERVERS
from onward._engines.wheels import installed_wheels
from onward._pool.placement.devices import asked_device
from onward._pool.placement.interface import Link
from onward._protocol.deadline import within
from onward._protocol.errors import OnwardError
from onward._protocol.settings import EngineSettings, Settings

_JOIN_WAIT_S = 60.0
_KNOCK_WAIT_S = 5.0
_POLL_INTERVAL_S = 2.0
_HEAD_SILENCE_S = 40.0  # after 60 s, Ray ends this whole process itself
_SURVEY_WAIT_S = 30.0
# Ray reads these as it is imported.
_RAY_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # or a call during the interpreter's exit starts a new cluster
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # it prints a stack on SIGTERM
    "RAY_BACKEND_LOG_LEVEL": "error",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}


@dataclass(frozen=True)
class Node:
    cpus: int
    gpus: int
    id: str = ""


class Cluster:
    """One thread talks to Ray, whose calls can block for minutes. A local Ray also dies with that thread."""

    def __init__(self, address: str) -> None:
        self.nodes: list[Node] = []
        self.free: dict[str, float] = {}
        self._address, self._silent_s = address, 0.0
        _knock(address)
        joined: futures.Future[None] = futures.Future()
        threading.Thread(target=self._watch, args=(address, joined), name="onward-ray", daemon=True).start()
        try:
            joined.result(_JOIN_WAIT_S)
        except futures.TimeoutError:
            raise _unreachable(address, f"no answer in {_JOIN_WAIT_S:.0f} s") from None
        threading.Thread(target=self._count_silence, name="onward-ray-head", daemon=True).start()

    def check_head(self) -> None:
        if self._silent_s >= _HEAD_SILENCE_S:
            raise OnwardError(
                f"Ray's head ({self._address}) has not answered for {_HEAD_SILENCE_S:.0f} s, and a cluster "
                "does not outlive its head. Start the cluster again, and then the job."
            )

    def _count_silence(self) -> None:
        """In steps, so that the time in which this process is suspended does not count."""
        while True:
            time.sleep(_POLL_INTERVAL_S)
            self._silent_s += _POLL_INTERVAL_S

    def _watch(self, address: str, joined: "futures.Future[None]") -> None:
        try:
            _init(address)
            self._look()
        except Exception as error:
            joined.set_exception(_unreachable(address, " ".join(str(error).split())[:400]))
            return
        joined.set_result(None)
        while True:
            time.sleep(_POLL_INTERVAL_S)
            try:
                self._look()
            except Exception:  # the head is out of reach
                self.nodes, self.free = [], {}

    def _look(self) -> None:
        import ray

        alive = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}  # type: ignore[no-untyped-call]
        self.free, self._silent_s = ray.available_resources(), 0.0
        self.nodes = [
            Node(int(has.get("CPU", 0)), int(has.get("GPU", 0)), name) for name, has in alive.items()
        ]


join = cache(Cluster)


def node_gpus(engine: EngineSettings) -> list[Gpu]:
    """Those of the node that has most, as many as a replica may take. Empty if the node does not say."""
    assert engine.ray is not None
    nodes = join(engine.ray).nodes
    node = max(nodes, key=lambda node: node.gpus, default=Node(0, 0))
    most = min(node.gpus, sum(each.gpus for each in nodes) // (engine.replicas or 1))
    if most < 2 or not _takes_gpus(engine, nodes):
        return []
    try:
        return [gpu for gpu in within(_SURVEY_WAIT_S, lambda: _survey(node)) if not gpu.error][:most]
    except Exception:  # of Ray; the replica's own start will meet the same, and name it
        return []


def _survey(node: Node) -> tuple[Gpu, ...]:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    there = NodeAffinitySchedulingStrategy(node.id, soft=False)
    found = ray.get(ray.remote(ask_nvml).options(num_cpus=0, scheduling_strategy=there).remote())
    return found.gpus if found else ()


class RayPlacement:
    """A replica reserves `tp` GPUs on one node. On a cluster without GPUs, it reserves a share of a node."""

    def __init__(self, engine: EngineSettings) -> None:
        assert engine.ray is not None
        self._cluster, self._asked = join(engine.ray), engine.replicas
        nodes = self._cluster.nodes
        self._resource, self._amount = "GPU", engine.tp
        if not _takes_gpus(engine, nodes):
            sizes = [node.cpus for node in nodes if node.cpus] or [1]
            self._resource, self._amount = (
                "CPU",
                max(1, min(sizes) // math.ceil((self._asked or 1) / len(sizes))),
            )
        self._most = 1

    @property
    def replicas(self) -> int:
        """It never falls, so that a lost node's replicas wait for the next to join. Raises OnwardError."""
        self._cluster.check_head()
        rooms = [have // self._amount for have in self._sizes()]
        self._most = max(self._most, sum(rooms) if self._resource == "GPU" else sum(map(bool, rooms)))
        return self._asked or self._most

    def settings_for(self, replica: int, settings: Settings) -> Settings:
        return settings  # Ray sets CUDA_VISIBLE_DEVICES and OMP_NUM_THREADS

    def connect(self, marker: str, log: Path, wake: Callable[[], None]) -> Link:
        from onward._pool.placement.remote import RemoteLink

        reserved = {"num_cpus": 0, f"num_{self._resource.lower()}s": self._amount}
        return RemoteLink(marker, reserved, wake)

    def shortage(self) -> str:
        sizes, name = self._sizes(), self._resource
        need = f"A replica needs {self._amount} {name}{'s' * (self._amount > 1)} on one Ray node"
        if not sizes:
            return f"{need}, and the cluster's head does not answer."
        if max(sizes) < self._amount:
            return f"{need}, and the largest has {max(sizes)}."
        return f"{need}, and {self._cluster.free.get(name, 0):g} of the cluster's {sum(sizes)} are free."

    def _sizes(self) -> list[int]:
        return [node.gpus if self._resource == "GPU" else node.cpus for node in self._cluster.nodes]


def _takes_gpus(engine: EngineSettings, nodes: list[Node]) -> bool:
    """The nodes that have them may be yet to join."""
    if device := asked_device(engine):
        return device == "cuda"
    needs_cuda = engine.name in PYTHON_SERVERS and installed_wheels(engine.python).cuda
    return bool(needs_cuda) or any(node.gpus for node in nodes)


def _init(address: str) -> None:
    for name, value in _RAY_VARIABLES.items():
        os.environ.setdefault(name, value)
    import ray

    if ray.is_initialized():  # by the program that called Onward
        return
    # Ray has no switch for this: it prints a dead node's log on standard output, which is for results.
    vars(ray._private.worker)["print_to_stdstream"] = lambda *_, **__: None
    own: dict[str, Any] = {"include_dashboard": False, "_node_ip_address": "127.0.0.1"}
    ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **(own if address == "local" else {}))


def _knock(address: str) -> None:
    """Ray itself would retry a wrong address for many minutes."""
    host, _, port = address.rpartition("://")[2].rpartition(":")
    if address in ("auto", "local"):
        return
    if not port.isdigit() or int(port) > 65535:
        raise _unreachable(address, "it is not HOST:PORT, auto or local")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _KNOCK_WAIT_S).close()
    except OSError as error:
        raise _unreachable(address, error.strerror or str(error)) from None


def _unreachable(address: str, cause: str) -> OnwardError:
    return OnwardError(
        f"Cannot join Ray at {address}: {cause.rstrip('.')}. Check the address with `ray status`."
    )

"""Where replicas run: on this machine or on a Ray cluster."""

from importlib.util import find_spec

from onward._pool.placement.interface import Placement
from onward._pool.placement.local import LocalPlacement
from onward._protocol.errors import OnwardError
from onward._protocol.settings import EngineSettings


def place(engine: EngineSettings) -> Placement:
    """Raises OnwardError if the replicas that are asked for cannot be had."""
    if engine.ray is None:
        return LocalPlacement(engine)
    from onward._pool.placement.cluster import RayPlacement

    return RayPlacement(engine)


def cluster_has_gpus(address: str) -> bool:
    """Joins the cluster. Raises OnwardError."""
    if find_spec("ray") is None:
        raise OnwardError("--ray needs a package that is missing. Run: pip install ray")
    from onward._pool.placement.cluster import join

    return any(node.gpus for node in join(address).nodes)

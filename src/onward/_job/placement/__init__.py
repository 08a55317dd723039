"""Where replicas run: on this machine or on a Ray cluster."""

from importlib.util import find_spec

from onward._doctor.tensor_parallel import can_choose_tp, with_chosen_tp
from onward._job.placement.interface import Placement
from onward._job.placement.local import LocalPlacement, local_gpus
from onward._records.errors import OnwardError
from onward._records.settings import EngineSettings, Settings


def place(engine: EngineSettings) -> Placement:
    """Raises OnwardError if the replicas that are asked for cannot be had."""
    if engine.ray is None:
        return LocalPlacement(engine)
    from onward._job.placement.cluster import RayPlacement

    return RayPlacement(engine)


def choose_tp(settings: Settings) -> tuple[Settings, str | None]:
    """With the tp that the model needs here, and the reason if that is above 1."""
    engine = settings.engine
    if not can_choose_tp(engine):
        return settings, None
    if engine.ray is None:
        gpus = local_gpus(engine)
        return with_chosen_tp(settings, gpus[: len(gpus) // (engine.replicas or 1)])
    from onward._job.placement.cluster import node_gpus

    return with_chosen_tp(settings, node_gpus(engine))


def cluster_has_gpus(address: str) -> bool:
    """Joins the cluster. Raises OnwardError."""
    if find_spec("ray") is None:
        raise OnwardError("--ray needs a package that is missing. Run: pip install ray")
    from onward._job.placement.cluster import join

    return any(node.gpus for node in join(address).nodes)

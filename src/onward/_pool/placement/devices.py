"""Which of this host's cards an engine would use."""

import re

from onward._diagnosis import causes, gpus
from onward._diagnosis.gpus import Survey
from onward._diagnosis.nvml import Gpu
from onward._engines.servers.catalog import PYTHON_SERVERS
from onward._engines.wheels import Wheels
from onward._protocol.incidents import Fault
from onward._protocol.remedies import Remedy
from onward._protocol.settings import EngineSettings


def asked_device(engine: EngineSettings) -> str | None:
    asked: list[str] = re.findall(r"--device[= ](cpu|cuda)", " ".join(engine.args))
    return asked[-1] if asked else None


def runs_on_gpus(engine: EngineSettings, found: Survey | None, wheels: Wheels) -> bool:
    if found is None or asked_device(engine) == "cpu":
        return False
    return engine.name in PYTHON_SERVERS or (wheels.cuda is not None and bool(found.visible()))


def runs_on_other_cards(engine: EngineSettings, wheels: Wheels) -> bool:
    """On a host whose cards are not NVIDIA's. The torch engine knows only those that torch calls `cuda`."""
    return asked_device(engine) != "cpu" and (engine.name in PYTHON_SERVERS or wheels.rocm)


def usable_gpus(engine: EngineSettings, found: Survey) -> list[Gpu]:
    listed = map(found.find, found.visible() if engine.gpus is None else engine.gpus)
    return [gpu for gpu in listed if gpu and not gpu.error]


def gpus_left(engine: EngineSettings, fault: Fault) -> tuple[str, ...] | None:
    """Without those that no longer answer, or else without the failed rank's.

    None if too few remain, or if the fault is no GPU's.
    """
    cause = causes.cause(fault.cause)
    if engine.ray or not cause or Remedy.BENCH_GPU not in cause.remedies:
        return None
    before, healthy = engine.gpus or tuple(gpus.visible_gpus()), gpus.healthy_gpus() or ()
    left = tuple(gpu for gpu in before if gpu in healthy)
    if left == before and fault.rank is not None:
        left = before[: fault.rank] + before[fault.rank + 1 :]
    return left if engine.tp <= len(left) < len(before) else None

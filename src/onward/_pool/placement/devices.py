"""Which of this host's cards an engine would use."""

import re

from onward._diagnosis.gpus import Survey
from onward._diagnosis.nvml import Gpu
from onward._engines.servers.catalog import PYTHON_SERVERS
from onward._engines.wheels import Wheels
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
    gpus = map(found.find, found.visible() if engine.gpus is None else engine.gpus)
    return [gpu for gpu in gpus if gpu and not gpu.error]

"""The environment variables that an engine starts with."""

import os
import signal
from pathlib import Path

from onward._engines import accelerators
from onward._protocol.remedies import Remedy
from onward._protocol.settings import EngineSettings
from onward._supervisor.leftovers import MARKER_VARIABLE, STACKS_VARIABLE

STACK_SIGNAL = signal.SIGRTMIN + 7  # one that no engine is known to use

_TELEMETRY_OFF = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
}
COMPILE_CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT")


def stacks_folder(scratch: Path) -> Path:
    return scratch / "stacks"


def engine_environment(
    engine: EngineSettings, own: dict[str, str], scratch: Path, marker: str
) -> dict[str, str]:
    """`own` is what the engine's recipe asks for."""
    variables = _TELEMETRY_OFF | dict(os.environ) | own
    for remedy in engine.remedies:
        variables |= _variables_for(remedy, scratch)
    if engine.gpus is not None:
        variables |= accelerators.variables_for(engine.gpus)
    python_path = [str(Path(__file__).with_name("preload")), variables.get("PYTHONPATH")]
    return variables | {
        MARKER_VARIABLE: marker,
        STACKS_VARIABLE: str(stacks_folder(scratch)),
        "ONWARD_STACK_SIGNAL": str(STACK_SIGNAL),
        "PYTHONPATH": os.pathsep.join(filter(None, python_path)),
        "PYTHONUNBUFFERED": "1",
        "SPT_NOENV": "1",  # or a rank that sets its title wipes the marker from /proc
    }


def _variables_for(remedy: Remedy, scratch: Path) -> dict[str, str]:
    if remedy is Remedy.PRIVATE_COMPILE_CACHE:
        return {name: str(scratch / name.lower()) for name in COMPILE_CACHES}
    return dict([remedy.variable]) if remedy.variable else {}

"""What a script asks of its engine, and how much of that the engine at hand can do."""

import dataclasses
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onward._diagnosis.gpus import visible_gpus
from onward._engines.accelerators import sees_gpu
from onward._engines.servers.catalog import GGUF_SERVERS, PYTHON_SERVERS, SERVERS
from onward._engines.servers.gguf import is_gguf
from onward._engines.servers.installs import find_package, find_python
from onward._protocol.errors import OnwardError, UsageError
from onward._protocol.options import Options

_PYTHON_ENGINES = ("auto", "torch", *PYTHON_SERVERS)  # those that may run a model's own code
_FOREIGN = "a server that Onward does not configure"
_OTHER_FORMATS = [
    "*.pth",
    "*.gguf",
    "*.onnx",
    "*.h5",
    "*.msgpack",
    "*.tflite",
    "*.ot",
]  # no engine reads them


@dataclass(frozen=True, kw_only=True)
class EngineArgs:
    model: str
    library: str  # the engine that the script or config was written for: vllm, lmdeploy, or empty for neither
    revision: str | None = None
    tp: int = 1
    dtype: str = "auto"
    max_model_len: int | None = None
    batch_limit: int | None = None  # the most sequences that run at once
    trust_remote_code: bool = False
    # The rest are flags of the library's own server. Elsewhere, tuning is left out and meaning is refused.
    tuning: Mapping[str, Any] = field(default_factory=dict)
    meaning: Mapping[str, Any] = field(default_factory=dict)
    unusable: Mapping[str, Any] = field(default_factory=dict)  # tuning that is passed on to no server


@dataclass(frozen=True)
class Translation:
    options: Options
    notice: str | None  # what was left out


def translate(asked: EngineArgs, given: Mapping[str, Any]) -> Translation:
    """`given` holds keywords of `Options`, which win over what the script asks for."""
    # The original takes only the GPUs that the script asks for, and others may be in use.
    replicas = None if "://" in given.get("engine", "") else 1
    options = Options(model=asked.model, **{"replicas": replicas, "tp": 1, **given})
    if options.engine == "auto" and not options.engine_command and _suits_library(asked, options):
        options = dataclasses.replace(options, engine=asked.library)
    engine = _FOREIGN if options.engine_command or "://" in str(options.engine) else str(options.engine)
    is_own = engine == asked.library
    if asked.meaning and not is_own:
        raise UsageError(
            f"{_listed(asked.meaning)} would change the answers, and works only with "
            f"ONWARD_ENGINE={asked.library}. Use that, or save the model as you want it in a folder."
        )
    general = _general(asked)
    applied = {name: value for name, value in general.items() if _applies(name, value, engine)}
    left_out = {name: value for name, value in general.items() if name not in applied}
    left_out |= {**({} if is_own else asked.tuning), **asked.unusable}
    args = ["--trust-remote-code"] if asked.trust_remote_code and engine in _PYTHON_ENGINES else []
    args += _flags({**asked.tuning, **asked.meaning}) if is_own else []
    if asked.batch_limit and (batch_flag := engine in SERVERS and SERVERS[engine].recipe.batch_flag):
        args.append(f"{batch_flag}={asked.batch_limit}")
    elif asked.batch_limit:
        applied["concurrency"] = asked.batch_limit
    options = dataclasses.replace(
        options,
        model=_at_revision(asked, engine),
        engine_arg=[*args, *(options.engine_arg or ())],
        **{name: value for name, value in applied.items() if name not in given},
    )
    return Translation(options, f"Not applied on this engine: {_listed(left_out)}." if left_out else None)


def _suits_library(asked: EngineArgs, options: Options) -> bool:
    """The packages are looked for in a child, where `onward exec` has redirected nothing."""
    python = None if options.engine_python is None else os.fspath(options.engine_python)
    if is_gguf(asked.model) or not (python or sees_gpu()):
        return False
    return bool(asked.library and find_package(find_python(python), asked.library))


def _at_revision(asked: EngineArgs, engine: str) -> str:
    """As a folder, which means the same to every engine."""
    if asked.revision in (None, "main") or engine == "sim" or Path(asked.model).exists():
        return asked.model
    if engine == _FOREIGN:
        raise UsageError(f"Onward cannot make your server use revision {asked.revision!r}. Leave it out.")
    from huggingface_hub import snapshot_download

    try:
        return str(snapshot_download(asked.model, revision=asked.revision, ignore_patterns=_OTHER_FORMATS))
    except Exception as error:  # of the hub, the network or the disk
        raise OnwardError(f"Cannot fetch revision {asked.revision!r} of {asked.model}: {error}") from error


def _general(asked: EngineArgs) -> dict[str, Any]:
    """The arguments that are options of every engine, where they are not the default."""
    defaults = EngineArgs(model=asked.model, library=asked.library)
    names = ("tp", "dtype", "max_model_len")
    return {name: getattr(asked, name) for name in names if getattr(asked, name) != getattr(defaults, name)}


def _applies(name: str, value: Any, engine: str) -> bool:
    if name == "tp":  # a script for eight GPUs should still run on a laptop
        return engine in PYTHON_SERVERS or (engine in ("auto", "torch") and len(visible_gpus()) >= value)
    return engine != _FOREIGN and not (name == "dtype" and engine in GGUF_SERVERS)


def _flags(settings: Mapping[str, Any]) -> list[str]:
    flags = []
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            flags.append(f"--{flag}={json.dumps(value) if isinstance(value, dict | list) else value}")
    return flags


def _listed(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in settings.items())

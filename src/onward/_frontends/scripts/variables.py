"""Engine flags as environment variables, which reach a script and the workers that it starts."""

import os
import shlex
from collections.abc import Mapping
from typing import Any

from onward._protocol.errors import UsageError
from onward._protocol.options import ENGINE_FLAGS

_SWITCHES = {"1": True, "true": True, "0": False, "false": False}


def options_from_environment() -> dict[str, Any]:
    options: dict[str, Any] = {}
    for flag in ENGINE_FLAGS:
        if not (text := os.environ.get(variable := _variable(flag.name))):
            continue
        try:
            if flag.kind is list:
                options[flag.name] = text if flag.name == "engine" else shlex.split(text)
            else:
                options[flag.name] = _SWITCHES[text.lower()] if flag.kind is bool else flag.kind(text)
        except (KeyError, ValueError) as error:
            cause = "it must be 1 or 0" if flag.kind is bool else error
            raise UsageError(f"{variable} cannot be read: {cause}.") from None
    return options


def as_variables(options: Mapping[str, Any]) -> dict[str, str]:
    return {
        _variable(name): shlex.join(value) if isinstance(value, list) else str(value)
        for name, value in options.items()
    }


def _variable(name: str) -> str:
    return "ONWARD_ENGINE_ARGS" if name == "engine_arg" else f"ONWARD_{name.upper()}"

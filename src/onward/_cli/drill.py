"""`onward drill`."""

from typing import Annotated

import typer
from typer import Option

from onward._cli import engine_flags
from onward._cli.exits import Exit

_SIM_FLAGS = ["--engine=sim", "--engine-arg=--token-s=0.02", "--engine-arg=--tokens=24"]


def drill(
    model: Annotated[str | None, Option(metavar="M", help="[default: none, on the sim engine]")] = None,
    engine: Annotated[str | None, Option(metavar="E", help="As for `onward run`.")] = None,
    engine_command: engine_flags.EngineCommand = None,
    engine_python: engine_flags.EnginePython = None,
    engine_arg: engine_flags.EngineArg = None,
    tp: Annotated[int | None, Option(metavar="N", help="[default: as in run; 2 on the sim engine]")] = None,
    dtype: engine_flags.Dtype = "auto",
    concurrency: Annotated[int, Option(metavar="N")] = 16,
    stall_timeout: Annotated[
        float | None, Option(metavar="S", help="[default: learned, at least 30]")
    ] = None,
) -> None:
    """Break a small job, and show that nothing was lost.

    Exits with 0 if the job came through every fault whole.
    """
    from onward._cli.drilling import run_drill
    from onward._protocol.errors import UsageError

    simulated = engine == "sim" or not (model or engine or engine_command)
    if not (simulated or model):
        raise UsageError("Name the model to drill with --model.")
    given = {
        "model": model or "sim",
        "engine": engine,
        "engine-command": engine_command,
        "engine-python": engine_python,
        "replicas": 1,
        "tp": tp or (2 if simulated else None),
        "dtype": None if dtype == "auto" else dtype,
        "concurrency": concurrency,
        "stall-timeout": stall_timeout,
    }
    flags = [f"--{name}={value}" for name, value in given.items() if value is not None]
    flags = (_SIM_FLAGS if simulated else []) + flags + [f"--engine-arg={arg}" for arg in engine_arg or ()]
    raise typer.Exit(Exit.OK if run_drill(flags) else Exit.FAILED)

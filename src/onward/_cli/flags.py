"""Gives a command flags from the one table of them."""

import inspect
from collections.abc import Callable
from dataclasses import MISSING
from typing import Annotated, Any, TypeVar

from typer import Option

from onward._protocol.options import Flag, flag

Command = TypeVar("Command", bound=Callable[..., None])


def with_flags(*flags: Flag) -> Callable[[Command], Command]:
    """The command takes them as `**flags`. One that was not typed is None."""

    def add(command: Command) -> Command:
        own = [
            each
            for each in inspect.signature(command).parameters.values()
            if each.kind is not each.VAR_KEYWORD
        ]
        added = list(map(_parameter, flags))
        command.__annotations__ |= {each.name: each.annotation for each in added}
        command.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        return command

    return add


def _parameter(declared: Flag) -> inspect.Parameter:
    names = [flag(declared.name), *["-o"] * (declared.name == "output")]
    if declared.kind is bool and declared.default is None:
        names = [f"--{declared.name}/--no-{declared.name}"]
    kind: Any = list[str] if declared.kind is list else declared.kind
    return inspect.Parameter(
        declared.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if declared.default is MISSING else None,
        annotation=Annotated[kind | None, Option(*names, metavar=declared.metavar, help=declared.help)],
    )

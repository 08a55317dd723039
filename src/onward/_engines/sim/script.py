"""What the simulator is told to do, through --engine-arg."""

import argparse
from dataclasses import dataclass, field, fields
from typing import NoReturn

from onward._protocol.errors import OnwardError


@dataclass(frozen=True)
class Script:
    start_s: float = 0.0  # sleep before starting
    token_s: float = 0.0  # sleep in each step
    tokens: int = 0  # pad each answer to this many words
    crash_after: int | None = None  # crash once this many requests have been answered, on every start
    crash_above: int | None = None  # crash when more rows than this are in flight
    corrupt_after: int | None = None  # write rubbish once this many rows have been answered, on every start
    crash_on: list[str] = field(default_factory=list)  # crash when a prompt holds this text
    hang_on: list[str] = field(default_factory=list)  # the last rank hangs, and the others wait for it
    stick_on: list[str] = field(default_factory=list)  # that row alone never moves
    corrupt_on: list[str] = field(default_factory=list)  # write rubbish from then on


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        flags = ", ".join(_flag(option.name) for option in fields(Script))
        raise OnwardError(f"The sim engine's --engine-arg is wrong: {message}. It takes {flags}.")


def parse_script(args: tuple[str, ...]) -> Script:
    parser = _Parser(add_help=False, argument_default=argparse.SUPPRESS, allow_abbrev=False)
    for option in fields(Script):
        if option.name.endswith("_on"):
            parser.add_argument(_flag(option.name), action="append")
        else:
            parser.add_argument(_flag(option.name), type=float if option.name.endswith("_s") else int)
    return Script(**vars(parser.parse_args(args)))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")

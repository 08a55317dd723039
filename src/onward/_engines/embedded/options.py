"""The embedded engine's own flags, which arrive through --engine-arg."""

import argparse
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn

from onward._protocol.errors import OnwardError

_DTYPES = ("auto", "float32", "bfloat16", "float16")
_DTYPE_ALIASES = {
    "fp32": "float32",
    "float": "float32",
    "bf16": "bfloat16",
    "fp16": "float16",
    "half": "float16",
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """None leaves the choice to the engine."""

    device: str | None = None
    kv_cache_gb: float | None = None  # on each rank
    step_tokens: int | None = None
    threads: int | None = None  # on each rank
    plain: bool = False
    stock_operators: bool = False
    past_context: bool = False
    trust_remote_code: bool = False


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        flags = " ".join(self.format_usage().split()[2:])
        raise OnwardError(f"Wrong --engine-arg: {message}. The torch engine takes {flags}.")


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise ValueError(text)
        return value

    return positive


def parse_options(args: Sequence[str]) -> Options:
    parser = _Parser(prog="torch", add_help=False, allow_abbrev=False)
    parser.add_argument("--device", choices=("cpu", "cuda"))
    parser.add_argument("--kv-cache-gb", type=_positive(float), metavar="GB")
    parser.add_argument("--step-tokens", type=_positive(int), metavar="N")
    parser.add_argument("--threads", type=_positive(int), metavar="N")
    parser.add_argument("--plain", action="store_true")
    parser.add_argument("--stock-operators", action="store_true")
    parser.add_argument("--past-context", action="store_true")
    parser.add_argument("--trust-remote-code", action="store_true")
    return Options(**vars(parser.parse_args([word for arg in args for word in arg.split()])))


def parse_dtype(name: str) -> str:
    """Return `auto` or torch's name for the type."""
    if (dtype := _DTYPE_ALIASES.get(name, name)) not in _DTYPES:
        raise OnwardError(f"The torch engine has no --dtype {name}. Use one of {', '.join(_DTYPES)}.")
    return dtype

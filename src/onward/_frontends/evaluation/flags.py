"""OpenCompass's command line and Onward's additions. It is argparse's, since `--datasets a b` needs that."""

import argparse
from dataclasses import dataclass
from typing import Any, NoReturn

from onward._protocol import options
from onward._protocol.errors import UsageError
from onward._protocol.options import ENGINE_FLAGS, flag

_MANY, _ONE, _SWITCH = {"nargs": "+"}, dict[str, Any](), {"action": "store_true", "default": None}
_NUMBER = {"type": int, "metavar": "N"}
_PAIRS = {"nargs": "+", "metavar": "K=V"}

# Handed to OpenCompass as they are.
_PASSED_ON: dict[str, dict[str, Any]] = {
    "--models": _MANY | {"metavar": "NAME", "help": "Model configs."},
    "--datasets": _MANY | {"metavar": "NAME", "help": "Benchmark configs, such as mmlu_ppl."},
    "--summarizer": {"metavar": "NAME", "help": "Such as leaderboard."},
    "--config-dir": {"metavar": "DIR", "help": "Your own models/, datasets/ and summarizers/."},
    "--hf-path": {"metavar": "MODEL", "help": "A model, in place of --models."},
    "--hf-type": {"choices": ["base", "chat"], "help": "Perplexity needs base. [default: chat]"},
    "--hf-num-gpus": _NUMBER,
    "--tokenizer-path": {"metavar": "PATH"},
    "--peft-path": {"metavar": "PATH"},
    "--model-kwargs": _PAIRS,
    "--tokenizer-kwargs": _PAIRS,
    "--peft-kwargs": _PAIRS,
    "--generation-kwargs": _PAIRS,
    "--max-seq-len": _NUMBER | {"help": "Cut prompts to this many tokens, for every model."},
    "--max-out-len": _NUMBER,
    "--min-out-len": _NUMBER,
    "--pad-token-id": _NUMBER,
    "--stop-words": _MANY | {"metavar": "WORD"},
    "--custom-dataset-path": {"metavar": "FILE"},
    "--custom-dataset-meta-path": {"metavar": "FILE"},
    "--custom-dataset-data-type": {"choices": ["mcq", "qa"]},
    "--custom-dataset-infer-method": {"choices": ["gen", "ppl"]},
    "--dataset-num-runs": _NUMBER,
    "--dump-eval-details": {"nargs": "?", "const": "True", "metavar": "False"},
    "--dump-extract-rate": _SWITCH,
    "--dump-res-length": _SWITCH,
}
# These tune OpenCompass's runner, which Onward replaces.
_WITHOUT_EFFECT: dict[str, dict[str, Any]] = {
    "--batch-size": _ONE,
    "--max-num-workers": _ONE,
    "--max-workers-per-gpu": _ONE,
    "--max-partition-size": _ONE,
    "--retry": _ONE,
    "--debug": _SWITCH,
    "--config-verbose": _SWITCH,
    "--no-batch-padding": _SWITCH,
}
_BY_KIND: dict[type, dict[str, Any]] = {
    list: {"action": "append"},
    bool: {"action": argparse.BooleanOptionalAction},
}
_OF_THE_JOB = {
    flag(each.name): _BY_KIND.get(each.kind, {"type": each.kind})
    | {"help": each.help}
    | ({"metavar": each.metavar} if each.metavar else {})
    for each in ENGINE_FLAGS
} | {"--retry-failed": _SWITCH}
_ADVICE = {
    "--slurm": "Run `onward eval` inside the allocation, or give --ray.",
    "--dlc": "Run `onward eval` inside the DLC job, or give --ray.",
    "--num-gpus": "It is now --hf-num-gpus.",
}


@dataclass(frozen=True)
class Flags:
    for_opencompass: list[str]
    job: dict[str, Any]  # keywords of `Options`
    without_effect: list[str]
    work_dir: str | None
    reuse: str | None
    mode: str
    lark: bool
    notify: str | None
    limit: int | None
    max_seq_len: int | None
    dry_run: bool
    opencompass_python: str | None


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}. See `onward eval --help`.")


def parse_flags(argv: list[str]) -> Flags:
    """Raises UsageError."""
    parser = _parser()
    given, unknown = parser.parse_known_args(argv)
    if unknown:
        name = unknown[0].partition("=")[0]
        raise UsageError(f"`onward eval` has no {name}. {_ADVICE.get(name, 'See `onward eval --help`.')}")
    _check(given)
    job = options.given({_attribute(name): value for name, value in _given(given, _OF_THE_JOB).items()})
    words = [word for name, value in _given(given, _PASSED_ON).items() for word in _words(name, value)]
    return Flags(
        for_opencompass=[given.config, *words] if given.config else words,
        job=({"engine": given.accelerator} if given.accelerator else {}) | job,
        without_effect=list(_given(given, _WITHOUT_EFFECT)),
        **{name: getattr(given, name) for name in list(Flags.__dataclass_fields__)[3:]},
    )


def usage() -> str:
    return _parser().format_help()


def _parser() -> _Parser:
    parser = _Parser(
        prog="onward eval",
        usage="%(prog)s [CONFIG] [--models NAME ... | --hf-path MODEL] [--datasets NAME ...] [FLAG ...]",
        description="Run OpenCompass's benchmarks as one Onward job for each model.",
        epilog="Exits with 0 if every row was scored, 3 if a benchmark or a row was not, "
        "75 if interrupted, and 1 if it cannot proceed.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("config", nargs="?", metavar="CONFIG", help="A Python config, in place of --models and --datasets.")
    add("-w", "--work-dir", metavar="DIR", help="[default: outputs/default]")
    add("-r", "--reuse", nargs="?", const="latest", metavar="STAMP", help="Resume that run, or the last.")
    add("-m", "--mode", choices=["all", "infer", "eval", "viz"], default="all", help="Only this stage.")
    add("-l", "--lark", action="store_true", help="Post to the config's lark_bot_url.")
    add("-a", "--accelerator", choices=["vllm", "lmdeploy"], help="The same as --engine.")
    add("--notify", metavar="URL", help="Post to this webhook: Lark, Slack or plain JSON.")
    add("--limit", type=int, metavar="N", help="Only the first N rows of each benchmark.")
    add("--dry-run", action="store_true", help="Prepare everything, and start no engine.")
    add("--opencompass-python", metavar="PATH", help="[default: an environment built on first use]")
    for title, flags in (("as in OpenCompass", _PASSED_ON), ("as in `onward run`", _OF_THE_JOB)):
        group = parser.add_argument_group(title)
        for name, settings in flags.items():
            group.add_argument(name, **settings)
    for name, settings in _WITHOUT_EFFECT.items():
        add(name, **settings, help=argparse.SUPPRESS)
    return parser


def _check(given: argparse.Namespace) -> None:
    if not given.config and not (given.datasets or given.custom_dataset_path):
        raise UsageError("Name the benchmarks with --datasets, or give a config file.")
    if not given.config and not (given.models or given.hf_path):
        raise UsageError("Name the model with --models or --hf-path, or give a config file.")
    if given.mode in ("eval", "viz") and not given.reuse:
        raise UsageError(f"-m {given.mode} works on an earlier run. Add -r.")
    for name in ("--limit", "--max-seq-len", "--max-out-len"):
        if (value := getattr(given, _attribute(name))) is not None and value < 1:
            raise UsageError(f"{name} must be a number above 0, not {value}.")


def _given(given: argparse.Namespace, flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name in flags if (value := getattr(given, _attribute(name))) is not None}


def _words(name: str, value: Any) -> list[str]:
    return [name] if value is True else [name, *value] if isinstance(value, list) else [f"{name}={value}"]


def _attribute(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")

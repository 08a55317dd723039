"""The evaluation's config, read as OpenCompass's command line reads it."""

import sys
from typing import Any

import opencompass
from mmengine.config import Config, ConfigDict

from . import downloads, local_copies
from .errors import UnusableError, describe
from .rows import Json

# Each loader imports these by name, so they are replaced before any loader is imported.
downloads.install()
local_copies.install()

from opencompass.cli.main import parse_args  # noqa: E402
from opencompass.utils import dataset_abbr_from_cfg, model_abbr_from_cfg  # noqa: E402
from opencompass.utils.run import get_config_from_arg  # noqa: E402


class _Current:
    arguments: Any
    config: Any
    benchmarks: list[list[Any]]  # of each model


current = _Current()


def is_importable() -> bool:
    """Tells a broken environment from a broken config."""
    return True


def read(argv: list[str]) -> Json:
    sys.argv = ["opencompass", *argv]
    current.arguments = arguments = parse_args()
    try:
        current.config = config = get_config_from_arg(arguments)
    except Exception as error:
        raise UnusableError(_why_unreadable(error, arguments.config)) from error
    for key in ("models", "datasets"):
        if not config.get(key):
            raise UnusableError(f"The config has no `{key}`. It needs a list of that name.")
    if config.get("judge_models") or config.get("attack"):
        raise UnusableError(
            "Subjective and prompt-attack evaluations have stages that only OpenCompass runs."
        )
    return {
        "version": opencompass.__version__,
        "work_dir": config.get("work_dir"),
        "lark_url": config.pop("lark_bot_url", None),  # a secret, so it is left out of the saved config
    }


def settle(folder: str, saved_as: str, max_seq_len: int | None) -> list[Json]:
    """Save the config and read it back, as OpenCompass does: `version` in its summary hashes that form."""
    current.config["work_dir"] = folder
    for each in current.config["models"] if max_seq_len else ():
        each["max_seq_len"] = max_seq_len
    current.config.dump(saved_as)
    current.config = config = Config.fromfile(saved_as, format_python_code=False)
    pairings = config.get("model_dataset_combinations") or [config]
    current.benchmarks, listing = [], []
    for name in map(model_abbr_from_cfg, config["models"]):
        own = (each for each in pairings if name in map(model_abbr_from_cfg, each["models"]))
        by_name: dict[str, Any] = {}
        for dataset in (dataset for pairing in own for dataset in pairing["datasets"]):
            by_name.setdefault(dataset_abbr_from_cfg(dataset), dataset)
        current.benchmarks.append(list(by_name.values()))
        listing.append({"name": name, "benchmarks": list(by_name)})
    return listing


def model(number: int) -> Any:
    return current.config["models"][number]


def task(number: int, dataset: Any, work_dir: str) -> Any:
    details = {"dump_details": current.arguments.dump_eval_details}
    details["cal_extract_rate"] = current.arguments.dump_extract_rate
    return ConfigDict(
        models=[model(number)],
        datasets=[[dataset]],
        work_dir=work_dir,
        eval={"runner": {"task": details}},
        dump_res_length=current.arguments.dump_res_length,
    )


def _why_unreadable(error: Exception, file: str | None) -> str:
    if "Not matched patterns" in str(error):
        names = [line.strip("| ") for line in str(error).splitlines() if line.startswith("| ")][1:]
        return (
            f"There is no config named {', '.join(names)}. A name is a file's, without .py, in OpenCompass "
            "or under models/, datasets/ or summarizers/ in --config-dir."
        )
    if isinstance(error, SyntaxError):
        return f"{file or error.filename} line {error.lineno}: {error.msg}."
    return f"Cannot read {file or 'the configs'}: {describe(error)}"

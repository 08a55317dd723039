"""OpenCompass's downloads of data, made safe for several forks at once, and tried only once."""

import contextlib
import fcntl
import os
import sys
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import opencompass.utils
from opencompass.utils import datasets as locating
from opencompass.utils.datasets_info import DATASETS_URL

from .errors import UnusableError, describe

_CORE_ARCHIVE = "https://github.com/open-compass/opencompass/releases/download/0.2.2.rc1/OpenCompassData-core-20240207.zip"
_OFFLINE_VARIABLES = ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE")
_WAIT_S = 0.005

_own_get_data_path = locating.get_data_path
_own_download = locating.download_and_extract_archive


def install() -> None:
    opencompass.utils.get_data_path = locating.get_data_path = _get_data_path
    locating.download_and_extract_archive = _download


def data_folder() -> Path:
    return Path(os.environ.get("COMPASS_DATA_CACHE", "")) / "data"


def how_to_get(path: str) -> str:
    archives = [source["url"] for name, source in DATASETS_URL.items() if name in path]
    return (
        f"Unpack {archives[-1]} in {data_folder()}/"
        if archives
        else f"Most benchmarks are in {_CORE_ARCHIVE}: unpack it here"
    ) + ", or set COMPASS_DATA_CACHE to the folder that holds data/."


def _get_data_path(dataset_id: str, *arguments: Any, **keywords: Any) -> Any:
    with _one_at_a_time():  # or one fork would read what another is still unpacking
        try:
            return _own_get_data_path(dataset_id, *arguments, **keywords)
        except (AssertionError, OSError, RuntimeError) as error:
            path = os.path.normpath(locating.DATASETS_MAPPING.get(dataset_id, {}).get("local") or dataset_id)
            print(f"No download for {path}: {describe(error)}")
            where = os.path.join(os.environ.get("COMPASS_DATA_CACHE", ""), path)  # noqa: PTH118
            raise UnusableError(f"{where} is missing, and was not downloaded. {how_to_get(path)}") from error


def _download(url: str, **keywords: Any) -> None:
    if any(os.environ.get(name, "").lower() in ("1", "true", "yes", "on") for name in _OFFLINE_VARIABLES):
        raise OSError("offline mode is on")
    tried = _scratch() / f"tried-{zlib.crc32(url.encode())}"
    tried.touch(exist_ok=False)  # 57 subjects must not each wait for the same dead host
    _own_download(url=url, **keywords)


@contextlib.contextmanager
def _one_at_a_time() -> Iterator[None]:
    """The holder has a watchdog. Those who wait redraw a line, which their own takes for progress."""
    with (_scratch() / "data.lock").open("a") as lock:
        said_at = time.monotonic()
        while _is_taken(lock.fileno()):
            time.sleep(_WAIT_S)
            if time.monotonic() - said_at > 0.5:
                said_at = time.monotonic()
                print("\rWaiting for another benchmark's download", end="", file=sys.stderr)
        yield


def _is_taken(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _scratch() -> Path:
    return Path(os.environ["ONWARD_EVAL_SCRATCH"])

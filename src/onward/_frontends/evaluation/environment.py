"""OpenCompass's own Python environment, since its pins clash with those of Onward and the engines."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
import zlib
from pathlib import Path

from onward._engines.accelerators import sees_gpu
from onward._frontends.evaluation.locking import try_lock
from onward._frontends.evaluation.watch import TICK_S, Watch, last_words
from onward._protocol.errors import OnwardError, UsageError
from onward._protocol.paths import expand_home
from onward._supervisor import linux
from onward._views.progress import say

VERSION = "0.5.4"
_TORCH = "torch==2.13.0"
_PACKAGES = (
    f"opencompass=={VERSION}",
    "pyarrow<21",  # later ones need NumPy 2, which OpenCompass forbids
    "transformers<5",  # 5 lacks `batch_encode_plus`
    "sentence_transformers<6",
    "datasets<4",  # 4 runs no loading scripts, which several of the hub's benchmarks need
    "faiss-cpu",  # for the TopK and MDL retrievers
    "sentencepiece",
)
_CPU_TORCH_SOURCES = (
    [f"{_TORCH}+cpu"],  # a local wheel or mirror
    [_TORCH, "--index-url", "https://download.pytorch.org/whl/cpu", "--retries", "1"],
)
_NEWEST_PYTHON = (3, 12)  # the last that NumPy 1 has wheels for
_QUIET_LIMIT_S = 600.0  # longer than pip's own retries, whose message says more
_OTHERS_BUILD_LIMIT_S = 3600.0
RECIPE = f"pip install {shlex.join([_TORCH, *_PACKAGES])}"
_BY_HAND = f"Or make an environment with `{RECIPE}`, and give its Python as --opencompass-python."


def opencompass_python(given: str | None) -> str:
    """Builds the environment on first use. Raises OnwardError."""
    if given is not None:
        path = Path(expand_home(given))
        if found := shutil.which(path / "bin" / "python" if path.is_dir() else path):
            return str(Path(found).absolute())
        raise UsageError(f"--opencompass-python {given} is neither a Python nor an environment's folder.")
    has_gpu = sees_gpu()  # only retrievers use it, and torch's CUDA build is gigabytes larger
    cache = Path(expand_home(os.environ.get("XDG_CACHE_HOME") or "~/.cache")) / "onward"
    recipe = zlib.crc32(f"{RECIPE} {has_gpu} {sys.version_info[:2]}".encode())
    folder = cache / f"opencompass-{VERSION}-{recipe:08x}"
    try:
        _build_once(folder, has_gpu)
    except OSError as error:
        advice = "Set XDG_CACHE_HOME to a folder with room."
        raise OnwardError(f"Cannot build {folder}: {error.strerror}. {advice} {_BY_HAND}") from error
    return str(folder / "bin" / "python")


def _build_once(folder: Path, has_gpu: bool) -> None:
    deadline, told = time.monotonic() + _OTHERS_BUILD_LIMIT_S, False
    while not _is_built(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with try_lock(folder / "lock") as held:
            if held and not _is_built(folder):
                _build(folder, has_gpu)
        if not held:
            if time.monotonic() > deadline:
                raise OnwardError(f"Another process has been building {folder} for an hour. {_BY_HAND}")
            if not told:
                told = True
                say(f"Waiting for another process, which is building {folder}.")
            time.sleep(1)


def _is_built(folder: Path) -> bool:
    return (folder / "built").exists() and (folder / "bin" / "python").exists()


def _build(folder: Path, has_gpu: bool) -> None:
    log, python = folder / "build.log", _base_python()
    say(f"Installing OpenCompass {VERSION} in {folder}. This happens once, and takes a few minutes.")
    log.write_text("")
    pip = [str(folder / "bin" / "python"), "-m", "pip", "install", "--no-compile", "--no-input"]
    trouble = _run([python, "-m", "venv", str(folder)], log)
    for source in () if trouble or has_gpu else _CPU_TORCH_SOURCES:
        if not _run([*pip, *source], log):
            break
    if trouble := trouble or _run([*pip, _TORCH, *_PACKAGES], log):
        raise OnwardError(f"The install {trouble}\nSee {log}, and run this command again. {_BY_HAND}")
    (folder / "built").touch()


def _base_python() -> str:
    if sys.version_info[:2] <= _NEWEST_PYTHON:
        return sys.executable
    if found := next(filter(None, map(shutil.which, ("python3.12", "python3.11", "python3.10"))), None):
        return found
    raise OnwardError(f"OpenCompass {VERSION} needs Python 3.10 to 3.12. Put one on PATH. {_BY_HAND}")


def _run(command: list[str], log: Path) -> str | None:
    """What went wrong, if anything did."""
    with log.open("ab") as output:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=child_variables(),
            preexec_fn=lambda: linux.on_parent_death(signal.SIGKILL),
        )
    watch = Watch(process.pid, log, _QUIET_LIMIT_S)
    try:
        while not (hang := watch.hang()):
            with contextlib.suppress(subprocess.TimeoutExpired):
                return f"failed: {last_words(log)}" if process.wait(TICK_S) else None
        return f"{hang}."
    finally:
        watch.end()
        process.poll()


def child_variables() -> dict[str, str]:
    """Nothing is compiled at the install, so bytecode must be kept for the second start to be quick."""
    return {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}

"""Runs in the engine's own environment, which need not have Onward: `python trial.py STEP ARG...`.

Each fact is printed as soon as it is known, since the next line may crash or hang.
"""

from __future__ import annotations

import sys

if __name__ == "__main__":
    sys.path[:] = [folder for folder in sys.path if not __file__.startswith(f"{folder}/trial.")]

import ctypes
import importlib
import importlib.metadata
import importlib.util
import json
import os
import shutil
import sysconfig
from pathlib import Path

MARK = "onward-trial "


def tell(**facts: object) -> None:
    print(f"\n{MARK}{json.dumps(facts)}", flush=True)


def packages(*names: str) -> None:
    tell(installed={name: _version(name) for name in names if importlib.util.find_spec(name)})
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    tell(compiler=bool(compiler), headers=Path(sysconfig.get_paths()["include"], "Python.h").exists())


def engine(module: str, model_type: str) -> None:
    importlib.import_module(module)
    if model_type and importlib.util.find_spec("transformers"):
        known = importlib.import_module("transformers.models.auto.configuration_auto").CONFIG_MAPPING_NAMES
        tell(knows_model=model_type in known)


def product(device: str) -> None:
    import torch

    gpus = torch.cuda.device_count() if device == "cuda" else 0
    tell(torch=str(torch.__version__), gpus=[torch.cuda.get_device_name(index) for index in range(gpus)])
    for where in [f"cuda:{index}" for index in range(gpus)] or [device]:
        ones = torch.ones(256, 256, device=where, dtype=torch.float16 if gpus else torch.float32)
        _tell_cublas()
        # With a bias the product goes through cuBLASLt, as a model's layers do.
        tell(right=bool((torch.nn.functional.linear(ones, ones, ones[0]) == 257).all()))
    _tell_cublas()


def all_reduce(device: str, store: str, rank: str, ranks: str) -> None:
    import torch
    import torch.distributed as dist

    if device == "cuda":
        torch.cuda.set_device(int(rank))
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{store}", rank=int(rank), world_size=int(ranks))
    ones = torch.ones(1 << 20, device=device)
    dist.all_reduce(ones)
    tell(right=bool((ones == int(ranks)).all()))
    dist.destroy_process_group()


def _tell_cublas() -> None:
    """The library that is mapped, which LD_LIBRARY_PATH can make another than the one installed."""
    mapped = (line.split(None, 5)[-1] for line in Path("/proc/self/maps").read_text().splitlines())
    if path := next((path for path in mapped if "libcublasLt.so" in path), None):
        library, parts = ctypes.CDLL(path), [ctypes.c_int() for _ in ("major", "minor", "patch")]
        for kind, part in enumerate(parts):
            library.cublasLtGetProperty(kind, ctypes.byref(part))
        tell(cublas_path=path, cublas=[part.value for part in parts])


def _version(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return "(no version)"


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    os._exit(0)  # an orderly exit takes a second

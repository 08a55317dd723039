"""Finds weights that are cut off or were never fetched, from the first bytes of each file."""

import json
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod
from pathlib import Path

from onward._engines.model_files import MODEL, weight_files
from onward._engines.servers.gguf import is_gguf

_LFS_POINTER = b"version https://git-lfs"
_LARGEST_HEADER_BYTES = 100_000_000  # the safetensors format's own limit
_FLOAT_BYTES = {"F16": 2, "BF16": 2, "F32": 4}
_FORMATS = (  # in the order in which engines prefer them
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
)


class _DamagedError(Exception):
    pass


@dataclass
class Weights:
    files: int = 0
    stored_bytes: int = 0
    floats: int = 0  # numbers whose size in memory depends on the dtype
    float_bytes: int = 0
    shapes: dict[str, list[int]] = field(default_factory=dict)
    damage: dict[Path, str] = field(default_factory=dict)

    def loaded_bytes(self, bytes_per_float: int) -> int:
        return self.stored_bytes - self.float_bytes + self.floats * bytes_per_float


def read_weights(model: Path) -> Weights:
    """`model` is a folder, or one GGUF file."""
    weights = Weights()
    for path in [model] if model.is_file() else _weight_files(model):
        try:
            _read_file(path, weights)
        except _DamagedError as error:
            weights.damage[path] = str(error)
        except OSError as error:
            weights.damage[path] = f"cannot be read ({error.strerror})"
    return weights


def _weight_files(folder: Path) -> Iterator[Path]:
    """Only those that an engine loads: clones often leave a second format as pointers, on purpose."""
    first = next((folder / name for name in _FORMATS if (folder / name).exists()), None)
    if first is None:
        yield from (
            folder / name for name in weight_files(sorted(path.name for path in folder.glob("*")), MODEL)
        )
    elif first.suffix != ".json":
        yield first
    else:
        try:
            names = set(json.loads(first.read_bytes())["weight_map"].values())
            yield from sorted(folder / name for name in names)
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            yield first


def _read_file(path: Path, weights: Weights) -> None:
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(len(_LFS_POINTER))
        if start == _LFS_POINTER:
            raise _DamagedError("is a Git LFS pointer")
        if not start:
            raise _DamagedError("is empty")
        if path.suffix == ".json":
            raise _DamagedError("does not list the shards")
        if path.suffix == ".safetensors":
            header_bytes = int.from_bytes(start[:8], "little")
            if header_bytes > min(size - 8, _LARGEST_HEADER_BYTES):
                raise _DamagedError("has no whole safetensors header")
            file.seek(8)
            _add_tensors(file.read(header_bytes), size, weights)
        elif start.startswith(b"PK") and not zipfile.is_zipfile(file):
            raise _DamagedError("is cut off")
        elif is_gguf(path.name) and not start.startswith(b"GGUF"):
            raise _DamagedError("is not a GGUF file")
    weights.files += 1
    weights.stored_bytes += size


def _add_tensors(header: bytes, size: int, weights: Weights) -> None:
    try:
        tensors = {name: entry for name, entry in json.loads(header).items() if name != "__metadata__"}
        whole = 8 + len(header) + max((tensor["data_offsets"][1] for tensor in tensors.values()), default=0)
        for name, tensor in tensors.items():
            weights.shapes[name] = tensor["shape"]
            if width := _FLOAT_BYTES.get(tensor["dtype"]):
                weights.floats += prod(tensor["shape"])
                weights.float_bytes += prod(tensor["shape"]) * width
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise _DamagedError("has a damaged header") from error
    if size < whole:
        raise _DamagedError(f"is cut off: it has {size:,} of {whole:,} bytes")

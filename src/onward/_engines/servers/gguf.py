"""llama.cpp's model files: their metadata, and a digest of them."""

import hashlib
import mmap
import re
import struct
from pathlib import Path
from typing import Any

from onward._protocol.errors import OnwardError

_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING = 8
_ARRAY = 9
_SHARD = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")

# Digests are stored in job folders, so these can never change.
_HEAD_BYTES = 16 << 20  # holds the tokenizer and the chat template
_SAMPLES = 512
_SAMPLE_BYTES = 4096


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def read_metadata(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            magic, _version, _tensors, entries = struct.unpack("<4sIQQ", data.read(24))
            if magic != b"GGUF":
                raise ValueError("no magic number")
            return {_value(data, _STRING): _value(data, _value(data, 4)) for _ in range(entries)}
    except OSError as error:
        raise _unreadable(path, error) from None
    except (ValueError, KeyError, OverflowError, RecursionError, struct.error):
        raise OnwardError(f"{path} is not a whole GGUF file. Download or convert it again.") from None


def digest(path: Path) -> str:
    hashed = hashlib.sha256()
    for shard in _shards(path):
        try:
            size = shard.stat().st_size
            with shard.open("rb") as file:
                hashed.update(b"%d:" % size + file.read(_HEAD_BYTES))
                for offset in range(_HEAD_BYTES, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                    file.seek(offset)
                    hashed.update(file.read(_SAMPLE_BYTES))
        except OSError as error:
            raise _unreadable(shard, error) from None
    return hashed.hexdigest()[:40]


def _shards(path: Path) -> list[Path]:
    if not (split := _SHARD.search(path.name)):
        return [path]
    stem, count = path.name[: split.start()], split[1]
    return [path.with_name(f"{stem}-{number + 1:05}-of-{count}.gguf") for number in range(int(count))]


def _value(data: mmap.mmap, kind: int) -> Any:
    if kind == _STRING:
        (size,) = struct.unpack("<Q", data.read(8))
        return data.read(size).decode(errors="replace")
    if kind == _ARRAY:
        kind, count = struct.unpack("<IQ", data.read(12))
        if kind in _SCALARS:
            return _scalars(data, kind, count)
        return [_value(data, kind) for _ in range(count)]
    return _scalars(data, kind, 1)[0]


def _scalars(data: mmap.mmap, kind: int, count: int) -> tuple[Any, ...]:
    layout = f"<{count}{_SCALARS[kind]}"
    return struct.unpack(layout, data.read(struct.calcsize(layout)))


def _unreadable(path: Path, error: OSError) -> OnwardError:
    return OnwardError(f"Cannot read {path}: {error.strerror}. A GGUF model must be a file on this machine.")

"""Files' names: how they are read and shown, and which format they stand for."""

from enum import Enum
from pathlib import Path


class Format(Enum):
    JSONL = "jsonl"
    JSON = "json"
    CSV = "csv"
    TSV = "tsv"
    PARQUET = "parquet"
    TEXT = "txt"


_BY_SUFFIX = {f".{kind.value}": kind for kind in Format} | {".ndjson": Format.JSONL, ".text": Format.TEXT}
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd")

KNOWN_TYPES = ".jsonl, .json, .csv, .tsv, .parquet or .txt, also with .gz or .zst"


def format_of(path: Path) -> Format | None:
    """Compression is told from the first bytes instead."""
    if path.suffix.lower() in _COMPRESSED:
        path = path.with_suffix("")
    return _BY_SUFFIX.get(path.suffix.lower())


def short_name(path: Path) -> str:
    """The path as messages show it: from the working folder if it is in there, and valid Unicode."""
    try:
        path = path.relative_to(Path.cwd())
    except (ValueError, OSError):
        path = path.absolute()
    return str(path).encode(errors="surrogateescape").decode(errors="replace")

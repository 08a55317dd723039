"""Tells whether the files at a path have changed, whatever engine reads them."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from onward._engines.model_files import inspect_adapter, sample_of
from onward._protocol.errors import OnwardError
from onward._protocol.paths import expand_home


class FolderDigests:
    """For a script, which may train a model between two calls. It looks at the files' times on each use."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[object, str]] = {}

    def of(self, name: str, inspect: Callable[[str], str]) -> str:
        if (files := _files_at(name)) is None:
            return name
        stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        if name not in self._known or self._known[name][0] != stamps:
            try:
                digest = inspect(name)
            except OnwardError:  # not a layout that Onward knows, so any change counts
                digest = hashlib.sha256(repr(stamps).encode()).hexdigest()
            self._known[name] = stamps, digest
        return self._known[name][1]


def adapter_digest(name: str) -> str | None:
    """By content alone, so that a copy has the same. None if it is no path, or cannot be read."""
    try:
        if (files := _files_at(name)) is None:
            return None
        try:
            return inspect_adapter(name)
        except OnwardError:
            return hashlib.sha256(b"".join(map(sample_of, files))).hexdigest()
    except OSError:
        return None


def _files_at(name: str) -> list[Path] | None:
    path = Path(expand_home(name))
    if not os.path.exists(path):  # noqa: PTH110 - pathlib's raises on a name that is too long
        return None
    return sorted(file for file in (path.iterdir() if path.is_dir() else [path]) if file.is_file())

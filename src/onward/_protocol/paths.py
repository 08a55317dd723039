"""Paths as users type them."""

import os


def expand_home(name: str | os.PathLike[str]) -> str:
    """As a shell does, it leaves `~nobody` as it is. pathlib's raises."""
    try:
        return os.path.expanduser(name)  # noqa: PTH111
    except ValueError:  # a user's name with a NUL in it
        return os.fspath(name)

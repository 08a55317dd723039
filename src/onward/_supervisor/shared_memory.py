"""Finds the files in /dev/shm that an engine made, which a killed engine cannot remove for itself."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

import psutil

from onward._supervisor.linux import read_proc

_FOLDER = Path("/dev/shm")
_NOTE = "shared-memory"


class SharedMemory:
    """A file is the engine's if it is new since the start, and one of its processes has had it open."""

    def __init__(self, scratch: Path) -> None:
        self._note = scratch / _NOTE
        self._known = set(_listing())

    def unclaimed(self) -> set[tuple[str, int]]:
        return set(_listing()) - self._known

    def claim(self, files: set[tuple[str, int]], pids: Iterable[int]) -> None:
        """Noted on disk, so that whoever cleans up can do so even if the supervisor is killed."""
        held = _inodes_held_by(pids)
        if ours := {(name, inode) for name, inode in files if inode in held}:
            self._known |= ours
            with contextlib.suppress(OSError), self._note.open("a") as note:
                note.writelines(f"{inode}\n" for _, inode in ours)


def remove_noted(scratch: Path) -> None:
    """Call once the engine is dead. A file that any live process still uses is left alone."""
    try:
        noted = set(map(int, (scratch / _NOTE).read_text().split()))
    except OSError:
        return
    if left := [(name, inode) for name, inode in _listing() if inode in noted]:
        in_use = _inodes_held_by(psutil.pids())
        for name, inode in left:
            if inode not in in_use:
                with contextlib.suppress(OSError):
                    (_FOLDER / name).unlink()


def _listing() -> list[tuple[str, int]]:
    try:
        with os.scandir(_FOLDER) as files:
            return [(file.name, file.inode()) for file in files]
    except OSError:
        return []


def _inodes_held_by(pids: Iterable[int]) -> set[int]:
    """By inode, because a semaphore is mapped under a temporary name."""
    inodes = set()
    for pid in pids:
        inodes |= {
            int(line.split()[4]) for line in read_proc(pid, "maps").splitlines() if f" {_FOLDER}/" in line
        }
        with contextlib.suppress(OSError):
            for descriptor in Path(f"/proc/{pid}/fd").iterdir():
                with contextlib.suppress(OSError):
                    if descriptor.readlink().parent == _FOLDER:
                        inodes.add(descriptor.stat().st_ino)
    return inodes

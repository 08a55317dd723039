"""Replace a file all at once: a reader finds the old one or the new one, and never a part."""

import errno
import fcntl
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_BUFFER_BYTES = 1 << 20


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    path = path.resolve()  # write through a link, as a shell would
    draft = _draft_of(path)
    with _claim(draft) as file:
        try:
            with suppress(FileNotFoundError, PermissionError):  # some mounts have no modes
                os.fchmod(file.fileno(), path.stat().st_mode & 0o777)
            yield file
            file.flush()
            os.fsync(file.fileno())
            draft.replace(path)
        except BaseException:
            draft.unlink(missing_ok=True)
            raise
    _sync_folder(path.parent)


def _draft_of(path: Path) -> Path:
    """Always the same name, so that the next attempt takes over what a killed one left."""
    return path.with_name(f".{path.name[:48]}.{zlib.crc32(os.fsencode(path.name)):08x}.tmp")


def _claim(draft: Path) -> BinaryIO:
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    try:
        if not _lock(descriptor) or not os.path.samestat(os.fstat(descriptor), draft.stat()):
            raise OSError(errno.EBUSY, "another process is writing it")
        os.ftruncate(descriptor, 0)
    except BaseException:
        os.close(descriptor)
        raise
    return os.fdopen(descriptor, "wb", _BUFFER_BYTES)


def _lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)  # Lustre and NFS may be mounted without locks
    return True


def _sync_folder(folder: Path) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES):  # not every folder can be synced
            raise

"""One live coordinator for each job.

This is a courtesy that saves wasted work. Results stay correct without it, because epochs fence writers.
"""

import contextlib
import errno
import fcntl
import hashlib
import os
import socket
import time

from onward._journal.folder import JobFolder
from onward._protocol.errors import OnwardError
from onward._protocol.status import JobState

_LOCK_WAIT_S = 1.0  # `status` holds the lock for an instant when it looks
_HEARTBEAT_STALE_S = 60.0  # allows for clock skew and for NFS's attribute cache
_HEARTBEAT_WAIT_S = 3.0  # a live coordinator writes its snapshot several times in this
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # such as Lustre without its flock option


class JobLock:
    def __init__(self, folder: JobFolder) -> None:
        folder.journal.mkdir(parents=True, exist_ok=True)
        self._fd = os.open(folder.lock, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            _claim(folder, self._fd)
        except BaseException:
            os.close(self._fd)
            raise
        # Whoever holds this lock knows that any process with this marker is an orphan.
        # A copy of the folder gets another marker, so it cannot end the original's engines.
        stat = os.fstat(self._fd)
        identity = f"{folder.lock.resolve()}:{stat.st_dev}:{stat.st_ino}"
        self.marker = hashlib.sha256(os.fsencode(identity)).hexdigest()[:16]

    def release(self) -> None:
        with contextlib.suppress(OSError):
            fcntl.flock(self._fd, fcntl.LOCK_UN)  # closing is not enough if the user's program has forked
        os.close(self._fd)


def is_live(folder: JobFolder) -> bool:
    try:
        with folder.lock.open("rb") as file:
            held = _held_by_another(file.fileno(), fcntl.LOCK_SH)
    except FileNotFoundError:
        return False
    except OSError:  # another user's, perhaps
        held = None
    return bool(held) or _heartbeat(folder, locks_work=held is not None) is not None


def _claim(folder: JobFolder, fd: int) -> None:
    deadline = time.monotonic() + _LOCK_WAIT_S
    while (held := _held_by_another(fd, fcntl.LOCK_EX)) and time.monotonic() < deadline:
        time.sleep(0.05)
    if not held and (beat := _heartbeat(folder, locks_work=held is not None)):
        time.sleep(_HEARTBEAT_WAIT_S)
        held = _heartbeat(folder, locks_work=held is not None) not in (beat, None)
    if held:
        snapshot = folder.read_snapshot()
        raise OnwardError(
            f"{folder.path} is already running{f' on {snapshot.host}' if snapshot else ''}. "
            f"Follow it with `onward status {folder.path} --watch`, or name another job with --job."
        )


def _held_by_another(fd: int, mode: int) -> bool | None:
    """Take the lock if it is free. Return None where the file system has no locks."""
    try:
        fcntl.flock(fd, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError as error:
        if error.errno in _NO_LOCKS:
            return None
        raise
    return False


def _heartbeat(folder: JobFolder, *, locks_work: bool) -> float | None:
    """The time of a recent snapshot by a coordinator that a lock would not have shown."""
    snapshot = folder.read_snapshot()
    if snapshot is None or snapshot.status.state is not JobState.RUNNING:
        return None
    if locks_work and snapshot.host == socket.gethostname():
        return None
    return snapshot.at if time.time() - snapshot.at < _HEARTBEAT_STALE_S else None

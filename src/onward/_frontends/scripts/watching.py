"""Progress beside a call that blocks."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from onward._protocol.status import Status
from onward._views.progress import show_progress

_QUIET_S = 1.0  # a loop of quick calls should not flicker
_REFRESH_S = 0.2

_screen = threading.Lock()  # calls from several threads share one view


@contextlib.contextmanager
def watching(status: Callable[[], Status]) -> Iterator[None]:
    over = threading.Event()

    def show() -> None:
        if over.wait(_QUIET_S) or not _screen.acquire(blocking=False):
            return
        try:
            with show_progress() as progress:
                while not over.wait(_REFRESH_S):
                    progress.update(status())
        finally:
            _screen.release()

    thread = threading.Thread(target=show, name="onward-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()

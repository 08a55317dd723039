"""Backs all rows off together when a server says that it is getting too many."""

import asyncio
import random
import resource
import time
from collections.abc import Callable

_FIRST_WAIT_S = 0.5
_LONGEST_BACKOFF_S = 20.0
_LONGEST_RETRY_AFTER_S = 600.0
_OTHER_FILES = 128  # that the supervisor or the server has open, beside a socket for each request


def most_requests() -> int:
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return max(files - _OTHER_FILES, files // 2)


def wait_before_retry_s(failures: int, asked_s: float | None) -> float:
    if asked_s is not None and asked_s > 0:
        return min(asked_s, _LONGEST_RETRY_AFTER_S)
    return min(_LONGEST_BACKOFF_S, _FIRST_WAIT_S * 2.0 ** (failures - 1)) * random.uniform(0.75, 1.0)


class Throttle:
    """Halves the requests in flight on a refusal, and adds one for each round that goes well."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._most = most_requests()
        self._limit = float(self._most)
        self._say = say
        self._active = 0
        self._closed_until = 0.0
        self._vacancy = asyncio.Event()

    @property
    def is_paused(self) -> bool:
        return not self._active and time.monotonic() < self._closed_until

    async def __aenter__(self) -> None:
        while (closed_s := self._closed_until - time.monotonic()) > 0 or self._active + 1 > self._limit:
            if self._active >= self._most:
                self._say(
                    f"Only {self._most:,} requests are sent at once, because of the limit on open files. "
                    "Raise it with `ulimit -n`."
                )
            self._vacancy.clear()
            await (asyncio.sleep(closed_s) if closed_s > 0 else self._vacancy.wait())
        self._active += 1

    async def __aexit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure is None:
            self._limit = min(self._most, self._limit + 1 / self._limit)
        self._active -= 1
        self._vacancy.set()

    def refused(self, wait_s: float) -> None:
        now = time.monotonic()
        if now >= self._closed_until:  # one burst of refusals is one signal
            self._limit = max(1.0, min(self._limit, self._active + 1) / 2)
        self._closed_until = max(self._closed_until, now + wait_s)

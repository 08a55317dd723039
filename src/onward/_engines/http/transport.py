"""What carries a POST to a server: web.py to any, or loopback.py to one on this machine."""

from collections.abc import Mapping
from typing import Protocol

CONNECT_LIMIT_S = 10.0
IDLE_CONNECTION_S = 4.0  # uvicorn closes idle ones after 5 s, and a request that crosses that is reset
LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")


class UnreachableError(Exception):
    """No connection could be made."""


class BrokenError(Exception):
    """The connection ended, or spoke no HTTP, before the reply was whole."""


class Response(Protocol):
    status: int
    headers: Mapping[str, str]  # ask in lower case

    async def read_some(self) -> bytes:
        """Empty at the body's end."""

    def only_the_end_is_left(self) -> None:
        """The answer is whole, so the connection may be kept although its body has yet to close."""

    def release(self) -> None:
        """Hangs up if the reply is unfinished, which tells the server to stop working on it."""


class Transport(Protocol):
    async def send(self, route: str, data: bytes) -> Response:
        """Returns once the headers are in. The watchdog is its deadline."""

    async def close(self) -> None: ...


async def read_all(response: Response) -> bytes:
    parts = []
    while part := await response.read_some():
        parts.append(part)
    return b"".join(parts)

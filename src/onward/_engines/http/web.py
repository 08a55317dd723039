"""HTTP to any server, through aiohttp: TLS, proxies, passwords and compression."""

import asyncio
import contextlib
import os
import socket
import urllib.request
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from onward._engines.http.transport import (
    CONNECT_LIMIT_S,
    IDLE_CONNECTION_S,
    LOOPBACK_HOSTS,
    BrokenError,
    Response,
    UnreachableError,
)
from onward._protocol.errors import OnwardError
from onward._protocol.version import VERSION

_ERRORS = (aiohttp.ClientError, asyncio.TimeoutError, ConnectionError)


class WebTransport:
    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        self._url, self._proxy = url, proxy_for(url)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_CONNECTION_S),
            headers=headers,
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_LIMIT_S),
        )

    async def get(self, route: str, limit_s: float) -> tuple[int, bytes]:
        try:
            timeout = aiohttp.ClientTimeout(total=limit_s)
            async with self._session.get(self._url + route, proxy=self._proxy, timeout=timeout) as reply:
                return reply.status, await reply.read()
        except aiohttp.InvalidURL:
            raise OnwardError(f"{self._url} is not a valid URL.") from None
        except _ERRORS as error:
            raise BrokenError(str(error) or type(error).__name__) from None

    async def send(self, route: str, data: bytes) -> Response:
        try:
            return _Reply(
                await self._session.post(
                    self._url + route, data=data, proxy=self._proxy, allow_redirects=False
                )
            )
        except aiohttp.ClientConnectorError as error:
            raise UnreachableError(error.strerror) from None
        except _ERRORS as error:
            raise BrokenError(type(error).__name__) from None

    async def close(self) -> None:
        await self._session.close()


class _Reply:
    def __init__(self, reply: aiohttp.ClientResponse) -> None:
        self.status = reply.status
        self.headers: Mapping[str, str] = reply.headers
        self._reply = reply

    async def read_some(self) -> bytes:
        try:
            return await self._reply.content.readany()
        except _ERRORS as error:
            raise BrokenError(type(error).__name__) from None

    def only_the_end_is_left(self) -> None:
        pass  # aiohttp keeps only a connection whose body has been read

    def release(self) -> None:
        self._reply.release()


def proxy_for(url: str) -> str | None:
    """Looked up once: aiohttp's own support reads the environment and .netrc for every request."""
    parts = urlsplit(url)
    if parts.hostname in LOOPBACK_HOSTS or urllib.request.proxy_bypass(parts.netloc):
        return None
    return urllib.request.getproxies().get(parts.scheme)


def fetch(url: str, limit_s: float, *, post: object = None) -> bytes:
    """One GET, or a POST of JSON, for a thread without an event loop. Raises OSError, which omits the URL."""

    async def ask() -> bytes:
        async with aiohttp.request(
            "GET" if post is None else "POST",
            url,
            json=post,
            headers={"User-Agent": f"onward/{VERSION}"},
            proxy=proxy_for(url),
            timeout=aiohttp.ClientTimeout(sock_connect=limit_s, sock_read=limit_s),
            raise_for_status=True,
        ) as reply:
            return await reply.read()

    try:
        with contextlib.closing(_LoopWithoutThreads()) as loop:
            return loop.run_until_complete(ask())
    except aiohttp.ClientResponseError as error:
        raise OSError(f"HTTP {error.status}") from None
    except (*_ERRORS, ValueError) as error:
        number = error.errno if type(error) is aiohttp.ClientConnectorError else None
        raise OSError(os.strerror(number) if number else type(error).__name__) from None


class _LoopWithoutThreads(asyncio.SelectorEventLoop):
    """asyncio looks up names in a thread pool, which refuses work once the program has begun to exit."""

    async def getaddrinfo(self, *arguments: Any, **keywords: Any) -> Any:
        return socket.getaddrinfo(*arguments, **keywords)

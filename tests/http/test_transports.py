"""Both transports, against a server that sends given bytes."""

import asyncio
import contextlib

import pytest

from onward._engines.http.loopback import loopback_transport
from onward._engines.http.target import free_port
from onward._engines.http.transport import BrokenError, UnreachableError
from onward._engines.http.web import WebTransport

OK = b"HTTP/1.1 200 OK\r\nRetry-After: 7\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"
SIZED = OK + b"Content-Length: 5\r\n\r\n"
HANG_UP = None

transports = pytest.mark.parametrize("make", [loopback_transport, WebTransport])


@contextlib.asynccontextmanager
async def serving(make, pieces):
    """Yields a transport, the requests on each connection, and an event for a client's leaving."""
    connections, left = [], asyncio.Event()

    async def converse(reader, writer):
        connections.append(requests := [])
        with contextlib.suppress(ConnectionError, asyncio.IncompleteReadError), contextlib.closing(writer):
            while True:
                requests.append(await reader.readuntil(b"{}"))
                for piece in pieces:
                    if piece is HANG_UP:
                        return
                    writer.write(piece)
                    await asyncio.sleep(0.001)
        left.set()

    async with await asyncio.start_server(converse, "127.0.0.1", 0) as server:
        transport = make(
            f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1", {"Authorization": "key"}
        )
        try:
            yield transport, connections, left
        finally:
            await transport.close()


async def fetch(transport):
    response, body = await transport.send("/completions", b"{}"), b""
    try:
        while part := await response.read_some():
            body += part
        return response.status, response.headers.get("retry-after"), body
    finally:
        response.release()


def run(work):
    return asyncio.run(asyncio.wait_for(work, 30))


@transports
@pytest.mark.parametrize(
    ("pieces", "connections_used"),
    [
        ([SIZED, b"he", b"llo"], 1),
        ([bytes([byte]) for byte in CHUNKED + b"2\r\nhe\r\n3\r\nllo\r\n0\r\n\r\n"], 1),
        ([b"HTTP/1.1 100 Continue\r\n\r\n", SIZED + b"hello"], 1),
        ([OK + b"Connection: close\r\nContent-Length: 5\r\n\r\nhello"], 2),
        ([OK.replace(b"1.1", b"1.0") + b"\r\nhe", b"llo", HANG_UP], 2),
    ],
)
def test_every_framing_gives_the_body_and_keeps_the_connection_if_it_may(make, pieces, connections_used):
    async def twice():
        async with serving(make, pieces) as (transport, connections, _):
            assert [await fetch(transport), await fetch(transport)] == [(200, "7", b"hello")] * 2
            assert len(connections) == connections_used
            assert connections[0][0].startswith(b"POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1:")
            assert b"\r\nAuthorization: key\r\n" in connections[0][0]

    run(twice())


@transports
@pytest.mark.parametrize("start", [b"", OK, SIZED + b"he", CHUNKED + b"2\r\nhe\r\n", b"SSH-2.0\r\n\r\n"])
def test_a_reply_that_is_cut_short_or_is_not_http_is_broken(make, start):
    async def once():
        async with serving(make, [start, HANG_UP]) as (transport, _, _):
            await fetch(transport)

    with pytest.raises(BrokenError):
        run(once())


@transports
@pytest.mark.parametrize("start", [b"", CHUNKED])
def test_a_cancelled_request_hangs_up(make, start):
    async def cancel():
        async with serving(make, [start]) as (transport, _, left):
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(fetch(transport), 0.2)
            await left.wait()

    run(cancel())


@transports
def test_an_unfinished_reply_is_never_taken_for_the_next_one(make):
    async def twice():
        async with serving(make, [CHUNKED + b"2\r\nhe\r\n"]) as (transport, connections, _):
            for _ in range(2):
                (await transport.send("/completions", b"{}")).release()
            assert len(connections) == 2

    run(twice())


@pytest.mark.parametrize(("ending", "connections_used"), [([b"0\r\n\r\n"], 1), ([], 2)])
def test_a_stream_that_has_said_it_is_done_keeps_its_connection_once_it_ends(ending, connections_used):
    async def twice():
        pieces = [CHUNKED + b"2\r\nhe\r\n", *ending]
        async with serving(loopback_transport, pieces) as (transport, connections, _):
            for _ in range(2):
                response = await transport.send("/completions", b"{}")
                assert await response.read_some() == b"he"
                response.only_the_end_is_left()
                response.release()
                await asyncio.sleep(0.2)
            assert len(connections) == connections_used

    run(twice())


def test_a_reply_that_nobody_asked_for_answers_no_row():
    async def twice():
        async with serving(loopback_transport, [SIZED + b"hello" + SIZED + b"stray"]) as (transport, _, _):
            return [(await fetch(transport))[2] for _ in range(2)]

    assert run(twice()) == [b"hello"] * 2


@transports
def test_a_closed_port_is_unreachable(make):
    async def once():
        transport = make(f"http://127.0.0.1:{free_port()}", {})
        try:
            await fetch(transport)
        finally:
            await transport.close()

    with pytest.raises(UnreachableError):
        run(once())


@pytest.mark.parametrize(
    "url",
    ["https://localhost:1/v1", "http://me:pw@localhost:1/v1", "http://localhost:1/a b", "http://localhost"],
)
def test_all_but_the_plainest_urls_go_to_aiohttp(url):
    assert loopback_transport(url, {}) is None
    assert loopback_transport("http://example.org:1/v1", {}) is None
    assert loopback_transport("http://localhost:1/v1", {"Authorization": "a\r\nb"}) is None

"""HTTP to one server, with retries."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import TypeVar

import msgspec

from onward._engines.http.body_fixes import BodyFixes
from onward._engines.http.chunks import parse_chunk
from onward._engines.http.dialect import Body, Parse
from onward._engines.http.events import EventReader
from onward._engines.http.loopback import loopback_transport
from onward._engines.http.refusals import BadBodyError, ErrorInReply, RetryableError, refusal
from onward._engines.http.replies import Reply
from onward._engines.http.streaming import Streaming
from onward._engines.http.throttle import Throttle, wait_before_retry_s
from onward._engines.http.transport import BrokenError, Response, UnreachableError, read_all
from onward._engines.http.web import WebTransport
from onward._engines.interface import EngineDownError, Meter, Notices, Progress, TokenLog
from onward._protocol.requests import Request
from onward._protocol.results import Outcome

T = TypeVar("T")
Reader = Callable[[Response], Awaitable[T]]

_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
_RATE_LIMITED = "The server has hit a rate limit or is full. Onward waits, and then sends fewer rows at once."
_OVERRAN = "The server writes past max_tokens, so Onward cuts its answers there."
TRIES = 5
_RATE_LIMITED_TRIES = 10


class Connection:
    def __init__(self, url: str, key: str | None, notices: Notices) -> None:
        self.url, self.notices = url, notices
        self.throttle = Throttle(notices.say)
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        self._web = WebTransport(url, headers)
        self._transport = loopback_transport(url, headers) or self._web

    async def get(self, route: str, limit_s: float) -> bytes:
        """One try. Raises RetryableError, but any status below 500 shows a live server."""
        try:
            status, data = await self._web.get(route, limit_s)
        except BrokenError as error:
            raise RetryableError(str(error)) from None
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            raise RetryableError(f"HTTP {status}")
        return data

    async def post(
        self, route: str, body: Body, progress: Progress, read: Reader[T], tries: int = TRIES
    ) -> T:
        data, failures = msgspec.json.encode(body), 0
        while True:
            progress.resting = True
            try:
                async with self.throttle:
                    progress.resting = False
                    return await self._post_once(route, body, data, read)
            except RetryableError as error:
                failures += 1
                if failures >= (_RATE_LIMITED_TRIES if error.rate_limited else tries):
                    raise
                progress.retries += 1
                progress.resting = True
                wait_s = wait_before_retry_s(failures, error.wait_s)
                if error.rate_limited:
                    self.throttle.refused(wait_s)
                    self.notices.say(_RATE_LIMITED)
                await asyncio.sleep(wait_s)

    async def close(self) -> None:
        await self._transport.close()
        await self._web.close()

    async def _post_once(self, route: str, body: Body, data: bytes, read: Reader[T]) -> T:
        try:
            response = await self._transport.send(route, data)
            try:
                if response.status != HTTPStatus.OK:
                    raise refusal(response.status, await read_all(response), response.headers, body)
                return await read(response)
            finally:
                response.release()
        except ErrorInReply as error:
            raise refusal(error.status, error.data, {}, body) from None
        except UnreachableError as error:
            raise EngineDownError(f"{self.url} refuses connections ({error})") from None
        except BrokenError as error:
            raise RetryableError(f"the connection broke ({error})") from None


@dataclass(slots=True)
class RowWire:
    connection: Connection
    progress: Progress
    meter: Meter
    streaming: Streaming
    fixes: BodyFixes | None  # for a server whose request models Onward has not read
    logs: Sequence[TokenLog] = ()  # of the choices that it generates, if they are to be saved
    tries: int = TRIES
    _written: int = 0

    def begin_after(self, tokens: tuple[int, ...]) -> None:
        self._written = len(tokens)

    async def ask(self, route: str, body: Body, *, is_work: bool = True) -> bytes:
        data = await self.connection.post(route, body, self.progress, read_all, self.tries)
        self.progress.steps += is_work
        return data

    async def generate(
        self, route: str, body: Body, request: Request, *, stop_here: bool = False, parse: Parse = parse_chunk
    ) -> Outcome:
        async def read(response: Response) -> Outcome:
            for log in self.logs:
                log.go_back(self._written)
            reply = Reply(request, self.progress, self.meter, stop_here=stop_here, logs=self.logs)
            try:
                await _read(response, reply, parse)
                outcome = reply.outcome()
            finally:
                reply.close()
            if reply.overran:
                self.say(_OVERRAN)
            return outcome

        if stop_here or self.streaming.is_wanted(request):
            body = body | _STREAMED
        began_at = time.monotonic()
        outcome = await self._post_as_taken(route, body, request, read)
        self.streaming.answered(time.monotonic() - began_at)
        return outcome

    def say(self, notice: str) -> None:
        self.connection.notices.say(notice)

    async def _post_as_taken(self, route: str, body: Body, request: Request, read: Reader[T]) -> T:
        """Each round takes a field out of the body or renames it for good, so there are only a few."""
        while True:
            body = self.fixes.applied(body, request) if self.fixes else body
            self.progress.unseen_tokens = self.streaming.unseen_tokens(request, streamed="stream" in body)
            try:
                return await self.connection.post(route, body, self.progress, read, self.tries)
            except BadBodyError as error:
                if not (self.fixes and self.fixes.learn(error.complaint, body, request)):
                    raise


async def _read(response: Response, reply: Reply, parse: Parse) -> None:
    if response.headers.get("content-type", "").lower().startswith("application/json"):
        reply.add(parse(await read_all(response)))
        return
    events = EventReader()
    while True:
        chunk = await response.read_some()
        for data in events.feed(chunk) if chunk else events.finish():
            if data.strip() == b"[DONE]":
                response.only_the_end_is_left()
                return
            if data.strip():
                reply.add(parse(data))
            if reply.cut:
                return
        if not chunk:
            return

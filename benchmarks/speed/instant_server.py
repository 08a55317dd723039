"""An OpenAI server that costs as little as it can, so that its clients are what is measured."""

import contextlib
import json
import multiprocessing
import re
import select
import socket
import time

WORDS = ("It", " is", " a", " river.")
_USAGE = {"prompt_tokens": 12, "completion_tokens": len(WORDS), "total_tokens": 12 + len(WORDS)}
_READ_BYTES = 1 << 14
_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_WANTS_STREAM = re.compile(rb'"stream": *true')


def _response(kind, framing, body):
    return f"HTTP/1.1 200 OK\r\nContent-Type: {kind}\r\n{framing}\r\n\r\n{body}".encode()


def _whole(**fields):
    body = json.dumps(fields)
    return _response("application/json", f"Content-Length: {len(body)}", body)


def _streamed():
    """An event for each token, as a real server sends them."""
    events = [{"choices": [{"index": 0, "delta": {"content": word}}]} for word in WORDS]
    events[-1]["choices"][0]["finish_reason"] = "stop"
    texts = [*map(json.dumps, events), json.dumps({"choices": [], "usage": _USAGE}), "[DONE]"]
    chunks = [f"data: {text}\n\n" for text in texts] + [""]
    body = "".join(f"{len(chunk):x}\r\n{chunk}\r\n" for chunk in chunks)
    return _response("text/event-stream", "Transfer-Encoding: chunked", body)


_MESSAGE = {"role": "assistant", "content": "".join(WORDS)}
_ANSWER = _whole(choices=[{"index": 0, "message": _MESSAGE, "finish_reason": "stop"}], usage=_USAGE)
_STREAMED_ANSWER = _streamed()
_MODELS = _whole(data=[{"id": "instant"}])


def _reply(request, span):
    """None until the request is whole."""
    head, whole, body = request.partition(b"\r\n\r\n")
    length = _LENGTH.search(head)
    if not whole or (length and len(body) < int(length[1])):
        return None
    if not length:
        return _MODELS
    span[1] = now = time.monotonic()
    span[0] = span[0] or now
    return _STREAMED_ANSWER if _WANTS_STREAM.search(body) else _ANSWER


def _serve(listener, span):
    """Without asyncio, which would take a third of a core from the clients."""
    ready, clients, unread = select.epoll(), {}, {}
    ready.register(listener, select.EPOLLIN)
    while True:
        for fd, _ in ready.poll():
            if (client := clients.get(fd)) is None:
                client = listener.accept()[0]
                clients[client.fileno()] = client
                ready.register(client, select.EPOLLIN)
                continue
            with contextlib.suppress(ConnectionError):
                if data := client.recv(_READ_BYTES):
                    request = unread.pop(fd, b"") + data
                    if (reply := _reply(request, span)) is None:
                        unread[fd] = request
                        continue
                    client.sendall(reply)
                    if b"connection: close" not in request.lower():
                        continue
            unread.pop(fd, None)
            clients.pop(fd).close()


class InstantServer:
    def __init__(self, url, span):
        self.url, self._span = url, span

    def take_busy_s(self):
        """From the first request to the last, since the previous call."""
        (first, last), self._span[:] = self._span, (0, 0)
        return last - first


@contextlib.contextmanager
def instant_server():
    forking = multiprocessing.get_context("fork")
    span = forking.RawArray("d", 2)
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        process = forking.Process(target=_serve, args=(listener, span), daemon=True)
        process.start()
        try:
            yield InstantServer(f"http://127.0.0.1:{listener.getsockname()[1]}/v1", span)
        finally:
            process.kill()
            process.join()

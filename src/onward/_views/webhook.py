"""Messages to a chat room or any other webhook. The address is a secret: it is never shown or stored."""

import json
import queue
import threading
from typing import Any, Literal
from urllib.parse import urlsplit

from onward._protocol.errors import UsageError
from onward._views.progress import say
from onward._views.words import printable

Style = Literal["lark", "slack", "json"]

_SEND_LIMIT_S = 10.0
_CLOSE_LIMIT_S = 3.0  # an interrupted job has promised to be gone in 5
_MAX_WAITING = 32  # in a storm of incidents, the oldest news is dropped
_MAX_CHARS = 4000  # Lark refuses a body above 20 kB


class Webhook:
    """Posts in order, from a thread. A message that cannot be delivered is dropped, with one warning."""

    def __init__(self, url: str, style: Style | None = None) -> None:
        """Without `style`, the address decides. Raises UsageError."""
        from onward._engines.http.web import fetch  # aiohttp takes a fifth of a second to import

        self._url, self._style, self._fetch = url, style or style_of(url), fetch
        if not _is_well_formed(url):
            raise UsageError("The webhook's address must be a URL that starts with https:// or http://.")
        self._waiting: queue.Queue[dict[str, Any] | None] = queue.Queue()
        self._warned = False
        self._thread = threading.Thread(target=self._deliver, name="onward-webhook", daemon=True)
        self._thread.start()

    def post(self, title: str, text: str) -> None:
        """Returns at once. `title` may be empty."""
        with self._waiting.mutex:
            if len(self._waiting.queue) >= _MAX_WAITING:
                self._waiting.queue.popleft()
        title, text = printable(title), printable(text)
        text = text if len(text) <= _MAX_CHARS else f"{text[:_MAX_CHARS]} ..."
        self._waiting.put(_body(self._style, title, text))

    def close(self, limit_s: float = _CLOSE_LIMIT_S) -> None:
        self._waiting.put(None)
        self._thread.join(limit_s)
        if self._thread.is_alive():
            self._warn("it did not answer in time")

    def _deliver(self) -> None:
        while (body := self._waiting.get()) is not None:
            if problem := self._send(body):
                self._warn(problem)

    def _send(self, body: dict[str, Any]) -> str | None:
        """What went wrong, in words that cannot hold the address."""
        try:
            reply = self._fetch(self._url, _SEND_LIMIT_S, post=body)
        except OSError as error:
            return str(error)
        return _lark_refusal(reply) if self._style == "lark" else None

    def _warn(self, problem: str) -> None:
        if not self._warned:
            self._warned = True
            say(f"A message did not reach the webhook ({problem}). The job is not affected.")


def style_of(url: str) -> Style:
    if "/open-apis/bot/" in url:  # the same on Feishu, Lark and their private hosts
        return "lark"
    return "slack" if url.startswith(("https://hooks.slack.com/", "https://hooks.slack-gov.com/")) else "json"


def _is_well_formed(url: str) -> bool:
    try:
        parts = urlsplit(url)
    except ValueError:
        return False
    return parts.scheme in ("http", "https") and bool(parts.hostname)


def _body(style: Style, title: str, text: str) -> dict[str, Any]:
    if style == "slack":
        plain = f"*{title}*\n{text}" if title else text
        return {"text": plain.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")}
    if style == "json":
        return {"title": title, "text": text}
    if not title:
        return {"msg_type": "text", "content": {"text": text}}
    page = {"title": title, "content": [[{"tag": "text", "text": text}]]}
    return {"msg_type": "post", "content": {"post": {"zh_cn": page}}}


def _lark_refusal(reply: bytes) -> str | None:
    """Lark answers a wrong token with HTTP 200 and a code."""
    try:
        code = json.loads(reply).get("code")
    except (ValueError, AttributeError):
        return None
    return f"Lark's code {code}" if isinstance(code, int) and code else None

"""An engine process's end of the socket to its supervisor."""

import select
import socket

from onward._protocol.engine_messages import FromEngine, ToEngine
from onward._protocol.framing import Unframer, frame

_READ_BYTES = 1 << 20


class Channel:
    """Raises SystemExit once the supervisor is gone: an engine has no life of its own."""

    def __init__(self, fd: int) -> None:
        self._socket = socket.socket(fileno=fd)
        self._socket.setblocking(True)
        self._unframer: Unframer[ToEngine] = Unframer(ToEngine)

    def receive(self, wait_s: float = 0.0) -> list[ToEngine]:
        """Return all that has arrived, waiting up to `wait_s` if nothing has."""
        messages: list[ToEngine] = []
        while select.select([self._socket], [], [], 0 if messages else wait_s)[0]:
            try:
                data = self._socket.recv(_READ_BYTES)
            except ConnectionError:
                data = b""
            if not data:
                raise SystemExit
            messages += self._unframer.feed(data)
        return messages

    def send(self, *messages: FromEngine) -> None:
        try:
            self._socket.sendall(b"".join(map(frame, messages)))
        except ConnectionError:
            raise SystemExit from None

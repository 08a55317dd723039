"""Server-sent events."""


class EventReader:
    """Only `data` and errors are returned. Comments are keep-alives, which a hung server goes on sending."""

    def __init__(self) -> None:
        self._unfinished = bytearray()
        self._data: list[bytes] = []
        self._after_return = False

    def feed(self, chunk: bytes) -> list[bytes]:
        if not chunk:
            return []
        split_pair = self._after_return and chunk.startswith(b"\n")
        self._after_return = chunk.endswith(b"\r")
        lines = (chunk[1:] if split_pair else chunk).splitlines()
        rest = b"" if chunk.endswith((b"\n", b"\r")) else lines.pop()
        if lines:
            lines[0] = bytes(self._unfinished) + lines[0]
            self._unfinished.clear()
        self._unfinished += rest
        events = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[5:].removeprefix(b" "))
            elif line.startswith(b"error:"):  # older builds of llama.cpp
                self._data.append(b'{"error":%b}' % line[6:])
            elif not line and self._data:
                events.append(b"\n".join(self._data))
                self._data.clear()
        return events

    def finish(self) -> list[bytes]:
        """Some servers close the stream without the blank line that ends an event."""
        return self.feed(b"\r\r")

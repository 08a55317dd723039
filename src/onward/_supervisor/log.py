"""Follows an engine's output, and takes the secrets out before it goes anywhere else."""

import math
import os
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

_READ_BYTES = 256 << 10  # in one tick; of a flood, only the newest is kept
_TAIL_CHARS = 256 << 10  # the first cause may lie many ranks' tracebacks before the end
_TRUNCATE_BYTES = 64 << 20


class EngineLog:
    def __init__(self, scratch: Path, redact: Callable[[str], str]) -> None:
        self.path = scratch / "output"
        self.total_bytes = 0
        self._redact = redact
        self._offset = 0
        self._pieces: deque[tuple[float, str]] = deque()
        self._kept_chars = 0
        self.path.touch()

    def tail(self, seconds: float = math.inf) -> str:
        since = time.monotonic() - seconds
        return "".join(text for read_at, text in self._pieces if read_at >= since)

    def read_new(self, *, last: bool = False) -> str:
        """Only whole lines until the `last` call, so that no secret is cut in two and missed."""
        with self.path.open("rb") as file:
            start = max(self._offset, os.fstat(file.fileno()).st_size - _READ_BYTES)
            file.seek(start)
            data = file.read(_READ_BYTES)
        if not last and len(data) < _READ_BYTES:
            data = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]
        skipped, self._offset = start - self._offset, start + len(data)
        self.total_bytes += skipped + len(data)
        if skipped:
            data = b"[%d bytes left out]\n%b" % (skipped, data.partition(b"\n")[2])
        if self._offset >= _TRUNCATE_BYTES:
            os.truncate(self.path, 0)  # the engine appends, so it carries on from the new end
            self._offset = 0
        text = self._redact(data.decode(errors="replace")) if data else ""
        if text:
            self._keep(text)
        return text

    def _keep(self, text: str) -> None:
        self._pieces.append((time.monotonic(), text))
        self._kept_chars += len(text)
        while self._kept_chars - len(self._pieces[0][1]) >= _TAIL_CHARS:
            self._kept_chars -= len(self._pieces.popleft()[1])

"""The Ray actor. It holds the reservation, and carries bytes to and from an ordinary supervisor."""

import contextlib
import os
import socket

import ray

from onward._pool.placement.link import READ_BYTES, SupervisorProcess
from onward._protocol.version import VERSION


class Relay:
    """`read`, `write` and `close` are called from three threads."""

    def open(self, marker: str, version: str, variables: dict[str, str]) -> tuple[str, str]:
        """Return this node's name and its id."""
        if version != VERSION:
            raise RuntimeError(f"{socket.gethostname()} has Onward {VERSION}, and the job has {version}")
        os.environ.update(variables | os.environ)
        self._supervisor = SupervisorProcess(marker, log=None, shielded=True)
        return socket.gethostname(), ray.get_runtime_context().get_node_id()

    def read(self) -> bytes:
        """Waits for some. Empty once the supervisor has gone."""
        try:
            return self._supervisor.socket.recv(READ_BYTES)
        except OSError:
            return b""

    def write(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # `read` reports the loss
            self._supervisor.socket.sendall(data)

    def close(self) -> int:
        return self._supervisor.close()

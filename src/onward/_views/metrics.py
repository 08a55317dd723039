"""`--metrics-port`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from onward._protocol.errors import OnwardError, UsageError

if TYPE_CHECKING:
    from onward._views.metric_families import Metrics

_LOOPBACK = "127.0.0.1"


@contextlib.contextmanager
def serve_metrics(port: int | None) -> Iterator[Metrics | None]:
    if port is None:
        yield None
        return
    from prometheus_client import CollectorRegistry, start_http_server  # slow to import

    from onward._views.metric_families import Metrics

    if not (isinstance(port, int) and 0 <= port < 2**16):
        raise UsageError(f"--metrics-port must be from 1 to 65535, or 0 for any free port, not {port!r}.")
    metrics, registry = Metrics(), CollectorRegistry()
    registry.register(metrics)
    try:
        server, _ = start_http_server(port, _LOOPBACK, registry)
    except OSError as error:
        raise OnwardError(
            f"Cannot serve metrics on port {port}: {error.strerror}. Choose another."
        ) from error
    metrics.url = f"http://{_LOOPBACK}:{server.server_port}/metrics"
    try:
        yield metrics
    finally:
        server.shutdown()
        server.server_close()

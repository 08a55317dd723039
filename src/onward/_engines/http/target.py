"""Where a server is, how it is started, and how it is watched."""

import os
import re
import shlex
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

from onward._engines.http.counters import MetricNames
from onward._engines.http.dialect import Dialect, Owner
from onward._engines.http.plain import PlainDialect
from onward._engines.interface import Command
from onward._protocol.settings import Settings

OWN_SERVER_CONCURRENCY = 256  # what vLLM batches on most GPUs
_URL_CONCURRENCY = 32  # polite to a server that others share
_HIGHEST_PORT = 55_535  # SGLang 0.5.11 to 0.5.15 also claim the port 10,000 above
_PORT_TRIES = 50
_SHELL_SYNTAX = re.compile(r"[|&;<>()$`*?~\n]|^\s*(\w+=|(exec|cd|source|\.)\s)")


@dataclass(frozen=True, kw_only=True)
class Target:
    url: str  # the dialect's routes are added to it
    key: str | None
    dialect: Dialect
    description: str
    concurrency: int
    command: Command | None = None
    learns_fields: bool = False  # from the server's errors, since its request models are not known
    metrics: MetricNames | None = None
    stream_interval: int | None = None  # tokens between its events, if it has such a setting
    rank_title: str | None = None  # a pattern for the titles of its ranks' processes
    ranks: int = 1
    reports_prefill: bool = False
    prefills_slowly: bool = False


def plain_target(settings: Settings, owners: Mapping[str, Owner]) -> Target:
    """For a URL, or for the server that a user's command starts."""
    url, command = settings.engine.name.rstrip("/"), None
    if line := settings.engine.command:
        port = free_port()
        url, command = f"http://127.0.0.1:{port}/v1", _command(line.replace("{port}", str(port)))
    return Target(
        url=url,
        key=None if urlsplit(url).username else os.environ.get("OPENAI_API_KEY", "").strip(),
        dialect=PlainDialect(settings.task.model, owners),
        description=url,
        concurrency=OWN_SERVER_CONCURRENCY if command else _URL_CONCURRENCY,
        command=command,
        learns_fields=True,
    )


def free_port() -> int:
    ports = []
    for _ in range(_PORT_TRIES):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            ports.append(int(probe.getsockname()[1]))
        if ports[-1] <= _HIGHEST_PORT:
            break
    return min(ports)


def _command(line: str) -> Command:
    """Without a shell in between where possible, so that the server's own exit status is seen."""
    return Command(["/bin/sh", "-c", line] if _SHELL_SYNTAX.search(line) else shlex.split(line))

"""Where a server is, how it is started, and how it is watched."""

import os
import re
import shlex
import socket
from dataclasses import dataclass
from urllib.parse import urlsplit

from onward._engines.http.counters import MetricNames
from onward._engines.http.dialect import Dialect
from onward._engines.http.plain import PlainDialect
from onward._engines.interface import Command
from onward._records.settings import Settings

OWN_SERVER_CONCURRENCY = 256  # what vLLM batches on most GPUs
_URL_CONCURRENCY = 32  # polite to a server that others share
_SHELL_SYNTAX = re.compile(r"[|&;<>()$`*?~\n]|^\s*(\w+=|(exec|cd|source|\.)\s)")


@dataclass(frozen=True, kw_only=True)
class Target:
    url: str  # the dialect's routes are added to it
    key: str | None
    dialect: Dialect
    description: str
    concurrency: int
    command: Command | None = None
    queues: bool = False  # `concurrency` is only a first guess at its batch
    metrics: MetricNames | None = None
    stream_interval: int | None = None  # tokens between its events, if it has such a setting
    rank_title: str | None = None  # a pattern for the titles of its ranks' processes
    ranks: int = 1
    reports_prefill: bool = False
    prefills_slowly: bool = False


def plain_target(settings: Settings) -> Target:
    """For a URL, or for the server that a user's command starts."""
    url, command = settings.engine.name.rstrip("/"), None
    if line := settings.engine.command:
        port = free_port()
        url, command = f"http://127.0.0.1:{port}/v1", _command(line.replace("{port}", str(port)))
    return Target(
        url=url,
        key=None if urlsplit(url).username else os.environ.get("OPENAI_API_KEY", "").strip(),
        dialect=PlainDialect(settings.task.model),
        description=url,
        concurrency=OWN_SERVER_CONCURRENCY if command else _URL_CONCURRENCY,
        command=command,
    )


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _command(line: str) -> Command:
    """Without a shell in between where possible, so that the server's own exit status is seen."""
    return Command(["/bin/sh", "-c", line] if _SHELL_SYNTAX.search(line) else shlex.split(line))

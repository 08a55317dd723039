"""Imports OpenCompass once, and then does what Onward asks, either here or in a fork.

A fork starts in milliseconds, and takes its memory, its GPU and its faults with it when it ends.
Orders arrive on standard input and news leaves on standard output, a JSON object a line.
"""

import contextlib
import ctypes
import faulthandler
import gc
import importlib
import json
import os
import select
import signal
import sys
import traceback
from pathlib import Path
from typing import Any

from .errors import describe

_POLL_S = 0.01
_PR_SET_PDEATHSIG = 1


def main() -> None:
    orders, news = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # a library's question must fail, not wait
    os.dup2(2, 1)
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)  # so that a hang leaves its stack in the log
    gc.disable()  # this process only imports, and collecting meanwhile takes a fifth of the time
    forks: dict[int, int] = {}
    unread = b""

    def tell(**event: int) -> None:
        os.write(news, json.dumps(event).encode() + b"\n")

    while True:
        for pid in list(forks):
            if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                tell(id=forks.pop(pid), code=os.waitstatus_to_exitcode(ended[1]))
        if not select.select([orders], [], [], _POLL_S if forks else None)[0]:
            continue
        if not (data := os.read(orders, 1 << 16)):
            os._exit(0)
        *lines, unread = (unread + data).split(b"\n")
        for order in map(json.loads, lines):
            if order["log"] is None:
                _carry_out(order)
                tell(id=order["id"], code=0)
            else:
                pid = _fork(order, closing=(orders, news))
                forks[pid] = order["id"]
                tell(id=order["id"], pid=pid)


def _fork(order: dict[str, Any], closing: tuple[int, ...]) -> int:
    gc.freeze()  # or a fork's first collection would copy every page of this process
    if pid := os.fork():
        return pid
    try:
        gc.enable()
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
        for descriptor in closing:
            os.close(descriptor)
        log = os.open(order["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.dup2(log, 1)
        os.dup2(log, 2)
        _carry_out(order)
        os._exit(0)
    finally:
        os._exit(1)


def _carry_out(order: dict[str, Any]) -> None:
    module, verb = order["verb"].split(".")
    try:
        action = getattr(importlib.import_module(f".{module}", __package__), verb)
        reply = json.dumps({"value": action(**order["arguments"])})
    except (Exception, SystemExit) as error:
        with contextlib.suppress(OSError):
            traceback.print_exc()
        reply = json.dumps({"error": describe(error)})
    Path(order["reply"]).write_text(reply)


if __name__ == "__main__":
    sys.path.append(str(Path.cwd()))  # for the user's own classes, as when OpenCompass's run.py is run
    main()

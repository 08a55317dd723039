"""Onward's end of the worker: it gives orders, and keeps a watchdog on each."""

import contextlib
import itertools
import json
import os
import select
import signal
import subprocess
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from onward._data.inputs.formats import short_name
from onward._frontends.evaluation.environment import child_variables
from onward._frontends.evaluation.watch import TICK_S, Watch, last_words
from onward._supervisor import linux

_WORKER = Path(__file__).with_name("worker")
_MAX_FORKS = 8  # each holds a whole benchmark in memory
_VARIABLES = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "PYTHONHASHSEED": "0",  # some labels come out of a set, and a resume must meet them in the same order
    "PYTHONUNBUFFERED": "1",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # the usual check leaves CUDA unusable in a fork
    "TOKENIZERS_PARALLELISM": "false",
}
# Loads the worker as a package of its own, so that nothing else of Onward's environment is on the path.
_START = (
    "import importlib.util as u, runpy, sys; sys.path[:] = filter(None, sys.path); "
    "spec = u.spec_from_file_location('onward_worker', sys.argv[1]); "
    "sys.modules[spec.name] = u.module_from_spec(spec); runpy.run_module(spec.name, run_name='__main__')"
)


@dataclass(frozen=True)
class Order:
    verb: str  # a module and function of the worker
    arguments: dict[str, Any]
    log: Path | None = None  # with one, it is carried out in a fork


class Reply(msgspec.Struct, frozen=True):
    value: Any = None
    error: str | None = None


@dataclass
class _Errand:
    place: int
    order: Order
    watch: Watch
    hang: str | None = None


@dataclass
class OpenCompass:
    """If the worker dies, only the orders in hand fail: the next ones start another."""

    python: str
    scratch: Path
    log: Path
    quiet_limit_s: float
    worker: Path = _WORKER
    _setup: list[Order] = field(default_factory=list)
    _process: "subprocess.Popen[bytes] | None" = None
    _unread: bytes = b""
    _ids: Iterator[int] = field(default_factory=itertools.count)

    def set_up(self, order: Order) -> Reply:
        """An order that a new worker must be given again."""
        reply = self.ask(order)
        self._setup.append(order)
        return reply

    def ask(self, order: Order) -> Reply:
        ((_, reply),) = self.ask_all([order])
        return reply

    def ask_all(self, orders: Sequence[Order]) -> Iterator[tuple[int, Reply]]:
        """Each order's place and reply, as it ends."""
        waiting, errands = deque(enumerate(orders)), dict[int, _Errand]()
        forks = min(_MAX_FORKS, len(os.sched_getaffinity(0)))
        while waiting or errands:
            if self._process is None and (failure := self._start()):
                yield from ((place, failure) for place, _ in waiting)
                return
            while waiting and len(errands) < forks:
                self._send(*waiting.popleft(), errands)
            yield from self._listen(errands)

    def close(self) -> None:
        if process := self._process:
            self._process = None
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # it keeps nothing, and its forks are in its group
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                process.communicate(timeout=2)

    def _start(self) -> Reply | None:
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                [self.python, "-c", _START, str(self.worker / "__init__.py")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                env=child_variables() | _VARIABLES | {"ONWARD_EVAL_SCRATCH": str(self.scratch)},
                start_new_session=True,
                preexec_fn=lambda: linux.on_parent_death(signal.SIGKILL),
            )
        self._unread = b""
        failure = next((reply for reply in map(self.ask, self._setup) if reply.error), None)
        if failure:
            self.close()
        return failure

    def _send(self, place: int, order: Order, errands: dict[int, _Errand]) -> None:
        assert self._process and self._process.stdin
        number, log = next(self._ids), order.log
        if log:
            log.parent.mkdir(parents=True, exist_ok=True)
        errands[number] = _Errand(place, order, Watch(self._process.pid, self.log, self.quiet_limit_s))
        message = {"id": number, "verb": order.verb, "arguments": order.arguments, "log": log and str(log)}
        with contextlib.suppress(BrokenPipeError):  # listening finds that it has died
            self._process.stdin.write(
                json.dumps(message | {"reply": str(self._reply_file(number))}).encode() + b"\n"
            )

    def _listen(self, errands: dict[int, _Errand]) -> Iterator[tuple[int, Reply]]:
        assert self._process and self._process.stdout
        process, data = self._process, None
        if select.select([self._process.stdout], [], [], TICK_S)[0]:
            data = os.read(self._process.stdout.fileno(), 1 << 16)
        *lines, self._unread = (self._unread + (data or b"")).split(b"\n")
        for event in map(json.loads, filter(lambda line: line.startswith(b'{"id"'), lines)):
            errand = errands[event["id"]]
            if "pid" in event:
                errand.watch = Watch(event["pid"], errand.order.log or self.log, self.quiet_limit_s)
            else:
                yield errand.place, self._reply(event["id"], errands.pop(event["id"]), event["code"])
        is_over = data == b""
        for errand in errands.values():
            if hang := errand.watch.hang():
                is_over |= errand.hang is not None  # it was ended, and the worker has not said so
                errand.hang = hang
                errand.watch.end()
                errand.watch = Watch(process.pid, self.log, self.quiet_limit_s)
        if is_over:
            self.close()
            for number in list(errands):
                yield errands[number].place, self._reply(number, errands.pop(number), process.returncode)

    def _reply(self, number: int, errand: _Errand, code: int | None) -> Reply:
        file, log = self._reply_file(number), errand.order.log or self.log
        with contextlib.suppress(OSError, ValueError):
            reply = Reply(**json.loads(file.read_bytes()))  # not msgspec, which refuses a score of NaN
            file.unlink()
            return reply
        if errand.hang:
            return Reply(
                error=f"OpenCompass {errand.hang}, and was ended. Its stack is in {short_name(log)}."
            )
        if code == -signal.SIGKILL:
            return Reply(error="OpenCompass was killed, perhaps for lack of memory.")
        how = f"signal {-code}" if code and code < 0 else f"status {code}"
        return Reply(error=f"OpenCompass ended with {how}: {last_words(log) if log.exists() else ''}")

    def _reply_file(self, number: int) -> Path:
        return self.scratch / f"reply-{number}.json"

"""Runs a script as `python SCRIPT` would, with its imports redirected."""

import builtins
import contextlib
import os
import signal
import sys
import threading
import types
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from onward._frontends.scripts.caller import conclude_all
from onward._frontends.scripts.redirect import redirect_imports
from onward._frontends.scripts.script import ENDING
from onward._protocol.errors import OnwardError
from onward._views.progress import say

_STOP_LIMIT_S = 4.5  # schedulers and users are promised 5
_FATAL_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)


def execute(script: Path, args: Sequence[str], *, interrupted_status: int) -> object:
    """Return what to pass to `sys.exit`."""
    try:
        source = script.read_bytes()
    except OSError as error:
        raise OnwardError(f"Cannot read the script {script}: {error.strerror}.") from None
    module = _as_main(script, args)
    _handle_signals(interrupted_status)
    status = _run(source, module)
    ENDING.succeeded = status in (None, 0)
    if ENDING.interrupted:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # a second Ctrl-C must not cut the clean-up short
        return interrupted_status
    return 1 if ENDING.succeeded and ENDING.faulted else status


def _as_main(script: Path, args: Sequence[str]) -> types.ModuleType:
    """Unlike runpy's, it stays `__main__` for the threads and exit handlers that outlast its last line."""
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(module).update(__file__=str(script.absolute()), __builtins__=builtins)
    sys.argv = [str(script), *args]
    sys.path[0 : 0 if getattr(sys.flags, "safe_path", False) else 1] = [str(script.resolve().parent)]
    redirect_imports()
    return module


def _run(source: bytes, module: types.ModuleType) -> object:
    try:
        exec(compile(source, str(module.__file__), "exec", dont_inherit=True), vars(module))
    except SystemExit as leaving:
        return leaving.code
    except KeyboardInterrupt:
        ENDING.interrupted = True
        return 1
    except OnwardError as error:
        if not ENDING.faulted:  # else it has been said
            say(f"onward: {error}")
        return 1
    except BaseException as error:
        scripts_own = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(scripts_own), scripts_own)
        return 1
    return 0


def _handle_signals(status: int) -> None:
    """As in Python, the script may catch Ctrl-C, and the other signals end it where it stands."""

    def interrupt(_number: int, _frame: object) -> NoReturn:
        ENDING.interrupted = True
        raise KeyboardInterrupt

    def stop(_number: int, _frame: object) -> NoReturn:
        ENDING.interrupted = True
        _set_fatal_signals(signal.SIG_IGN, where=stop)
        # In a thread, since this one may have been stopped while it held a lock that closing needs.
        closing = threading.Thread(target=_close, daemon=True)
        closing.start()
        closing.join(_STOP_LIMIT_S)
        os._exit(status)

    signal.signal(signal.SIGINT, interrupt)
    for number in _FATAL_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, stop)
    os.register_at_fork(after_in_child=lambda: _set_fatal_signals(signal.SIG_DFL, where=stop))


def _set_fatal_signals(handler: signal.Handlers, *, where: object) -> None:
    for number in _FATAL_SIGNALS:
        if signal.getsignal(number) is where:
            signal.signal(number, handler)


def _close() -> None:
    conclude_all()
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()

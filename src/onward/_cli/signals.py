"""The signals that ask a command to stop: Ctrl-C, a scheduler's notice, a closed terminal."""

import signal
from collections.abc import Callable

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)


class Interrupted(BaseException):
    """Not KeyboardInterrupt, which the command line library would turn into an exit code of its own."""


def on_interrupt(action: Callable[[], None]) -> None:
    """It is called once. Later signals must not cut the clean-up short, or change the exit code."""

    def handle(_number: int, _frame: object) -> None:
        # Python puts its handlers back to the default as it exits, but goes on ignoring.
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        action()

    for number in _SIGNALS:
        under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not under_nohup:
            signal.signal(number, handle)


def raise_on_interrupt() -> None:
    def interrupt() -> None:
        raise Interrupted

    on_interrupt(interrupt)

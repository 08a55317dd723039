"""A deadline for a call that cannot be given one."""

import threading
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

T = TypeVar("T")


def within(limit_s: float, call: Callable[[], T]) -> T:
    """Raises TimeoutError. The call is left to a daemon, which cannot keep the program from ending."""
    answer: futures.Future[T] = futures.Future()

    def make_call() -> None:
        try:
            answer.set_result(call())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=make_call, daemon=True).start()
    if not futures.wait([answer], limit_s).done:
        raise TimeoutError(f"no answer in {limit_s:g} s")
    return answer.result()

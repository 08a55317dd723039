"""A user's generator is read in the user's own thread, ahead of the results. This is for those that wait."""

import contextlib
import gc
import logging
import queue
import threading
from collections.abc import Iterator
from types import BuiltinMethodType, GeneratorType, MethodType

_BLOCKED_S = 10.0
_DEPTH = 6  # through `map`, `zip` and generators that read other generators
_THREAD_TOOLS = (queue.Queue, queue.SimpleQueue, threading.Event, threading.Condition, threading.Semaphore)
_WARNING = (
    "The generator of rows has been waiting for %d s. Onward reads it in your thread, ahead of the results, "
    "so it must not wait for one of them. If it does, hand them to it through a queue.Queue of its own."
)

_watch = threading.local()


def waits_for_threads(rows: object, depth: int = _DEPTH) -> bool:
    """Whether it holds a queue or the like. It then gets a thread, so that it may wait for results."""
    if isinstance(rows, _THREAD_TOOLS):
        return True
    held: list[object] = []
    if isinstance(rows, GeneratorType) and (frame := rows.gi_frame):
        held = [*frame.f_locals.values(), *map(frame.f_globals.get, rows.gi_code.co_names)]
    elif isinstance(rows, Iterator | MethodType | BuiltinMethodType):
        held = gc.get_referents(rows)
    elif isinstance(rows, tuple) and depth < _DEPTH:  # where `map` and `zip` keep their iterators
        held = list(rows[:_DEPTH])
    return depth > 0 and any(waits_for_threads(each, depth - 1) for each in held)


@contextlib.contextmanager
def warn_if_blocked() -> Iterator[None]:
    timer = _watch.timer = threading.Timer(
        _BLOCKED_S, logging.getLogger("onward").warning, (_WARNING, _BLOCKED_S)
    )
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def excuse_the_wait() -> None:
    """The generator that is being read, if any, waits for another job of Onward's."""
    if timer := getattr(_watch, "timer", None):
        timer.cancel()

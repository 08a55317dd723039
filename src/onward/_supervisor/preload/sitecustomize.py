"""Runs first in every Python process of an engine, so that it can give its stacks without ptrace.

It may run in another environment and an older Python, so it uses the standard library alone.
"""

import contextlib
import faulthandler
import importlib.machinery
import importlib.util
import os
import sys


def _offer_stacks() -> None:
    with contextlib.suppress(OSError, KeyError, RuntimeError):
        path = f"{os.environ['ONWARD_STACKS']}/{os.getpid()}"
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        faulthandler.register(int(os.environ["ONWARD_STACK_SIGNAL"]), fd, all_threads=True)
        faulthandler.enable()


def _run_the_hidden_sitecustomize() -> None:
    sys.path[:] = [folder for folder in sys.path if f"{folder}/sitecustomize.py" != __file__]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    _offer_stacks()
    os.register_at_fork(after_in_child=_offer_stacks)
    _run_the_hidden_sitecustomize()

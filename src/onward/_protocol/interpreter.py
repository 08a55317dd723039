"""How Onward starts one of its own modules in a child."""

import sys
from pathlib import Path

# `python -m` would put the working folder first on the path, where a user's random.py hides the real one.
# Onward's own folder goes last, for a parent that found it through a change to sys.path.
_RUN_MODULE = (
    "import runpy, sys; sys.path[:] = [*filter(None, sys.path), sys.argv.pop(2)]; "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


def python_running(module: str) -> list[str]:
    return [sys.executable, "-c", _RUN_MODULE, module, str(Path(__file__).parents[2])]

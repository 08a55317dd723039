"""Makes `import vllm` and `import lmdeploy` give the drop-ins.

It works through `sys.path` alone. multiprocessing hands that on to a script's own workers, whereas
an engine inherits only the environment, and so finds the real package.
"""

import importlib
import pkgutil
import sys
from collections.abc import Sequence
from pathlib import Path


def redirect_imports() -> None:
    sys.path.insert(0, str(Path(__file__).with_name("redirected")))


def stand_in(library: str) -> None:
    """Give each public module a second name, so that there is one of each class."""
    package = sys.modules[library] = importlib.import_module(f"onward.compat.{library}")
    for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        if "._" not in found.name:
            sys.modules[found.name.removeprefix("onward.compat.")] = importlib.import_module(found.name)
    sys.meta_path.insert(0, _NothingElse(library))


class _NothingElse:
    def __init__(self, library: str) -> None:
        self._library = library

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        if name.startswith(f"{self._library}."):
            raise ModuleNotFoundError(
                f"Onward stands in for {self._library}'s offline API, which {name} is no part of. "
                "Remove the import, or run the script without `onward exec`.",
                name=name,
            )

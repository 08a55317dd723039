"""Fetches the weights, and then becomes the server.

This way a download runs under the start-up watchdog, on the replica's own machine, and ranks never race
for it: they are given a folder.
"""

import os
import shlex
import sys
from pathlib import Path

import msgspec

from onward._engines.servers.catalog import recipe_for
from onward._engines.servers.fetching import site_for
from onward._protocol.errors import OnwardError
from onward._protocol.settings import Settings


def main(order: str, port: str) -> None:
    recipe = recipe_for(msgspec.json.decode(order, type=Settings))
    argv = recipe.argv(site_for(recipe, int(port)))
    # As if its environment were active: engines call ninja and other programs of theirs by name.
    path = os.pathsep.join([str(Path(argv[0]).parent), *os.get_exec_path()])
    shown = [argv[0], "-m", *argv[4:]] if argv[1] == "-c" else argv
    print(f"[onward] {shlex.join(shown)}", flush=True)
    os.execve(argv[0], argv, {**recipe.variables(), **os.environ, **recipe.forced_variables(), "PATH": path})


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except OnwardError as error:
        sys.exit(f"Error: {error}")

"""`onward run`."""

from typing import Annotated, Any

import typer
from typer import Argument, Option

from onward._cli.flags import with_flags
from onward._protocol.options import ENGINE_FLAGS, JOB_FLAGS, given


@with_flags(*JOB_FLAGS, *ENGINE_FLAGS)
def run(
    inputs: Annotated[
        list[str],
        Argument(metavar="INPUT", help="Files, folders or globs: JSONL, JSON, CSV, TSV, Parquet or text."),
    ],
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check everything, and show a rendered prompt.")
    ] = False,
    **flags: Any,
) -> None:
    """Run a batch job, or resume it.

    Exits with 0 if every row is ok, 3 if some ended as errors, 75 if interrupted, and 1 if it cannot proceed.
    """
    from onward._cli import running

    raise typer.Exit(running.run(inputs, given(flags), dry_run=dry_run))

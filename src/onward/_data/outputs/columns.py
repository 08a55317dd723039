"""The columns of a table whose rows need not have the same fields."""

from collections.abc import Iterable

from onward._data.outputs.records import Layout
from onward._protocol.errors import OnwardError

MAX_COLUMNS = 16_000  # about all that a spreadsheet has


def check_width(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise OnwardError(
            f"The rows have more than {MAX_COLUMNS:,} different fields, too many for a table. "
            "The results are kept: write them to a .jsonl file with `onward export`."
        )


def in_order(names: Iterable[str], layout: Layout) -> list[str]:
    """As first seen, with Onward's own last."""
    own = (layout.response, layout.summary)
    return [name for name in names if name not in own] + list(own)

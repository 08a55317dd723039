"""How large a row may be. Beyond these it is refused, so that one row cannot exhaust the coordinator."""

MAX_ROW_CHARS = 64 << 20  # a million-token prompt has 4 million; a photograph as a data URL, 20 million
MAX_DEPTH = 128  # levels of lists and objects; JSON schemas reach 20, and Python's stack ends at 1,000

TOO_LARGE = f"the row is larger than the limit of {MAX_ROW_CHARS >> 20} MiB"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels"

# To go on after a row means reading to its end, and a small archive can hold one of many gigabytes.
MAX_SKIPPED_CHARS = 4 * MAX_ROW_CHARS


class EndlessRowError(Exception):
    """The file cannot be read beyond it."""

    def __init__(self, place: str) -> None:
        super().__init__(
            f"{place}: the row goes on for more than {MAX_SKIPPED_CHARS >> 20} MiB, and a row's limit is "
            f"{MAX_ROW_CHARS >> 20} MiB. Take it out, or check that this is the right file"
        )

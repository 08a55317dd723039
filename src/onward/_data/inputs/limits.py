"""How large a row may be. Beyond these it is refused, so that one row cannot exhaust the coordinator."""

MAX_ROW_CHARS = 64 << 20  # a million-token prompt has 4 million; a photograph as a data URL, 20 million
MAX_DEPTH = 128  # levels of lists and objects; JSON schemas reach 20, and Python's stack ends at 1,000

TOO_LARGE = f"the row is larger than the limit of {MAX_ROW_CHARS >> 20} MiB"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels"

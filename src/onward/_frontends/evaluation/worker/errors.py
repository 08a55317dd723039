"""Why a benchmark or a model cannot be used, in one line for the user."""

_SHOWN_CHARS = 400


class UnusableError(Exception):
    """Its message says what is wrong and what to do."""


def describe(error: BaseException) -> str:
    if isinstance(error, UnusableError):
        return str(error)
    text = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(":")
    return text if len(text) <= _SHOWN_CHARS else f"{text[:_SHOWN_CHARS]} ..."

"""What a check has to say."""

import re
from enum import Enum

from msgspec import Struct

from onward._diagnosis.causes import CAUSES
from onward._protocol.errors import OnwardError
from onward._protocol.settings import EngineSettings

# With any of these, an engine holds the model in a way that the checks do not work out.
_OWN_LAYOUT = re.compile(
    r"quant|offload|parallel|load.format|model.format|nnodes|executor|override|config|device|^--?[pdet]p\b|-dp-"
)


class Level(str, Enum):
    OK = "ok"
    WARNING = "warning"
    FATAL = "fatal"


class Finding(Struct, frozen=True):
    level: Level
    text: str
    fix: str = ""
    cause: str | None = None  # an id from the table of causes

    @property
    def fatal(self) -> bool:
        return self.level is Level.FATAL

    @property
    def line(self) -> str:
        return f"{self.text} {self.fix}".strip()


def fine(text: str) -> Finding:
    return Finding(Level.OK, text)


def problem(
    cause: str | None, text: str, fix: str = "", *, fatal: bool = False, engine: str | None = None
) -> Finding:
    """Without a fix of its own, it takes the cause's, in the engine's flags."""
    fix = fix or (" ".join(CAUSES[cause].steps(engine)) if cause else "")
    return Finding(Level.FATAL if fatal else Level.WARNING, text, fix, cause)


def refusal(error: OnwardError, cause: str | None = None) -> Finding:
    """Of such an error's sentences, the last says what to do."""
    text, _, fix = str(error).rpartition(". ")
    return Finding(Level.FATAL, f"{text}." if text else fix, fix if text else "", cause)


def has_usual_layout(engine: EngineSettings) -> bool:
    """Whether the engine loads the weights as they are, split over `tp` GPUs of this host."""
    return not any(_OWN_LAYOUT.search(arg) for arg in engine.args)


def size(count_bytes: float) -> str:
    return f"{count_bytes / 2**30:,.1f} GiB" if count_bytes >= 2**30 else f"{count_bytes / 2**20:,.0f} MiB"

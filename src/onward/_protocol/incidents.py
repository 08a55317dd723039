"""What went wrong with an engine, and what was learned from it.

`Incident` and `Lessons` are stored in job folders: add fields with defaults, and rename nothing.
"""

from collections.abc import Callable
from enum import Enum

from msgspec import Struct
from msgspec.structs import replace

from onward._protocol.remedies import Remedy
from onward._protocol.results import ErrorCode

NODE_LOST = "node-lost"  # as a cause


class Kind(str, Enum):
    CRASH = "crash"
    STALL = "stall"
    CORRUPT = "corrupt"


class Verdict(str, Enum):
    ROW = "row"
    LOAD = "load"
    DEVICE = "device"
    ENVIRONMENT = "environment"
    UNKNOWN = "unknown"


class Fault(Struct, frozen=True, kw_only=True, tag=True):
    """What a supervisor saw. The coordinator makes an incident of it."""

    kind: Kind
    summary: str
    cause: str = "unknown"  # an id from the table of causes
    rank: int | None = None
    silent_s: float = 0.0
    rows: tuple[int, ...] = ()  # taken off the engine unfinished, the likeliest culprit first
    exit_code: int | None = None  # negative for a signal
    engine_lives: bool = False  # only `rows` were stuck, and the engine goes on
    stuck_again: bool = False  # only `rows` were stuck, but the engine is replaced, as it is the second time
    evidence: dict[str, str] = {}  # file name to text, without secrets


class Incident(Struct, frozen=True, kw_only=True):
    """Recorded when it happens, and again when the verdict is in."""

    number: int
    at: float
    kind: Kind
    replica: str
    rank: int | None
    cause: str
    summary: str
    verdict: Verdict = Verdict.UNKNOWN
    rows: tuple[int, ...] = ()  # those convicted
    remedy: str | None = None
    advice: str | None = None
    silent_s: float
    evidence: str  # a folder, relative to the job's


class Trial(Struct, kw_only=True):
    """Suspect rows that are to run together, with nothing else on the engine."""

    rows: list[int]  # those that have not passed yet
    size: int
    incidents: list[int]  # every failure that led here, the latest last
    strikes: int = 0  # failures of a row on its own
    stalls: int = 0  # at this same point; each doubles the deadline
    parent_load: int = 0  # the size of the trial that this was split from, until a part of it fails
    probed: bool = False  # a row passes only with a good probe after it


class Conviction(Struct, frozen=True):
    row: int
    code: ErrorCode
    incidents: list[int]


class Applied(Struct, frozen=True):
    remedy: Remedy
    cause: str
    incident: int


class Lessons(Struct, kw_only=True):
    """All that a resume must know so as not to repeat the same crashes."""

    trials: list[Trial] = []
    accused: list[Conviction] = []  # guilty, unless it turns out that no row can pass
    unexplained: int = 0  # failures that did not recur
    load_limit: int | None = None  # rows in flight, lowered after an experiment
    remedies: list[Applied] = []  # those in force
    # Why earlier runs gave up. The next one goes further before it does.
    most_accused: int = 0
    stopped_for: tuple[str, ...] = ()  # causes

    def suspects(self) -> set[int]:
        """The rows that must not be run in the ordinary way."""
        return {row for trial in self.trials for row in trial.rows} | {each.row for each in self.accused}

    def renumbered(self, new_row: Callable[[int], int | None]) -> "Lessons":
        """Without the suspects that have no new number."""
        trials = [
            replace(trial, rows=[row for row in map(new_row, trial.rows) if row is not None])
            for trial in self.trials
        ]
        accused = [replace(each, row=row) for each in self.accused if (row := new_row(each.row)) is not None]
        trials = [trial for trial in trials if trial.rows]
        return replace(self, trials=trials, accused=accused, remedies=list(self.remedies))

"""The shape of an entry in the table of causes."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import Literal

from onward._diagnosis.causes.flags import spell
from onward._protocol.incidents import Verdict
from onward._protocol.remedies import Remedy


class Retry(Enum):
    YES = "yes"  # a plain restart may help
    WITH_REMEDY = "with-remedy"  # only after one of the cause's remedies
    NO = "no"  # stop at once


class Weight(IntEnum):
    """How much one line proves."""

    HINT = 0  # healthy runs print it too, so it is only ever a suspicion
    OMEN = 1  # a warning that is the cause if the log shows neither recovery nor another failure
    ERROR = 2  # a failure, unless the line calls itself a warning or the engine works on
    PROOF = 3  # no process survives it


@dataclass(frozen=True, eq=False)
class Sign:
    """Something that a library prints. `text` is literal, the rest are patterns, and all ignore case."""

    text: str
    weight: Weight = Weight.ERROR
    line: str | None = None  # the line must match this too
    unless: str | None = None  # and not this
    test: Callable[[str], bool] | None = None  # for a line whose numbers decide
    beside: tuple[str, ...] = ()  # literals, of which the log must hold one
    not_beside: tuple[str, ...] = ()  # and of which it must hold none
    times: int = 1  # fewer sightings are only a hint


@dataclass(frozen=True, kw_only=True, eq=False)
class Cause:
    id: str
    meaning: str
    fault: Literal["row", "replica", "configuration", "environment", "device"]
    verdict: Verdict  # what a job may assume before any experiment
    retry: Retry
    remedies: tuple[Remedy, ...] = ()  # in the order to try
    signs: tuple[Sign, ...]
    masks: tuple[str, ...] = ()  # causes that produce these signs too, and so win when both are seen
    secondary: bool = False  # it follows faults of every kind, so any earlier one wins
    fixes: tuple[str, ...]  # sentences; one with a {flag} is left out for an engine that lacks the flag
    source: str

    def steps(self, engine: str | None) -> list[str]:
        return [step for fix in self.fixes if (step := spell(fix, engine))]

    def advice(self, engine: str | None) -> str:
        return " ".join((self.meaning, *self.steps(engine)))

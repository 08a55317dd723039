"""What happened to the rows that did not simply run."""

from collections import Counter
from enum import Enum

from onward._views.words import counted

_SHOWN_ROWS = 3  # of each kind


class Fate(Enum):
    NO_QUESTION = "had an empty question"
    NO_LABEL = "had no label, or one that is not text"
    PROMPT_CUT = "lost the end of the prompt to --cutoff_len, as in LLaMA-Factory"
    LABEL_CUT = "lost the end of the label to --cutoff_len, as in LLaMA-Factory"
    DROPPED = "left out of the output, as in LLaMA-Factory"
    UNUSABLE = "left out of the output as unusable"
    FAILED = "written with an empty `predict` and an `error`"
    ANSWER_CUT = "reached the token limit before the answer ended"


class Tally:
    def __init__(self) -> None:
        self.counts: Counter[Fate] = Counter()
        self._firsts: dict[Fate, list[str]] = {fate: [] for fate in Fate}

    def add(self, fate: Fate, detail: str | None = None) -> None:
        self.counts[fate] += 1
        if detail and len(self._firsts[fate]) < _SHOWN_ROWS:
            self._firsts[fate].append(detail)

    def lines(self) -> list[str]:
        lines = []
        for fate in filter(self.counts.get, Fate):
            firsts = self._firsts[fate]
            lines += [f"{counted(self.counts[fate], 'row')} {fate.value}{':' if firsts else '.'}"]
            lines += [f"  {detail}" for detail in firsts]
            if firsts and (more := self.counts[fate] - len(firsts)):
                lines.append(f"  and {more:,} more")
        return lines

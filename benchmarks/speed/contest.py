"""Runs the sides of one comparison in turn, and checks that they did the same work."""

import json
import math
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.speed.sides import Model

_SCORE_TOLERANCE = 0.05  # of a log-probability; bfloat16 rounds each token's by up to a few tenths
_SCORE_FLOOR = 0.5
_EXACT_SCORE = 1e-4  # sums of the same float32 numbers, in another order


@dataclass(frozen=True)
class Line:
    """Of the table."""

    work: str
    peer: str
    theirs: str
    ours: str
    ratio: str
    whole: str
    target: str


def spread(values, form):
    low, high = min(values), max(values)
    return f"{statistics.median(values):{form}}" + (f" ({low:{form}} to {high:{form}})" if low < high else "")


def verdict(target, met):
    return f"{target}: {'met' if met else '**missed**'}"


@dataclass(frozen=True)
class Bench:
    model: Model
    vision_model: Model | None
    scale: float
    rounds: int
    search: bool

    def scaled(self, count):
        return max(1, round(count * self.scale))

    def race(self, rows, ours, peers, *, model=None, exact=False):
        """Return each side's runs by its name. A peer is a list of its settings, the best known first.

        `exact` is for a model that does not round: the sides must then give the very same texts and scores.
        """
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "rows.jsonl")
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))

            def once(side):
                run = side.run(model or self.model, path, Path(tempfile.mkdtemp(dir=folder)))
                about = f"{getattr(side, 'setting', '')} {side.variables or ''}" if self.search else ""
                print(
                    f"  {side.name}: {run.steady_s:.2f} s, whole {run.whole_s:.1f} s {about}", file=sys.stderr
                )
                return run

            searched = self.search and peers
            best = [
                min(each, key=lambda peer: once(peer).steady_s) if searched else each[0] for each in peers
            ]
            sides = [*ours, *best]
            runs = {side.name: [] for side in sides}
            for number in range(self.rounds):
                for side in reversed(sides) if number % 2 else sides:
                    runs[side.name].append(once(side))
        first = runs[ours[0].name][0]
        for name, own in runs.items():
            for run in own:
                if not _agree(run.answers, first.answers, exact) or (exact and run.texts != first.texts):
                    sys.exit(f"{name} and {ours[0].name} did not give the same answers.")
                if run.texts and run.texts != first.texts:
                    same = sum(a == b for a, b in zip(run.texts, first.texts, strict=True))
                    print(f"  {name}: {same} of {len(rows)} texts are as in the first run", file=sys.stderr)
        return runs


def _agree(first, second, exact):
    if isinstance(first, list):
        return len(first) == len(second) and all(map(_agree, first, second, [exact] * len(first)))
    if isinstance(first, int):
        return first == second
    if exact:
        return abs(first - second) <= _EXACT_SCORE
    return math.isclose(first, second, rel_tol=_SCORE_TOLERANCE, abs_tol=_SCORE_FLOOR)


def compared(work, runs, peer, *, target, amount, unit, ours="Onward"):
    """The ratio is taken round by round, so that a machine whose speed drifts does not bend it."""
    ratios = [theirs.steady_s / own.steady_s for own, theirs in zip(runs[ours], runs[peer], strict=True)]
    form = ",.0f" if amount / runs[peer][0].steady_s >= 100 else ".3g"
    rates = [
        f"{spread([amount / run.steady_s for run in runs[name]], form)} {unit}/s" for name in (peer, ours)
    ]
    whole = [f"{statistics.median(run.whole_s for run in runs[name]):.0f} s" for name in (peer, ours)]
    outcome = verdict(target, statistics.median(ratios) >= target) if target else "none"
    return Line(work, peer, *rates, spread(ratios, ".2f"), ", ".join(whole), outcome)

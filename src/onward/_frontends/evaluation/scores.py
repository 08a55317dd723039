"""What each score rests on: its rows, how many of them were answered in full, and its interval."""

import contextlib
import csv
import io
import math
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec
from msgspec import Struct

from onward._frontends.evaluation.intervals import Interval, interval_of, interval_of_mean
from onward._frontends.evaluation.replies import Group, Recorded, Replayed


class Coverage(Struct, frozen=True):
    """Kept in the run's folder for each benchmark, so that `-m viz` has it too."""

    rows: int
    failed: int
    cut_off: int
    intervals: dict[str, Interval]  # by metric
    notes: list[str]
    first_error: str | None = None


class Score(Struct, frozen=True):
    """An entry of scores.json. Those who read it rely on these names."""

    model: str
    dataset: str
    metric: str
    score: float
    rows: int
    coverage: float  # the share of rows that were answered
    cut_off: float  # the share that ran into the output limit
    interval: Interval | None
    note: str


def coverage_of(recorded: Recorded, replayed: Replayed) -> Coverage:
    intervals = {metric: found for metric, parts in replayed.parts.items() if (found := interval_of(parts))}
    return Coverage(
        recorded.rows, replayed.failed, replayed.cut_off, intervals, recorded.notes, replayed.first_error
    )


def read_coverage(file: Path) -> Coverage | None:
    with contextlib.suppress(FileNotFoundError, ValueError):
        return msgspec.json.decode(file.read_bytes(), type=Coverage)
    return None


def scores_of(
    model: str,
    figures: Mapping[str, Mapping[str, float | None]],
    coverages: Mapping[str, Coverage],
    groups: Mapping[str, Group],
) -> list[Score]:
    """Each benchmark's metrics, and each group's headline. A group must come after its members."""
    known = dict(coverages)
    headlines: dict[str, tuple[float, Interval | None]] = {}
    scores = []
    for name, metrics in figures.items():
        own = {
            metric: value for metric, value in metrics.items() if value is not None and math.isfinite(value)
        }
        if (
            own
            and name not in coverages
            and name in groups
            and groups[name].weights.keys() <= headlines.keys()
        ):
            own = dict([own.popitem()])  # the mean of its members' headlines is listed last
            known[name] = _of_group(groups[name], next(iter(own)), known, headlines)
        if not own or not (basis := known.get(name)):
            continue
        shares = (basis.rows, 1 - basis.failed / basis.rows, basis.cut_off / basis.rows)
        for metric, value in own.items():
            interval = basis.intervals.get(metric)
            headlines.setdefault(name, (value, interval))
            scores.append(Score(model, name, metric, value, *shares, interval, "; ".join(basis.notes)))
    return scores


def _of_group(
    group: Group,
    metric: str,
    known: Mapping[str, Coverage],
    headlines: Mapping[str, tuple[float, Interval | None]],
) -> Coverage:
    members = [known[name] for name in group.weights]
    weighed = [
        (headlines[name][0], interval, weight)
        for name, weight in group.weights.items()
        if (interval := headlines[name][1])
    ]
    return Coverage(
        rows=sum(member.rows for member in members),
        failed=sum(member.failed for member in members),
        cut_off=sum(member.cut_off for member in members),
        intervals={metric: interval_of_mean(weighed)}
        if group.is_mean and len(weighed) == len(members)
        else {},
        notes=["some members are partial"] * any(member.notes for member in members),
    )


def as_csv(scores: Iterable[Score]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(
        ["model", "dataset", "metric", "score", "low", "high", "rows", "coverage", "cut_off", "note"]
    )
    for each in scores:
        bounds = [f"{bound:.2f}" for bound in each.interval] if each.interval else ["", ""]
        shares = f"{each.coverage:.4f}", f"{each.cut_off:.4f}"
        writer.writerow(
            [
                each.model,
                each.dataset,
                each.metric,
                f"{each.score:.2f}",
                *bounds,
                each.rows,
                *shares,
                each.note,
            ]
        )
    return text.getvalue()


def as_table(scores: Iterable[Score], groups: Mapping[str, Group]) -> str:
    """Headline metrics only, and a group in place of its members."""
    headlines: dict[tuple[str, str], Score] = {}
    for each in scores:
        headlines.setdefault((each.model, each.dataset), each)
    folded = {
        (model, member) for model, name in headlines if name in groups for member in groups[name].weights
    }
    table = [["model", "dataset", "metric", "score", "95% interval", "rows", "answered", "cut off", ""]]
    for key, each in headlines.items():
        if key not in folded:
            interval = "{:.2f} to {:.2f}".format(*each.interval) if each.interval else "-"
            figures = (
                f"{each.score:.2f}",
                interval,
                f"{each.rows:,}",
                f"{each.coverage:.1%}",
                f"{each.cut_off:.1%}",
            )
            table.append([*key, each.metric, *figures, each.note])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    sides = "<<<>>>>><"
    lines = (
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, sides, widths, strict=True))
        for row in table
    )
    return "\n".join(line.rstrip() for line in lines)

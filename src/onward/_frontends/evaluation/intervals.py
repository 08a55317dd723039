"""95% intervals of scores that are means, on OpenCompass's scale of 0 to 100."""

import math
from collections.abc import Sequence

Interval = tuple[float, float]

_Z = 1.959964
_T_FOR_FEW = (12.706, 4.303, 3.182, 2.776)  # by degrees of freedom, where the series below is poor


def interval_of(parts: Sequence[tuple[float, int]]) -> Interval | None:
    """Each part is the mean score of some rows, and their count."""
    rows = sum(size for _, size in parts)
    if len(parts) < 2:
        return None
    mean = math.fsum(score * size for score, size in parts) / rows
    is_pass_or_fail = rows == len(parts) and all(score in (0, 100) for score, _ in parts)
    if is_pass_or_fail or mean in (0, 100):
        return _wilson(mean / 100, rows)
    variance = math.fsum(size * (score - mean) ** 2 for score, size in parts) / (len(parts) - 1)
    return _around(mean, _t(len(parts) - 1) * math.sqrt(variance / rows), [score for score, _ in parts])


def interval_of_mean(members: Sequence[tuple[float, Interval, float]]) -> Interval:
    """Each member is an independent score, its interval and its weight."""
    total = sum(weight for _, _, weight in members)
    mean = math.fsum(score * weight for score, _, weight in members) / total
    # The longer side of each, since that of a few rows is lopsided.
    reach = math.hypot(*(max(high - own, own - low) * weight / total for own, (low, high), weight in members))
    return _around(mean, reach, [score for score, _, _ in members])


def _wilson(share: float, rows: int) -> Interval:
    pull = _Z**2 / rows
    centre = (share + pull / 2) / (1 + pull)
    reach = _Z * math.sqrt((share * (1 - share) + pull / 4) / rows) / (1 + pull)
    return _around(100 * centre, 100 * reach, [])


def _t(freedom: int) -> float:
    """Student's quantile, by the first terms of its Cornish-Fisher expansion."""
    if freedom <= len(_T_FOR_FEW):
        return _T_FOR_FEW[freedom - 1]
    return _Z + 2.372272 / freedom + 2.822499 / freedom**2 + 2.555850 / freedom**3


def _around(mean: float, reach: float, scores: list[float]) -> Interval:
    if all(0 <= score <= 100 for score in scores):
        return max(0.0, mean - reach), min(100.0, mean + reach)
    return mean - reach, mean + reach

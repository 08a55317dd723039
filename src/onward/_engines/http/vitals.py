"""What a server shows of itself: its model, and the titles of its processes."""

import json
import re
from collections.abc import Mapping

from onward._engines.http.dialect import Listing


def read_listing(data: bytes, model: str) -> Listing:
    try:
        listed = json.loads(data)["data"]
        entry = listed[0] if len(listed) == 1 else next(entry for entry in listed if entry["id"] == model)
        owner, context = entry.get("owned_by"), entry.get("max_model_len")
    except (ValueError, LookupError, TypeError, AttributeError, StopIteration, RecursionError):
        return Listing()
    return Listing(str(owner), context if type(context) is int and context > 0 else None)


def ranks_by_title(titles: Mapping[int, str], pattern: str, count: int) -> list[int] | None:
    """Titles such as VLLM::Worker_PP1_TP0 hold a rank's coordinates, the outermost first."""
    places = {
        pid: [int(number) for number in re.findall(r"\d+", title[0])]
        for pid, text in titles.items()
        if (title := re.match(pattern, text))
    }
    ranks: dict[tuple[int, ...], int] = {}
    for pid in sorted(places):  # a rank's own forks come later, under the same title
        ranks.setdefault(tuple(places[pid]), pid)
    return [ranks[place] for place in sorted(ranks)] if len(ranks) >= count else None

"""Turns the calls that a benchmark makes of its model into Onward's requests, and back. Imports no library.

OpenCompass scores each candidate as a text of its own. Here the texts of a row become one request: the
tokens that they share, and an ending for each.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Generation:
    tokens: Sequence[int]
    sampling: Json


@dataclass(frozen=True, slots=True)
class NextToken:
    """How likely is each of `choices` to follow?"""

    tokens: Sequence[int]
    choices: Sequence[int]


@dataclass(frozen=True, slots=True)
class Perplexity:
    tokens: Sequence[int]
    pad: int | None  # OpenCompass takes any such token for padding, even inside the text
    masked: int = 0  # leading tokens that do not count

    def counts(self, place: int) -> bool:
        return place >= max(1, self.masked) and self.tokens[place] != self.pad

    def loss(self, outcome: Json, ending: int) -> float:
        """The sum over all tokens but the first, divided by the count of all, as OpenCompass has it."""
        stem = outcome["prompt_logprobs"]
        logprobs = [logprob for place, logprob in enumerate(stem) if self.counts(place)]
        logprobs += [outcome["scores"][ending]["logprob"]] if self.counts(len(stem)) else []
        length = sum(token != self.pad for token in self.tokens) - self.masked
        return math.nan if None in logprobs or not length else -math.fsum(logprobs) / length


Call = Generation | NextToken | Perplexity


class Slot(NamedTuple):
    """Where the answer to a call is."""

    request: int
    ending: int


def requests_for(calls: Sequence[Call], rows: int) -> tuple[Iterator[Json], list[Slot]]:
    """Inferencers go over all rows once for each label, so a call's row is its place modulo `rows`.

    Nothing but the sharing of work, and the count of failed rows, depends on that.
    """
    bundles = [bundle for row in range(rows) for bundle in _bundles(calls, range(row, len(calls), rows))]
    slots = {
        place: Slot(number, ending)
        for number, bundle in enumerate(bundles)
        for ending, place in enumerate(bundle)
    }
    requests = ({"row": each[0] % rows, **_request([calls[place] for place in each])} for each in bundles)
    return requests, [slots[place] for place in range(len(calls))]


def _bundles(calls: Sequence[Call], places: range) -> list[list[int]]:
    """An engine gives one sum for an ending, so either all of its tokens must count, or none."""
    texts = [call for place in places if isinstance(call := calls[place], Perplexity)]
    stem = _stem_length(texts) if texts and len(texts) == len(places) else 0
    if stem and all(len(set(map(text.counts, range(stem, len(text.tokens))))) == 1 for text in texts):
        return [list(places)]
    return [[place] for place in places]


def _stem_length(texts: Sequence[Call]) -> int:
    """Each text keeps a token for its ending."""
    most = min(len(text.tokens) for text in texts) - 1
    first, last = min(list(text.tokens) for text in texts), max(list(text.tokens) for text in texts)
    return next((place for place in range(most) if first[place] != last[place]), most)


def _request(calls: list[Call]) -> Json:
    first = calls[0]
    if isinstance(first, Generation):
        return {"prompt_ids": list(first.tokens), "sampling": first.sampling, "token_ids": True}
    if isinstance(first, NextToken):
        endings = [[choice] for choice in first.choices]
        return {"prompt_ids": list(first.tokens), "sampling": {}, "continuation_ids": endings}
    stem = _stem_length(calls)
    return {
        "prompt_ids": list(first.tokens[:stem]),
        "sampling": {},
        "continuation_ids": [list(call.tokens[stem:]) for call in calls],
        "prompt_logprobs": True,
    }

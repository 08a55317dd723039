"""From logits to tokens. A draw depends on the seed, the choice and the position, and on nothing else."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from onward._protocol.requests import Sampling

_GROUP_TOKENS = 256  # near the square root of a vocabulary, which makes for the fewest random numbers
_LIKELY_TOKENS = 512  # most nuclei fit in so many, which saves sorting the whole vocabulary
_MIN_TEMPERATURE = 1e-6  # below this the division may overflow, and the draw is greedy anyway


@dataclass(frozen=True)
class Draw:
    row: int  # of the logits
    sampling: Sampling
    key: tuple[int, int, int]  # seed, choice, position


def is_random(sampling: Sampling) -> bool:
    return sampling.temperature >= _MIN_TEMPERATURE and sampling.top_k != 1


def penalise(logits: Tensor, sampling: Sampling, tokens: list[int], written: int) -> None:
    """Change one row in place. The last `written` tokens are the answer so far."""
    if (penalty := sampling.repetition_penalty) != 1:
        seen = torch.tensor(list(set(tokens)), device=logits.device)
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    if written and (sampling.presence_penalty or sampling.frequency_penalty):
        counts = Counter(tokens[-written:])
        costs = [sampling.presence_penalty + sampling.frequency_penalty * n for n in counts.values()]
        logits[list(counts)] -= logits.new_tensor(costs)


def sample(logits: Tensor, draws: list[Draw]) -> dict[int, int]:
    """Return a token for the row of each draw."""
    alike = defaultdict(list)
    for draw in draws:
        each = draw.sampling
        alike[each.temperature, each.top_k, each.top_p, each.min_p].append(draw)
    tokens: dict[int, int] = {}
    for (temperature, top_k, top_p, min_p), group in alike.items():
        rows = [draw.row for draw in group]
        scores = logits[rows].div_(temperature)
        if 0 < top_k < scores.shape[1]:
            scores.masked_fill_(scores < scores.topk(top_k).values[:, -1:], -torch.inf)
        if top_p < 1:
            scores.masked_fill_(scores < _nucleus_floor(scores, top_p, _LIKELY_TOKENS), -torch.inf)
        if min_p:
            scores.masked_fill_(scores < scores.amax(1, keepdim=True) + math.log(min_p), -torch.inf)
        tokens.update(zip(rows, _race(scores, group), strict=True))
    return tokens


def _nucleus_floor(scores: Tensor, top_p: float, candidates: int) -> Tensor:
    """The lowest score among the fewest tokens that hold `top_p` of the probability."""
    best = scores.topk(min(candidates, scores.shape[1])).values
    short = (best - scores.logsumexp(1, keepdim=True)).exp_().cumsum_(1) < top_p
    floor = best.gather(1, short.sum(1, keepdim=True).clamp_(max=best.shape[1] - 1))
    if candidates < scores.shape[1] and (wide := short[:, -1]).any():
        floor[wide] = _nucleus_floor(scores[wide], top_p, candidates * 16)
    return floor


def _race(scores: Tensor, draws: list[Draw]) -> list[int]:
    """The Gumbel-max trick, first among groups of tokens and then within the winner.

    Rounding differs with the batch. That flips a race only on a near tie, whereas it would shift
    every boundary of a cumulative distribution.
    """
    padded = F.pad(scores, (0, -scores.shape[1] % _GROUP_TOKENS), value=-torch.inf)
    groups = padded.view(len(draws), -1, _GROUP_TOKENS)
    count = groups.shape[1]
    noises = [np.random.default_rng(draw.key).gumbel(size=count + _GROUP_TOKENS) for draw in draws]
    noise = torch.from_numpy(np.stack(noises)).to(scores)
    group = (groups.logsumexp(2) + noise[:, :count]).argmax(1)
    member = (groups[torch.arange(len(draws), device=scores.device), group] + noise[:, count:]).argmax(1)
    return (group * _GROUP_TOKENS + member).tolist()

"""A row's sampling: the job's, with the row's own `params` on top, and a seed of its own."""

import hashlib
from typing import Any

from msgspec.structs import replace

from onward._protocol.requests import Sampling

_SEEDS = 2**31  # every server takes a seed below this
_SEED_STRIDE = 0x9E3779B1  # odd, so no two rows share a seed; large, as engines add 1 for each further choice


class RowSampling:
    def __init__(self, job: Sampling, *, seeded: bool) -> None:
        self._seeded = seeded
        self._unseeded = replace(job, seed=None)
        digest = hashlib.blake2b(str(job.seed or 0).encode(), digest_size=8).digest()
        self._first_seed = int.from_bytes(digest, "big")

    def of(self, row: int, params: dict[str, Any] | None = None) -> Sampling:
        sampling = replace(self._unseeded, **params) if params else self._unseeded
        if sampling.temperature == 0 or sampling.seed is not None or not self._seeded:
            return sampling
        return replace(sampling, seed=(self._first_seed + row * _SEED_STRIDE) % _SEEDS)

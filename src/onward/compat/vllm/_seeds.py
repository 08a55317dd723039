"""`LLM(seed=...)`: a script that seeds its engine expects the same samples on every run."""

import hashlib
from collections import Counter

import msgspec
from msgspec.structs import replace

from onward._protocol.requests import Request

_SEED_BYTES = 4  # some servers take no more


class Seeds:
    def __init__(self, seed: int | None) -> None:
        self._seed = seed
        self._occurrences: Counter[bytes] = Counter()

    def apply(self, request: Request) -> Request:
        """By content and occurrence, so that a seed survives a change in the order of the calls."""
        sampling = request.sampling
        if self._seed is None or sampling.seed is not None or not sampling.temperature:
            return request
        content = hashlib.sha256(msgspec.msgpack.encode(request)).digest()
        self._occurrences[content] += 1
        digest = hashlib.sha256(b"%d %d %b" % (self._seed, self._occurrences[content], content)).digest()
        seed = int.from_bytes(digest[:_SEED_BYTES], "little") >> 1
        return replace(request, sampling=replace(sampling, seed=seed))

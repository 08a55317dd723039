"""What a server counts under /metrics, as signs of its progress."""

import math
import re
from dataclasses import dataclass

from onward._engines.interface import Meter

_NUMBER = rb"(?:\{.*\})? +(\d+(?:\.\d*)?(?:[eE][+-]?\d+)?)"


@dataclass(frozen=True, kw_only=True)
class MetricNames:
    work: tuple[str, ...]  # counters that rise while it works
    generated: str | None = None  # one of them that rises with each token, also of unfinished answers
    running: str | None = None  # a gauge of the sequences in its batch


class Counters:
    def __init__(self, names: MetricNames, meter: Meter) -> None:
        self.show_tokens = False  # known once they have counted some, since releases and flags differ
        self._names, self._meter = names, meter
        self._work = 0.0
        self._probe_tokens = 0

    def discount(self, tokens: int) -> None:
        """A probe is about to write at most this many, which are no row's progress."""
        self._probe_tokens += tokens

    def read(self, metrics: bytes) -> None:
        names, meter = self._names, self._meter
        values = {name: total(metrics, name) for name in names.work}
        meter.steps += sum(values.values()) > self._work
        self._work = max(self._work, sum(values.values()))
        if names.generated and (generated := int(values[names.generated])):
            self.show_tokens = True
            meter.counted = max(meter.counted, generated - self._probe_tokens)
        meter.batched = int(total(metrics, names.running)) if names.running else 0


def total(metrics: bytes, name: str) -> float:
    """Over all its labels."""
    value = sum(map(float, re.findall(b"\n" + re.escape(name.encode()) + _NUMBER, b"\n" + metrics)))
    return value if math.isfinite(value) else 0.0


def cache_block_tokens(metrics: bytes) -> int | None:
    """In which steps vLLM reuses a prompt's start. None if it does not, or does not say."""
    labels = re.search(rb"^vllm:cache_config_info\{(.*)\}", metrics, re.M)
    config = dict(re.findall(rb'(\w+)="([^"]*)"', labels[1])) if labels else {}
    size = config.get(b"block_size", b"")
    return int(size) or None if config.get(b"enable_prefix_caching") == b"True" and size.isdigit() else None

"""What the worker's verbs return."""

from typing import Any

from msgspec import Struct


class Config(Struct, frozen=True):
    version: str  # OpenCompass's
    work_dir: str | None
    lark_url: str | None


class Listing(Struct, frozen=True):
    name: str  # the model's `abbr`
    benchmarks: list[str]


class Needs(Struct, frozen=True):
    """What a model's config asks of the engine."""

    path: str
    revision: str | None
    adapter: str | None
    dtype: str
    gpus: int
    trust_remote_code: bool
    library: str  # vllm or lmdeploy, if the config is for one of them
    architecture: dict[str, Any]  # its config.json


class Recorded(Struct, frozen=True):
    rows: int
    longest_prompt: int  # in tokens
    longest_row: int  # a generation's prompt and the room for its answer
    notes: list[str]  # how it falls short of the whole benchmark


class Replayed(Struct, frozen=True):
    failed: int  # rows
    first_error: str | None
    cut_off: int
    parts: dict[str, list[tuple[float, int]]]  # of each metric that is a mean: each part's score and rows


class Group(Struct, frozen=True):
    weights: dict[str, float]  # by member
    is_mean: bool


class Summary(Struct, frozen=True):
    scores: dict[str, dict[str, dict[str, float | None]]]  # by model, benchmark or group, and metric
    groups: dict[str, Group]

"""The scores that `onward eval` leaves in a job folder."""

from pathlib import Path

import msgspec
from msgspec import Struct

from onward._data.inputs.formats import short_name
from onward._protocol.errors import OnwardError


class DatasetScore(Struct, frozen=True):
    model: str
    dataset: str
    metric: str
    score: float | None
    rows: int
    coverage: float  # the share of the rows that were answered
    cut_off: float  # the share that reached their token limit
    interval: tuple[float, float] | None = None
    note: str = ""


def read_scores(folder: Path) -> list[DatasetScore]:
    path = folder / "scores.json"
    try:
        return msgspec.json.decode(path.read_bytes(), type=list[DatasetScore])
    except FileNotFoundError:
        return []
    except (OSError, ValueError, RecursionError) as error:
        raise OnwardError(f"{short_name(path)} cannot be read ({error}). Run `onward eval` again.") from error

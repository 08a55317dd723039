"""Words for the user, from any part of a job."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Notice:
    text: str
    routine: bool = False  # as against something that the user should know about
    once: bool = False  # in a run, however many replicas and engines come to say it


Notify = Callable[[Notice], None]

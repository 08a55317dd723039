"""A finished request is remembered until the next probe comes back right. Without that, it runs again."""

from collections import deque
from typing import NamedTuple

from onward._pool.pending import PendingRequest

_MOST_BYTES = 128 << 20  # for all replicas together; rows with inline images can be large


class _Batch(NamedTuple):
    answers: int  # the engine's count, up to the end of this batch
    requests: list[PendingRequest]
    size_bytes: int


class UnverifiedResults:
    """Of one replica."""

    def __init__(self) -> None:
        self._batches: deque[_Batch] = deque()
        self._answers = self._bytes = 0

    def __bool__(self) -> bool:
        return bool(self._batches)

    def too_many(self, replicas: int) -> bool:
        return self._bytes * replicas > _MOST_BYTES

    def add(self, answers: int, finished: list[PendingRequest]) -> None:
        self._answers += answers
        if finished:
            size_bytes = sum([request.size_bytes for request in finished])
            self._batches.append(_Batch(self._answers, finished, size_bytes))
            self._bytes += size_bytes

    def take_verified(self, answers: int) -> list[PendingRequest]:
        """The engine's first `answers` were sound."""
        requests: list[PendingRequest] = []
        while self._batches and self._batches[0].answers <= answers:
            batch = self._batches.popleft()
            requests += batch.requests
            self._bytes -= batch.size_bytes
        return requests

    def take_all(self) -> list[PendingRequest]:
        """The engine has ended, so no probe can now confirm them."""
        requests, self._answers = self.take_verified(self._answers), 0
        return requests

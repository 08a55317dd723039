"""A request that one replica rejects is tried on another, so that a broken one cannot fail them all."""

from collections.abc import Callable, Set

from onward._pool.pending import PendingRequest, Result


class Rejections:
    """Those that wait for a second replica."""

    def __init__(self) -> None:
        self._waiting: list[Result] = []

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, rejection: Result) -> None:
        self._waiting.append(rejection)

    def any_for(self, replica: str) -> bool:
        return any(replica not in request.rejected_by for request, _ in self._waiting)

    def any_by(self, replica: str) -> bool:
        return any(replica in request.rejected_by for request, _ in self._waiting)

    def take_for(self, replica: str, count: int) -> list[PendingRequest]:
        taken = self._take(lambda request: replica not in request.rejected_by, count)
        return [request for request, _ in taken]

    def take_final(self, replicas: Set[str]) -> list[Result]:
        """Those that every one of `replicas` has rejected."""
        return self._take(lambda request: replicas <= set(request.rejected_by), len(self._waiting))

    def _take(self, wanted: Callable[[PendingRequest], bool], count: int) -> list[Result]:
        rejections, self._waiting, taken = self._waiting, [], list[Result]()
        for rejection in rejections:
            (taken if len(taken) < count and wanted(rejection[0]) else self._waiting).append(rejection)
        return taken

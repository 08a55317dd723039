"""How many of the waiting rows each replica gets. It matters only when there are too few to fill them all."""

from collections.abc import Sequence


def deal(waiting: int, loads: Sequence[int], limits: Sequence[int]) -> list[int]:
    """Fill the emptiest first, so that the last rows of a job do not all queue on one replica."""
    rooms = [max(0, limit - load) for load, limit in zip(loads, limits, strict=True)]
    if sum(rooms) <= waiting:
        return rooms

    def up_to(level: int) -> list[int]:
        return [min(room, max(0, level - load)) for load, room in zip(loads, rooms, strict=True)]

    low, high = 0, max(limits)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if sum(up_to(middle)) <= waiting else (low, middle)
    shares = up_to(low)
    left = waiting - sum(shares)
    for place, higher in enumerate(up_to(high)):
        if left and higher > shares[place]:
            shares[place], left = higher, left - 1
    return shares

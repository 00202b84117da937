"""Shares a number of bytes among layers so that their rounding costs least."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple


class Option(NamedTuple):
    bytes: int
    cost: float


Options = Sequence[Sequence[Option]]
"""For each unit of layers, what it takes and costs on each rung of the target's ladder."""


def total(options: Options, rungs: Sequence[int]) -> Option:
    chosen = [unit[rung] for unit, rung in zip(options, rungs, strict=True)]
    return Option(sum(each.bytes for each in chosen), sum(each.cost for each in chosen))


def allocate(options: Options, limit: float) -> list[int]:
    """Each unit's rung. All start smallest, and bytes go where each buys most while any fit.

    Of equal options, the last is taken.
    """
    rungs = [min(reversed(range(len(unit))), key=unit.__getitem__) for unit in options]
    left = limit - total(options, rungs).bytes
    offers: list[tuple[float, int, int]] = []

    def offer(index: int) -> None:
        now = options[index][rungs[index]]
        gains = (
            ((other.cost - now.cost) / (other.bytes - now.bytes), index, rung)
            for rung, other in enumerate(options[index])
            if other.cost < now.cost and 0 < other.bytes - now.bytes <= left
        )
        if best := min(gains, default=None):
            heapq.heappush(offers, best)

    for index in range(len(options)):
        offer(index)
    while offers:
        _, index, rung = heapq.heappop(offers)
        price = options[index][rung].bytes - options[index][rungs[index]].bytes
        if price <= left:
            rungs[index], left = rung, left - price
        offer(index)
    return rungs

"""Choosing what to drop, so that enough bytes are freed in the least time."""

import functools
import heapq
import math
from typing import Any, NamedTuple

from ..solver import dp_knapsack_sliding_hirschberg


# The knapsack decides among this many offers on each side of the greedy choice's edge.
# Those further from it are so cheap, or so dear, that they rarely change sides.
_CORE = 5


class Offer(NamedTuple):
    """Offers compare by what a byte costs, and then by age."""

    time_per_byte: float
    order: int
    bytes: int
    owner: Any
    what: Any


def take_cheapest(
    heap: list[Offer], wanted: int, spare: int = 0, dearest: float = math.inf
) -> list[Offer]:
    """Remove and return offers of ``wanted`` bytes, or all if they have fewer.

    A choice that frees no more than ``spare`` bytes too many is not improved on.
    Offers that cost more for a byte than ``dearest`` are left.
    """
    taken, freed = [], 0
    while heap and freed < wanted and heap[0].time_per_byte <= dearest:
        taken.append(heapq.heappop(heap))
        freed += taken[-1].bytes
    if freed <= wanted + spare:
        return taken
    following: list[Offer] = []
    while heap and len(following) < _CORE and heap[0].time_per_byte <= dearest:
        following.append(heapq.heappop(heap))
    taken, core = taken[:-_CORE], taken[-_CORE:] + following
    room = freed + sum(each.bytes for each in following) - wanted
    kept = _best_to_keep(
        tuple((each.bytes, each.time_per_byte) for each in core),
        room - room % (spare or 1),
    )
    for place, each in enumerate(core):
        if place in kept:
            heapq.heappush(heap, each)
        else:
            taken.append(each)
    return taken


@functools.lru_cache(1024)
def _best_to_keep(items: tuple[tuple[int, float], ...], room: int) -> list[int]:
    sizes, times = [size for size, _ in items], [size * rate for size, rate in items]
    return dp_knapsack_sliding_hirschberg(sizes, times, room)[1]

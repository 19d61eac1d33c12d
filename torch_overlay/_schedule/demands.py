"""What measured passes held apart from their calls, and so what a new pass will."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from .needs import growth, Sizes
from .options import Costs


_MOST_SIZES = 32


class Demand(NamedTuple):
    """One call. Bytes are those that the pass has added, apart from what calls hold."""

    kind: Hashable
    sizes: Sizes
    costs: Costs | None  # None if it ran compiled
    forward: int = 0  # as that begins
    backward: int = 0
    after: int = 0  # at the most, while it is the latest to hold


class Moment(NamedTuple):
    """A part of a measured pass."""

    phase: str
    slot: int  # of the running call, or else of the latest that holds; -1 if none does
    bytes: int


class Outline(NamedTuple):
    sizes: Sizes  # of its first call
    start: int  # the live bytes
    demands: tuple[Demand, ...]
    rest: int  # at the most, while no call holds
    varying: int  # no more of any figure grows with the batch

    def mapped(self, change: Callable[[int], int]) -> "Outline":
        demands = (Demand(*d[:3], *map(change, d[3:])) for d in self.demands)
        return self._replace(demands=tuple(demands), rest=change(self.rest))


def outline_of(
    calls: Sequence[Demand], moments: Iterable[Moment], start: int, gradients: int
) -> Outline:
    """``gradients`` are the bytes that the pass made of those, whatever its batch."""
    found: dict[tuple[str, int], int] = {}
    for phase, slot, size in moments:
        found[phase, slot] = max(found.get((phase, slot), size), size)
    demands = []
    for slot, each in enumerate(calls):
        forward = found.get(("forward", slot), 0)
        others = (found.get((p, slot), forward) for p in ("backward", "between"))
        demands.append(Demand(*each[:3], forward, *others))
    rest = found.get(("between", -1), 0)
    sizes = (n - gradients * (p != "forward") for (p, _), n in found.items())
    return Outline(calls[0].sizes, start, tuple(demands), rest, max([0, *sizes]))


class Outlines:
    """The latest of each size, among passes that begin alike."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, dict[Sizes, Outline]] = {}
        self._warm_ups: dict[Hashable, Sizes] = {}

    def learn(self, first: Hashable, outline: Outline, is_warm_up: bool) -> None:
        """A warm-up makes what later passes find, so the next outline replaces it."""
        seen = self._seen.setdefault(first, {})
        if first in self._warm_ups:
            del seen[self._warm_ups.pop(first)]
        if is_warm_up:
            self._warm_ups[first] = outline.sizes
        seen.pop(outline.sizes, None)
        seen[outline.sizes] = outline
        if len(seen) > _MOST_SIZES:
            del seen[next(iter(seen))]

    def __bool__(self) -> bool:
        return bool(self._seen)

    def shift(self, change: int) -> None:
        """Every pass would now start with so many more bytes."""
        for seen in self._seen.values():
            seen |= {key: o._replace(start=o.start + change) for key, o in seen.items()}

    def around(self, first: Hashable, sizes: Sizes) -> tuple[Outline | None, ...]:
        """Return the nearest that is smaller, and the nearest that bounds the sizes."""
        seen = [(growth(s, sizes), o) for s, o in self._seen.get(first, {}).items()]
        smaller = (each for each in seen if 1 < each[0] < math.inf)
        larger = (outline for ratio, outline in seen if ratio <= 1)
        return (
            min(smaller, key=lambda each: each[0], default=(0, None))[1],
            min(larger, key=lambda each: each.sizes[0], default=None),
        )


def estimate(smaller: Outline | None, larger: Outline | None, sizes: Sizes) -> Outline:
    """Return a bound. It keeps the sizes and the costs of the pass that it is nearest.

    Memory is convex in a batch's size, so it lies under the line between two others.
    """
    if larger is None:
        assert smaller is not None
        more, most = growth(smaller.sizes, sizes) - 1, smaller.varying
        return smaller.mapped(lambda n: n + int(more * min(max(n, 0), most)))
    if smaller is None or not smaller.sizes[0] < sizes[0] < larger.sizes[0]:
        return larger
    if [d.kind for d in smaller.demands] != [d.kind for d in larger.demands]:
        return larger
    share = (sizes[0] - smaller.sizes[0]) / (larger.sizes[0] - smaller.sizes[0])

    def between(low: int, high: int) -> int:
        return low + int(share * (high - low))

    demands = tuple(
        Demand(*high[:3], *map(between, low[3:], high[3:]))
        for low, high in zip(smaller.demands, larger.demands)
    )
    start, rest = (
        between(smaller.start, larger.start),
        between(smaller.rest, larger.rest),
    )
    return larger._replace(start=start, demands=demands, rest=rest)

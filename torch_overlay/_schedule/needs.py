"""How far memory rose in each part of the measured passes, by the batch's sizes."""

import math
from collections.abc import Collection, Hashable
from typing import NamedTuple


# The elements of all of a call's tensors, and then the shape of the largest.
Sizes = tuple[int, ...]

# A measurement is trusted for a batch up to this many times larger or smaller.
FAR = 1.5
_NEARLY = 1.05
_MOST_CACHED = 4096


# The variant of a forward that keeps nothing as it goes, as under a checkpoint.
LEAN = "lean"


class Part(NamedTuple):
    """A stretch of a pass, from one chance to free memory to the next."""

    phase: str  # "forward", "between" or "backward"; "pass" for all of it
    kind: Hashable
    plan: Hashable = None  # if it is compiled; its need is then beyond the prediction
    variant: Hashable = False  # as under create_graph


class Need(NamedTuple):
    bytes: int = 0
    is_bound: bool = False  # and no mere estimate
    is_close: bool = False  # so measuring it again would gain little


class Needs:
    def __init__(self) -> None:
        self._seen: dict[Hashable, dict[Sizes, int]] = {}
        self._cache: dict[tuple[Hashable, Sizes], Need] = {}
        self.replayed: set[Hashable] = set()  # the kinds whose backwards had to
        self._warm_up: set[tuple[Hashable, Sizes]] = set()

    def note_warm_up(self) -> None:
        """All that it has learned may include what a process allocates only once."""
        self._warm_up = {(p, sizes) for p, seen in self._seen.items() for sizes in seen}

    def forget_warm_up(self, parts: Collection[Hashable]) -> None:
        """These are about to be learned again."""
        for part, sizes in [each for each in self._warm_up if each[0] in parts]:
            self._warm_up.remove((part, sizes))
            self._seen[part].pop(sizes, None)
        self._cache.clear()

    def learn(self, part: Hashable, sizes: Sizes, rise: int) -> None:
        seen = self._seen.setdefault(part, {})
        if rise >= seen.get(sizes, rise):
            self._warm_up.discard((part, sizes))
        seen[sizes] = max(seen.get(sizes, rise), rise)
        self._cache.clear()

    def of(self, part: Hashable, sizes: Sizes) -> Need:
        if (need := self._cache.get((part, sizes))) is None:
            if len(self._cache) > _MOST_CACHED:
                self._cache.clear()
            need = self._cache[part, sizes] = self._need(part, sizes)
        return need

    def excess(self, part: Hashable, sizes: Sizes) -> int:
        """Return what a plan takes beyond its prediction; less only where measured."""
        exact = self._seen.get(part, {}).get(sizes)
        return max(self.of(part, sizes).bytes, 0) if exact is None else exact

    def bound(self, part: Hashable, sizes: Sizes) -> float:
        """Return a bound that holds however much the batch has grown."""
        seen = self._seen.get(part, {}).items()
        bounds = (rise * max(growth(old, sizes), 1) for old, rise in seen)
        return min(bounds, default=math.inf)

    def _need(self, part: Hashable, sizes: Sizes) -> Need:
        seen = self._seen.get(part, {})
        if near := {old: g for old in seen if (g := growth(old, sizes)) <= FAR}:
            # A smaller batch may have shown what a larger one did not.
            smaller = (seen[old] for old in seen if growth(sizes, old) <= 1)
            bound = min(seen[old] * max(g, 1) for old, g in near.items())
            is_close = any(1 / FAR <= g <= _NEARLY for g in near.values())
            return Need(math.ceil(max([bound, *smaller])), True, is_close)
        linear = (rise * sizes[0] // max(old[0], 1) for old, rise in seen.items())
        return Need(min(linear, default=0))


def growth(old: Sizes, new: Sizes) -> float:
    """Return a bound on growth. Attention may grow with the square of a size."""
    if len(old) != len(new):
        return math.inf
    total, *ratios = [max(b, 1) / max(a, 1) for a, b in zip(old, new)]
    return max(math.prod(ratios) * max([1, *ratios]), total * max(total, 1))

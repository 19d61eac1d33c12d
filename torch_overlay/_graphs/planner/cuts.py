"""Where to cut the forward, so that the backward rebuilds one segment at a time.

A cut is every tensor that crosses a point of the forward. Between a decoder's layers
that is one tensor, in an encoder-decoder it is a few, and in an unrolled RNN it can be
all the earlier states. So a cut is kept as a position, and never as a set.
"""

import dataclasses
import heapq
import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Set
from itertools import accumulate

from .liveness import simulate
from .op_graph import OpGraph
from .other_memory import OtherMemory
from .range_minimum import RangeMinimum
from .spending import costly_ops


# The lowest level is found to within 1/200 of itself.
_LEVEL_PRECISION = 200


class Cuts:
    """A cut wherever the bytes that cross the forward are at a local minimum.

    The first and the last are empty, and lie before and after the whole forward.
    """

    def __init__(self, graph: OpGraph) -> None:
        self._sizes = graph.sizes
        last_read = {t: i for i in graph.forward_ops for t in graph.ops[i].reads}
        last_read = {t: i for t, i in last_read.items() if t not in graph.copies}
        # The op after which each cut lies.
        self.positions = [-1, *_narrow_positions(graph, last_read), len(graph.ops)]
        # For each tensor, the range of the cuts that it crosses.
        spans = (
            (t, range(self.first_at(graph.maker[t]), self.first_at(last)))
            for t, last in last_read.items()
        )
        self.spans = {tensor: span for tensor, span in spans if span}

    def __len__(self) -> int:
        return len(self.positions)

    def first_at(self, position: int) -> int:
        """Return the first cut that lies after the op at this position."""
        return bisect_left(self.positions, position)

    def tensors(self, cuts: Iterable[int]) -> frozenset[int]:
        chosen = [*sorted(cuts), len(self)]
        return frozenset(
            tensor
            for tensor, span in self.spans.items()
            if chosen[bisect_left(chosen, span.start)] < span.stop
        )

    def widths(self, ignored: Set[int] = frozenset()) -> list[int]:
        """Return the bytes that cross each cut."""
        changes = [0] * len(self)
        for tensor in self.spans.keys() - ignored:
            changes[self.spans[tensor].start] += self._sizes[tensor]
            changes[self.spans[tensor].stop] -= self._sizes[tensor]
        return list(accumulate(changes))


def _narrow_positions(graph: OpGraph, last_read: dict[int, int]) -> list[int]:
    width, unsaveable, falling = 0, 0, True
    best: int | None = None
    best_is_needed = False
    positions = []
    for index in graph.forward_ops:
        op = graph.ops[index]
        made = {tensor for tensor in op.makes if tensor in last_read}
        ended = {tensor for tensor in op.reads if last_read.get(tensor) == index}
        change = sum(graph.sizes[t] for t in made) - sum(graph.sizes[t] for t in ended)
        unsaveable += len(made - graph.saveable) - len(ended - graph.saveable)
        if change > 0 and best is not None:
            positions.append(best)
        if change:
            best, best_is_needed, falling = None, False, change < 0 or width == 0
        width += change
        # Among equal widths, take the first tensor that the backward reads anyway.
        if falling and not best_is_needed and not unsaveable:
            best, best_is_needed = index, bool(made & graph.read_by_backward)
    return positions


class Segments:
    """Chooses among the cuts, by an estimate of each segment's peak.

    While the backward is inside a segment, it holds what a plan that saves everything
    would hold, less all that comes before the segment, plus the cuts saved before it.
    """

    def __init__(self, graph: OpGraph) -> None:
        graph = dataclasses.replace(graph, other_memory=OtherMemory())
        self.cuts = cuts = Cuts(graph)
        # Of equally small cuts, prefer those that spare costly ops: each earns that
        # time as a discount, and all the discounts together are worth under one byte.
        self._byte_price = 2 * graph.forward_time or 1
        candidates = costly_ops(graph, simulate(graph, frozenset()))
        spared = {min(tensors): value for tensors, value in candidates.items()}
        self._discounts: list[float] = [0] * len(cuts)
        # For each cut: the bytes of the tensors that first cross it, and of those that
        # crossed the one before for the last time, by the first cut that they crossed.
        self._entering = [0] * len(cuts)
        self._leaving: list[Counter[int]] = [Counter() for _ in cuts.positions]
        for tensor, span in cuts.spans.items():
            self._entering[span.start] += graph.sizes[tensor]
            self._leaving[span.stop][span.start] += graph.sizes[tensor]
            if graph.maker[tensor] == cuts.positions[span.start]:
                self._discounts[span.start] += spared.get(tensor, 0)

        plan = simulate(graph, graph.read_by_backward)
        held_at = dict.fromkeys(plan.saved, 0)
        for moment, index in enumerate(plan.backward, plan.backward_begins):
            for tensor in graph.ops[index].reads:
                if tensor in held_at:
                    held_at[tensor] = max(held_at[tensor], plan.memory[moment])
        # For each cut: the bytes that the backward reads from before it, and the most
        # that is held while it reads those made since the previous cut.
        read_bytes, self._highest = [0] * len(cuts), [0] * len(cuts)
        for tensor, held in held_at.items():
            cut = cuts.first_at(graph.maker[tensor])
            read_bytes[cut] += 0 if tensor in graph.required else graph.sizes[tensor]
            self._highest[cut] = max(self._highest[cut], held)
        self._before = list(accumulate(read_bytes))
        self.activation_bytes = max(self._before[-1], 1)

    def lowest_level(self) -> int:
        """Return about the least estimated peak that any choice of cuts reaches."""
        low, high = 0, max(self._highest)
        while high - low > max(high // _LEVEL_PRECISION, 1):
            middle = (low + high) // 2
            if self.within(middle) is None:
                low = middle
            else:
                high = middle
        return high

    def within(self, level: int) -> frozenset[int] | None:
        """Return the fewest bytes of cuts whose estimated peak is within ``level``."""
        byte = self._byte_price
        # For each cut that can start the current segment: the price of the best cuts up
        # to it, plus that of the tensors made since then that cross the current cut.
        prices = RangeMinimum(len(self.cuts))
        prices.put(0, 0)
        rooms = [((level + self._before[0]) * byte, 0)]
        previous = [0] * len(self.cuts)
        for stop in range(1, len(self.cuts)):
            while rooms and rooms[0][0] < self._highest[stop] * byte:
                prices.put(heapq.heappop(rooms)[1], math.inf)
            if not rooms:
                return None
            prices.add_before(stop, self._entering[stop] * byte)
            for first, size in self._leaving[stop].items():
                prices.add_before(first, -size * byte)
            price, previous[stop] = prices.least()
            price -= self._discounts[stop]
            prices.put(stop, price)
            heapq.heappush(rooms, ((level + self._before[stop]) * byte - price, stop))
        chosen = [len(self.cuts) - 1]
        while chosen[-1]:
            chosen.append(previous[chosen[-1]])
        return self.cuts.tensors(chosen)

    def evenly(self, count: int) -> frozenset[int]:
        """Return the narrowest cut in each of ``count`` shares of the activations."""
        shares: dict[int, list[int]] = {}
        for cut in range(1, len(self.cuts) - 1):
            share = self._before[cut] * count // self.activation_bytes
            shares.setdefault(share, []).append(cut)
        widths = self.cuts.widths()

        def price(cut: int) -> float:
            return widths[cut] * self._byte_price - self._discounts[cut]

        return self.cuts.tensors(min(share, key=price) for share in shares.values())

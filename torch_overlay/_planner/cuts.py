"""Where to cut the forward, so that the backward rebuilds one segment at a time.

A cut is every tensor that crosses a point of the forward. Between a decoder's layers
that is one tensor, and in an encoder-decoder it is a few.
"""

import math
from typing import NamedTuple

from .graph import StepGraph
from .liveness import simulate
from .spending import costly_ops


class Cut(NamedTuple):
    position: int  # the op after which it lies
    tensors: frozenset[int]


def find_cuts(graph: StepGraph) -> list[Cut]:
    """Return a cut wherever the bytes that cross the forward are at a local minimum."""
    last_read = {
        t: index for index in graph.forward_ops for t in graph.ops[index].reads
    }
    crossing: set[int] = set()
    width, falling = 0, True
    best: Cut | None = None
    best_is_needed = False
    cuts = []
    for index in graph.forward_ops:
        op = graph.ops[index]
        made = {tensor for tensor in op.makes if tensor in last_read}
        ended = {tensor for tensor in op.reads if last_read[tensor] == index}
        change = sum(graph.sizes[t] for t in made) - sum(graph.sizes[t] for t in ended)
        crossing = (crossing | made) - ended
        if change > 0 and best:
            cuts.append(best)
        if change:
            best, best_is_needed, falling = None, False, change < 0 or width == 0
        width += change
        # Among equal widths, take the first tensor that the backward reads anyway.
        if falling and not best_is_needed and crossing <= graph.saveable:
            best = Cut(index, frozenset(crossing))
            best_is_needed = bool(made & graph.read_by_backward)
    return cuts


class Segments:
    """Chooses among the cuts, by an estimate of each segment's peak.

    While the backward is inside a segment, it holds what a plan that saves everything
    would hold, less all that comes before the segment, plus the cuts saved before it.
    """

    def __init__(self, graph: StepGraph) -> None:
        self.sizes = graph.sizes
        self.cuts = [
            Cut(-1, frozenset()),
            *find_cuts(graph),
            Cut(len(graph.ops), frozenset()),
        ]
        # Of equally small cuts, prefer those that spare costly ops: each earns a
        # discount, and all the discounts together are less than one byte.
        offers = costly_ops(graph, simulate(graph, frozenset()))
        spared = {min(tensors): value for tensors, value in offers.items()}
        self.discounts = [
            sum(spared.get(t, 0) for t in cut.tensors if graph.maker[t] == cut.position)
            / (2 * graph.forward_cost or 1)
            for cut in self.cuts
        ]
        plan = simulate(graph, graph.read_by_backward)
        held_at = dict.fromkeys(plan.saved, 0)
        for moment, index in enumerate(plan.backward, plan.backward_begins):
            for tensor in graph.ops[index].reads:
                if tensor in held_at:
                    held_at[tensor] = max(held_at[tensor], plan.memory[moment])
        # For each cut: the bytes that the backward reads from before it, and the most
        # that is held while it reads those made since the previous cut.
        self.before, self.highest = [], []
        tensors = sorted(held_at, key=graph.maker.__getitem__, reverse=True)
        total = 0
        for cut in self.cuts:
            highest = 0
            while tensors and graph.maker[tensors[-1]] <= cut.position:
                tensor = tensors.pop()
                total += 0 if tensor in graph.required else self.sizes[tensor]
                highest = max(highest, held_at[tensor])
            self.before.append(total)
            self.highest.append(highest)
        self.activation_bytes = max(total, 1)

    def lowest_level(self) -> int:
        """Return about the least estimated peak that any choice of cuts reaches."""
        low, high = 0, max(self.highest)
        while high - low > max(high // 200, 1):
            middle = (low + high) // 2
            if self.within(middle) is None:
                low = middle
            else:
                high = middle
        return high

    def within(self, level: int) -> frozenset[int] | None:
        """Return the fewest bytes of cuts whose estimated peak is within ``level``."""
        saved = [0.0] + [math.inf] * (len(self.cuts) - 1)
        previous = [0] * len(self.cuts)
        for start, cut in enumerate(self.cuts):
            room = level - saved[start] + self.before[start]
            for stop in range(start + 1, len(self.cuts)):
                if self.highest[stop] > room:
                    break
                total = (
                    saved[start] + self._added_bytes(cut, stop) - self.discounts[stop]
                )
                if total <= saved[stop]:
                    saved[stop], previous[stop] = total, start
        if saved[-1] == math.inf:
            return None
        tensors: set[int] = set()
        index = len(self.cuts) - 1
        while index := previous[index]:
            tensors |= self.cuts[index].tensors
        return frozenset(tensors)

    def _added_bytes(self, earlier: Cut, stop: int) -> int:
        return sum(
            map(self.sizes.__getitem__, self.cuts[stop].tensors - earlier.tensors)
        )

    def evenly(self, count: int) -> frozenset[int]:
        """Return the narrowest cut in each of ``count`` shares of the activations."""
        shares: dict[int, list[int]] = {}
        for index in range(1, len(self.cuts) - 1):
            share = self.before[index] * count // self.activation_bytes
            shares.setdefault(share, []).append(index)

        def price(index: int) -> float:
            return self._added_bytes(self.cuts[0], index) - self.discounts[index]

        narrowest = (self.cuts[min(share, key=price)] for share in shares.values())
        return frozenset(tensor for cut in narrowest for tensor in cut.tensors)

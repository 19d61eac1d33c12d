"""One measured pass, taken apart into what other plans or sizes would change."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from ..._graphs.planner.other_memory import Phase
from ..._graphs.prediction.footprint import Values
from ..graphs import Plan, Slot


# If more than half of the like modules ran, the others may run next time.
_MOST_CROWDING = 2


class Interval(NamedTuple):
    """One half of a run, or all that happens between two halves."""

    phase: Phase
    slot: Slot | None
    holding: frozenset[Slot]  # the other runs
    gradients: int
    # Bytes at its start and at its peak, other than weights, optimizer state, gradients
    # and what runs have saved.
    start: int
    peak: int
    drops_outputs: bool = False
    retains_graph: bool = False
    # Of the gradients that may be added in place, the bytes that still took memory.
    unspared: int = 0
    spared: int = 0

    def need(self, plan: Plan, sizes: Values) -> int:
        """Return the bytes that this half adds to ``start``, by a plan's footprint."""
        footprint = plan.footprint
        need = footprint.peak(self.phase, sizes)
        if self.phase == "backward":
            need -= 0 if self.drops_outputs else footprint.outputs(sizes)
            need += self.unspared * footprint.accumulates_in_place
            if self.retains_graph and not footprint.retains_graph:
                need += footprint.held(sizes)
        return need


@dataclass(eq=False)
class Observation:
    sizes: dict[Slot, Values]  # in the order in which the runs began
    intervals: list[Interval]  # from the first run's forward, and while any run holds
    resting: int = 0
    gradients: int = 0  # the most

    def growth(self, sizes: dict[Slot, Values]) -> float:
        """Return the fastest-growing graph's growth, which stands for all."""
        changes = {(slot[0], old, sizes[slot]) for slot, old in self.sizes.items()}
        return max(graph.growth(old, new) for graph, old, new in changes)


def with_every_layer(observation: Observation) -> Observation:
    """Return the pass as it would be if no layer were dropped."""
    counts = Counter(graph for graph, _ in observation.sizes)
    sizes, intervals, crowding = dict(observation.sizes), observation.intervals, 1.0
    for graph, count in counts.items():
        ran = sum(n for each, n in counts.items() if each.family == graph.family)
        last = graph, count - 1
        if not ran < graph.expected_runs <= _MOST_CROWDING * ran or last not in sizes:
            continue
        crowding = max(crowding, graph.expected_runs / ran)
        slots = [(graph, count - 1 + i) for i in range(graph.expected_runs - ran + 1)]
        sizes |= dict.fromkeys(slots, sizes[last])
        intervals = [
            each._replace(slot=slot, holding=each.holding.union(slots[:index]))
            if each.slot == last
            else each._replace(
                holding=each.holding.union(slots if last in each.holding else ())
            )
            for each in intervals
            for index, slot in enumerate(slots if each.slot == last else [None])
        ]
    intervals = [
        scaled(each, crowding)._replace(gradients=int(each.gradients * crowding))
        for each in intervals
    ]
    gradients = int(observation.gradients * crowding)
    return Observation(sizes, intervals, observation.resting, gradients)


def scaled(interval: Interval, growth: float) -> Interval:
    """Scale its bytes up for a larger batch. They may be fixed, so never down."""
    if growth <= 1:
        return interval
    start, peak = (max(n, int(n * growth)) for n in (interval.start, interval.peak))
    return interval._replace(start=start, peak=peak)

"""Dividing the room under a limit among graphs, for plans that are yet to be made."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from ..._graphs.planner.other_memory import Phase
from ..._graphs.policy.requests import Room


# For each graph, the bytes that one of its runs holds.
Held = Mapping[Any, int]


class Demand(NamedTuple):
    """One interval of a pass, as the bytes that it leaves to saved tensors."""

    phase: Phase
    running: Hashable | None
    copies: Held  # how many other runs of each graph are holding
    at_start: int  # for those, and all that the running one takes
    at_peak: int  # for those, and what the running one saves

    def taken(self, held: Held, but: Hashable | None = None) -> int:
        return sum(n * held[graph] for graph, n in self.copies.items() if graph != but)

    def left(self, held: Held) -> int:
        """Saving more tensors raises a half's peak by no more than their size."""
        return self.at_peak - self.taken(held) - held.get(self.running, 0)


def divide(demands: Sequence[Demand], least: Held, owed: Held, most: Held) -> Held:
    """Give all graphs the same part of what they are owed, and then each what is left.

    If a demand is met when all hold ``least``, the result leaves its running graph
    room for that at least.
    """
    part = 1.0
    for demand in demands:
        if (wanted := demand.left(least) - demand.left(owed)) > 0:
            part = min(part, max(demand.left(least), 0) / wanted)
    even = {g: least[g] + int(part * (owed[g] - least[g])) for g in least}
    caps = dict(even)
    for graph in (each for each in caps if most[each] > least[each]):
        # A graph's own halves are left to its planner, which knows them better.
        bounds = (
            (d.at_peak - d.taken(caps, but=graph) - even.get(d.running, 0)) // count
            for d in demands
            if d.running != graph and (count := d.copies.get(graph))
        )
        caps[graph] = max(min([most[graph], *bounds]), 0)
    return caps


def rooms_of(graph: Hashable, demands: Sequence[Demand], caps: Held) -> list[Room]:
    """Return the rooms that its plan must fit, less those that others imply."""
    rooms = {
        Room(d.phase, d.copies.get(graph, 0), d.at_start - d.taken(caps, but=graph))
        for d in demands
        if d.running == graph
    }
    if all(room.phase == "forward" for room in rooms):
        rooms |= {room._replace(phase="backward") for room in rooms}
    runs = max(demand.copies.get(graph, 0) for demand in demands) or 1
    tightest = [Room("between", runs, runs * caps[graph])]
    for phase in ("forward", "backward"):
        smallest = math.inf
        for room in sorted(rooms, key=lambda room: (-room.copies, room.bytes)):
            if room.phase == phase and room.bytes < smallest:
                tightest.append(room)
                smallest = room.bytes
    return tightest

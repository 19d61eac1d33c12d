"""What a whole step can ask of one graph's plan.

An order is all that a plan learns of the step, so it can stand in a cache key.
"""

from typing import Any, NamedTuple

from .planner.surroundings import Load, Phase, Surroundings


class Frugal(NamedTuple):
    """Keep an unknown step low, whatever that recomputes."""

    runs: int  # that are expected to hold their saved tensors at once
    limit: int  # of the step; dynamic sizes are planned where it would be felt


class Repeated(NamedTuple):
    """Take the budget as a share of the peak of this many runs."""

    runs: int


class Room(NamedTuple):
    """The bytes that are free in one phase, for a run and these copies of it."""

    phase: Phase
    copies: int
    bytes: int


class Share(NamedTuple):
    """Recompute the least that fits these rooms, at these sizes."""

    sizes: tuple[tuple[Any, int], ...]
    rooms: tuple[Room, ...]
    drops_outputs: bool
    retains_graph: bool
    offers_gradients: bool = False
    own_limit: int | None = None  # on one run's peak, with its outputs

    @property
    def limit(self) -> int:
        return max(1, *(room.bytes for room in self.rooms))

    def surroundings(self, output_bytes: int) -> Surroundings:
        """Outputs that the caller keeps are already taken off the backward's rooms."""
        counted = 0 if self.drops_outputs else output_bytes
        loads = tuple(
            Load(phase, copies, self.limit - room - counted * (phase == "backward"))
            for phase, copies, room in self.rooms
        )
        if self.own_limit is not None:
            above = self.limit - self.own_limit
            loads += (Load("forward", 0, above), Load("backward", 0, above))
        return Surroundings(loads, self.drops_outputs, self.retains_graph)


# None leaves the graph to the other options.
Order = Frugal | Repeated | Share | None


def offers_gradients(order: Order) -> bool:
    """An unknown step may turn out to accumulate."""
    if isinstance(order, Share):
        return order.offers_gradients
    return isinstance(order, Frugal)

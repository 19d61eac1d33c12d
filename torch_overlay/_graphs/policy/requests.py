"""What a whole step can ask of one graph's plan.

A request is all that a plan learns of the step, so it can stand in a cache key.
"""

import dataclasses
from typing import Any, NamedTuple

from ..planner.op_graph import OpGraph
from ..planner.other_memory import Load, OtherMemory, Phase


# A frugal plan allows for this many more runs than are expected, such as a second
# forward or a loss outside the graph. That costs a single run little.
_UNEXPECTED_RUNS = 0.5
# A frugal plan's room is at least the limit divided by this.
_LEAST_ROOM = 16


class Frugal(NamedTuple):
    """Keep an unknown step low, whatever that recomputes."""

    runs: int  # that are expected to hold their saved tensors at once
    room: int  # the limit, less weights, gradients and optimizer state

    @classmethod
    def first(cls, runs: int, limit: int, taken: int) -> "Frugal":
        room = max(limit - taken, limit // _LEAST_ROOM, 1)
        # Rounded, since "auto" may differ a little from one process to the next.
        return cls(runs, 2 ** room.bit_length() // 2)


class Repeated(NamedTuple):
    """Take the budget as a share of the peak of this many runs."""

    runs: int


class Evaluation(NamedTuple):
    """Keep a graph with no backward within these bytes."""

    room: int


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
    accumulates_in_place: bool = False
    own_limit: int | None = None  # on one run's peak, with its outputs
    logits_get_gradients: bool = False  # those that the graph returns beside its loss

    @property
    def limit(self) -> int:
        return max(1, *(room.bytes for room in self.rooms))

    def other_memory(self, output_bytes: int) -> OtherMemory:
        """Return the rooms as loads. They already allow for outputs that are kept."""
        counted = 0 if self.drops_outputs else output_bytes
        loads = tuple(
            Load(phase, copies, self.limit - room - counted * (phase == "backward"))
            for phase, copies, room in self.rooms
        )
        if self.own_limit is not None:
            above = self.limit - self.own_limit
            loads += (Load("forward", 0, above), Load("backward", 0, above))
        return OtherMemory(loads, self.drops_outputs, self.retains_graph)


# None leaves the graph to the other options.
Request = Frugal | Repeated | Share | Evaluation | None


def among(runs: float) -> OtherMemory:
    """Return the other memory of one among this many runs that share a backward."""
    if runs <= 1:
        return OtherMemory()
    return OtherMemory((Load("forward", runs - 1, 0), Load("backward", runs - 1, 0)))


def with_other_memory(graph: OpGraph, request: Request) -> OpGraph:
    match request:
        case Frugal(runs=runs):
            other_memory = among(runs + _UNEXPECTED_RUNS)
        case Repeated(runs=runs):
            other_memory = among(runs)
        case Share():
            other_memory = request.other_memory(
                sum(graph.sizes[t] for t in graph.outputs)
            )
        case _:
            return graph
    apart = tuple(with_other_memory(each, request) for each in graph.on_each_device)
    return dataclasses.replace(graph, other_memory=other_memory, on_each_device=apart)


def logits_get_gradients(request: Request) -> bool:
    """False unless it was seen, since few steps use both a loss and its logits."""
    return isinstance(request, Share) and request.logits_get_gradients


def accumulates_in_place(request: Request) -> bool:
    """True of a frugal plan too, since an unmeasured step may accumulate."""
    if isinstance(request, Share):
        return request.accumulates_in_place
    return isinstance(request, Frugal)

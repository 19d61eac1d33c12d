"""The graphs that Dynamo has traced, their plans, and their runs."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from .._gradients.accumulator import Accumulator
from .._graphs.planner.other_memory import Phase
from .._graphs.policy.requests import Request
from .._graphs.prediction.footprint import Footprint, Values


@dataclass(eq=False)
class Plan:
    """One way to run a graph."""

    name: str
    request: Request
    footprint: Footprint
    function: Any = None
    skips_inductor: bool = False  # it runs op by op, so it serves only the first steps
    # The backend's guards on the arguments, beyond those that Dynamo checks.
    accepts: Callable[[Sequence[Any]], bool] | None = None
    passes: int = 0  # that have used it
    # The bytes that a half was measured to take beyond its footprint.
    errors: dict[tuple[Phase, Values], int] = field(default_factory=dict)


@dataclass(eq=False)
class Graph:
    """What Dynamo hands to a backend: a whole trace, or one of DDP's pieces of it."""

    device: torch.device
    family: Hashable  # shared by the graphs that like modules were traced to
    expected_runs: int
    plans: list[Plan]  # the first is frugal
    # Raises CannotAdd. None if the graph keeps the plans that it has.
    compile: Callable[[Request], Plan] | None = None
    requests: list[Request] = field(default_factory=list)  # of all its compiles
    passes_waited: int = 0  # of its last plan
    is_pinned: bool = False  # to its frugal plan
    logits_get_gradients: bool = False  # once seen of those returned beside its loss
    # The last plan for each size. A checkpoint's second forward must save the same.
    latest: dict[Values, Plan] = field(default_factory=dict)

    def growth(self, old: Values, new: Values) -> float:
        return self.plans[0].footprint.growth(old, new)

    def volume(self, sizes: Values) -> int:
        return self.plans[0].footprint.volume(sizes)


class CannotAdd(Exception):
    """Says why a graph can have no further plan."""


# A run's place in a pass: the lowest number that no other run of its graph holds.
Slot = tuple[Graph, int]


@dataclass(eq=False, slots=True)
class Run:
    """One call of a graph."""

    slot: Slot
    sizes: Values
    plan: Plan
    accumulator: Accumulator | None = None
    # Tells apart the user's checkpoints, which drop what is saved and rebuild it later.
    checkpoint: int | None = None

    @property
    def held(self) -> int:
        return 0 if self.checkpoint else self.plan.footprint.surely_held(self.sizes)

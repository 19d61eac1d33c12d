"""A plan's peaks and time, for batches larger or smaller than it was made for."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..costs.model import CostModel
from ..graph.sizes import Sizes
from ..planner.liveness import Plan, simulate
from ..planner.other_memory import Phases
from ..policy.peak import PeakChoice
from ..policy.requests import Request, Share, with_other_memory
from .reader import GraphReader


# Inductor fuses and reorders, so a half needs more than the simulation says. It has
# been measured to take up to this share more of what it does not save.
MEASURED_MARGIN = 0.3
# Without a dry run, a plan must be safe: it gets this share, or the second of all.
_MARGIN, _LEAST_MARGIN = 0.5, 0.1
# The second simulation is of a batch this many times smaller.
_SHRINKING = 4

# A moment's bytes that are fixed, and those that grow with the batch.
Line = tuple[float, float]


class Profile(NamedTuple):
    forward: tuple[Line, ...] = ((0, 0),)
    backward: tuple[Line, ...] = ((0, 0),)
    least_growth: float = 0  # below it, nothing is known to shrink
    time: float = 0  # of what the plan reruns
    forward_time: float = 0
    overhead: float = 0  # of ``time``, for tiles

    def peak(self, phase: str, growth: float) -> int:
        lines = self.forward if phase == "forward" else self.backward
        growth = max(growth, self.least_growth)
        return int(max([fixed + growing * growth for fixed, growing in lines]))


def with_margin(phases: Phases) -> Phases:
    def raised(peak: int) -> int:
        return peak + int(max(_MARGIN * (peak - phases.held), _LEAST_MARGIN * peak))

    return Phases(raised(phases.forward), phases.held, raised(phases.backward))


def profile_of(
    choice: PeakChoice,
    costs: CostModel,
    request: Request,
    planned: Mapping[Any, int],
    growth_to: Callable[[Any], float],
) -> Profile:
    """Each moment's memory is taken to be linear between two simulated sizes."""

    def simulated(sizes: Sizes) -> tuple[Plan, float]:
        joint = dataclasses.replace(choice.joint, sizes=sizes)
        reader = GraphReader(joint, choice.constraints, costs)
        graph = with_other_memory(reader.graph, request)
        return simulate(graph, reader.tensors_in(choice.saved)), graph.forward_time

    large, forward_time = simulated(choice.joint.sizes)
    true = choice.phases
    if costs.inductor and not isinstance(request, Share):
        true = with_margin(large.phases)
    each = _SHRINKING ** (1 / max(len(planned), 1))
    shrunk = {s: max(int(size / each), min(size, 2)) for s, size in planned.items()}
    growth = growth_to(tuple(shrunk.items()))
    small = simulated(Sizes(shrunk))[0].memory if growth < 1 else large.memory

    def lines(span: slice, scale: float) -> tuple[Line, ...]:
        found = []
        for high, low in zip(large.memory[span], small[span]):
            growing = max(high - low, 0) / (1 - growth) if growth < 1 else 0
            found.append((scale * (high - growing), scale * growing))
        kept = [max(found, default=(0, 0))]
        for line in sorted(found, reverse=True):
            if line[1] > kept[-1][1]:
                kept.append(line)
        return tuple(kept)

    middle = large.backward_begins
    return Profile(
        lines(slice(middle), true.forward / max(large.phases.forward, 1)),
        lines(slice(middle, None), true.backward / max(large.phases.backward, 1)),
        min(growth, 1),
        choice.time,
        forward_time,
        choice.overhead,
    )

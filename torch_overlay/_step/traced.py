"""The graphs that Dynamo has traced, their plans, and what each plan takes."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .._graphs.policy.requests import Request, Share
from .._graphs.prediction.footprint import Footprint, Values
from .._schedule.needs import Sizes


Arguments = Sequence[object]
Function = Callable[..., Sequence[object]]

MOST_PLANS = 4
_RECENT_PASSES = 16


class CannotAdd(Exception):
    """Says why a graph can have no further plan."""


@dataclass(eq=False)
class Plan:
    """One way to run a graph."""

    name: str
    request: Request
    footprint: Footprint
    function: Function
    skips_inductor: bool = False  # it runs op by op, so it serves only the first steps
    # The backend's guards on the arguments, beyond those that Dynamo checks.
    accepts: Callable[[Arguments], bool] | None = None
    calls: int = 0
    has_run: bool = False  # its backward too

    def time(self, values: Values) -> float:
        """Return what it takes beyond PyTorch's default plan."""
        footprint = self.footprint
        unfused = self.skips_inductor * footprint.forward_time(values)
        return unfused + (0 if footprint.is_default else footprint.time(values) + 1)


@dataclass(eq=False)
class Traced:
    """What Dynamo hands to a backend: a whole trace, or one of DDP's pieces of it."""

    plans: list[Plan]
    compile: Callable[[Request], Plan]  # raises CannotAdd
    trained: int  # the bytes of its weights' gradients
    is_a_blocks: bool = False  # so its calls may also run eagerly
    fuses: bool = True  # as Inductor does
    own_limit: int | None = None  # on one call's peak
    tuning: int = 0  # the bytes that a plan's kernels take as they first run
    is_pinned: bool = False  # to the plans that it has
    requests: list[Request] = field(default_factory=list)  # of all its compiles
    latest: dict[Values, Plan] = field(default_factory=dict)
    # A checkpoint's second run must save what its first did, so both get this one.
    for_checkpoints: Plan | None = None
    # What its calls have shown.
    tangents: float = 0  # the bytes of its outputs' gradients, for an element given
    retains_graph: bool = False
    meets_gradients: bool = False  # that its own are added to
    logits_get_gradients: bool = False  # those that it returns beside its loss
    recent: deque[int] = field(default_factory=lambda: deque(maxlen=_RECENT_PASSES))
    passes_wanting: int = 0  # a plan that it lacks
    last_pass: int = -1
    lessons: int | None = None  # that measured passes had taught by its latest compile

    def __post_init__(self) -> None:
        self.requests += [each.request for each in self.plans]

    def plans_for(self, values: Values, args: Arguments) -> tuple[Plan, ...]:
        """The first always serves, since Dynamo's own guards cover it."""

        def serves(plan: Plan) -> bool:
            footprint, request = plan.footprint, plan.request
            if self.logits_get_gradients and footprint.logits_width:
                return False
            # Under peak_limit, it holds only up to the sizes that it was made for.
            is_bounded = isinstance(request, Share) and request.own_limit
            if is_bounded and footprint.growth(request.sizes, values) > 1:  # type: ignore[union-attr]
                return False
            return not plan.accepts or plan.accepts(args)

        return self.plans[0], *filter(serves, self.plans[1:])


class Compiled(NamedTuple):
    """A call that can run one of these plans."""

    traced: Traced
    plans: tuple[Plan, ...]
    values: Values
    sizes: Sizes
    scale: float = 1  # of a call that is only foreseen, over one that had these values

    @property
    def tangents(self) -> int:
        return int(self.traced.tangents * self.sizes[0])

    def peak(self, plan: Plan, phase: str, has_gradients: bool) -> int:
        """Return the prediction, beyond what is live as the half begins, unscaled.

        A backward's includes what was saved.
        """
        footprint, values = plan.footprint, self.values
        peak = footprint.peak(phase, values)
        if phase == "forward":
            return peak
        held = footprint.held(values)
        peak = max(peak - footprint.outputs(values) - self.tangents, held)
        if footprint.accumulates_in_place and not has_gradients:
            peak += self.traced.trained
        return peak + held * (self.traced.retains_graph and not footprint.retains_graph)

    @property
    def lowest(self) -> Plan:
        def peak_of(plan: Plan) -> tuple[int, int]:
            peaks = (self.peak(plan, each, True) for each in ("forward", "backward"))
            return plan.footprint.held(self.values), max(peaks)

        return min(self.plans, key=peak_of)

"""Which of a traced block's plans a call runs, and when another is worth a compile."""

import math
import time
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..._graphs.policy.requests import Frugal, Request, Room, Share
from ..._graphs.prediction.footprint import Values
from ..._schedule.needs import Sizes
from ..._step.budget.schedule import MOST_PLANS
from ..._step.graphs import CannotAdd, Plan
from ..._step.mix import compiled_calls, EagerCosts
from ..._step.rooms import Fit
from ..._step.scheduler import Scheduler
from ..._ways.compiled_call import CompiledCall
from ..._ways.kind import Kind
from ..._ways.late_uses import Outputs
from .first_pass import trained_bytes


# A quicker plan is compiled once this many passes would have used it.
_PASSES_FOR_A_QUICKER_PLAN = 3
# Up to this share of a pass's calls may have to run twice, before eager is quicker.
_MOST_RERUN = 1 / 4
# Until one is measured, an eager call is taken to peak at this many times what it
# saves, and to save the second number of times what a fused graph does by default.
_EAGER_OVER_SAVED, _UNFUSED_SAVES = 1.25, 2
# Gradients are accumulated for at most this many passes, before the state is made.
_MOST_PASSES_WITHOUT_AN_UPDATE = 256


class CannotCompile(Exception):
    """Says why the kind stays eager."""


class NotCompiled(Exception):
    """Says why this call is eager. Nothing of the block has run."""


@dataclass(eq=False)
class TracedBlock:
    module: Callable[..., Any]  # Dynamo's graph
    outputs: Outputs
    sizes_of: Callable[[Sequence[Any]], Values]
    compile: Callable[[Request], Plan]  # raises CannotAdd
    plans: list[Plan]
    requests: list[Request]
    wanted: Counter[Request] = field(default_factory=Counter)  # by how many passes

    def plans_for(self, args: Sequence[Any]) -> list[Plan]:
        return [each for each in self.plans if not each.accepts or each.accepts(args)]


class CompiledRun:
    """One call on its way through Dynamo. It is ``state.block`` meanwhile."""

    def __init__(
        self,
        scheduler: Scheduler,
        kind: Kind,
        sizes: Sizes,
        block: nn.Module,
        is_checkpointed: bool,
    ) -> None:
        self._scheduler, self._kind, self._sizes = scheduler, kind, sizes
        self._block, self._is_checkpointed = block, is_checkpointed
        self.fuses = False  # as Inductor does
        self.may_compile, self.has_traced, self.compile_seconds = True, False, 0.0

    def find_room(self) -> None:
        scheduler, kind = self._scheduler, self._kind
        self._decided = scheduler.begin(kind, self._sizes).decided
        if self._is_checkpointed:
            scheduler.note_checkpoint()
        if (key := (kind, self._sizes)) not in self._decided:
            self._decided[key] = self._room()
        if isinstance(fit := self._decided[key], str):
            raise NotCompiled(fit)
        self._fit: Fit | Frugal = fit
        self._live, self._since = (
            scheduler.watch.live_before_a_compile(),
            time.monotonic(),
        )

    @property
    def shares_its_generator(self) -> bool:
        """A plan repeats its draws by setting the default generator back."""
        return self._scheduler.device.type == "cpu" and self._kind.met_other_threads

    def request(self, values: Values) -> Request:
        if isinstance(self._fit, Frugal):
            return self._fit
        return None if self._fit.keeps_all else self._share(values)

    def note_compile(self) -> None:
        self.compile_seconds = time.monotonic() - self._since
        self._scheduler.watch.compiled(self._live)

    def run(self, traced: TracedBlock, args: Sequence[Any]) -> Sequence[Any]:
        if self.has_traced:
            self.note_compile()
        values = traced.sizes_of(args)
        plan = self._decided.get((traced, values))
        if plan not in traced.plans_for(args):
            plan = self._decided[traced, values] = self._choose(traced, values, args)
        self._take_a_turn(plan, values)
        if not plan.passes:  # before 2.9, a backward is compiled when it first runs
            self._scheduler.watch.compiled(None)
        plan.passes += 1
        call = CompiledCall(self._scheduler, self._kind, self._sizes)
        call.block, call.trusts_inputs = weakref.ref(self._block), self._is_checkpointed
        return call.call(plan, values, traced.module, traced.outputs, args)

    def _take_a_turn(self, plan: Plan, values: Values) -> None:
        kind, decided, fit = self._kind, self._decided, self._fit
        if (left := decided.get((kind, plan))) is None:
            count, footprint = None, plan.footprint
            if isinstance(fit, Fit) and not footprint.is_default:
                eager = kind.eager_costs or EagerCosts.usual(
                    fit.eager_saved, footprint.forward_time(values)
                )
                costs = footprint.held(values), footprint.time(values), eager
                fit = fit._replace(eager_peak=self._eager_peak(plan, values))
                count = compiled_calls(fit, *costs, self.fuses, self._scheduler.on_gpu)
            left = math.inf if count is None else count
        decided[kind, plan] = left - 1
        if left == 1:
            decided[kind, self._sizes] = ""

    def _room(self) -> Fit | Frugal | str:
        """Return a text if the kind should be eager in this pass."""
        scheduler, watch = self._scheduler, self._scheduler.watch
        waits = watch.awaits_state and scheduler.passes < _MOST_PASSES_WITHOUT_AN_UPDATE
        if not waits and (fit := scheduler.fit(self._kind)):
            return fit
        if self._kind.is_too_large or not self._kind.eager_backwards:
            self._kind.is_too_large = True
            count = self._kind.count
            # With gradients, and Adam's state.
            taken = watch.live() + 3 * count * trained_bytes(self._block)
            return Frugal.first(count, watch.limit, taken)
        return "its plan waits for a measured step, with the optimizer's state"

    def _choose(self, traced: TracedBlock, values: Values, args: Sequence[Any]) -> Plan:
        if isinstance(self._fit, Frugal):
            return self._lowest(traced, values, args)
        rooms = self._fit.rooms

        def best(share: float = 1) -> Plan | None:
            fitting = (
                p for p in traced.plans_for(args) if _fits(p, values, rooms, share)
            )
            return min(fitting, key=lambda p: p.footprint.time(values), default=None)

        wanted, plan = self.request(values), best()
        if plan is None:
            self._add(
                traced, self._share(values) if wanted in traced.requests else wanted
            )
        elif not plan.footprint.is_default and _has_room_for_more(plan, wanted):
            traced.wanted[wanted] += 1
            is_first = len(traced.plans) == 1 and isinstance(plan.request, Frugal)
            if is_first or traced.wanted[wanted] >= _PASSES_FOR_A_QUICKER_PLAN:
                self._add(traced, wanted)
        if plan := best() or best(1 - _MOST_RERUN):
            return plan
        return self._lowest(traced, values, args)

    def _lowest(self, traced: TracedBlock, values: Values, args: Sequence[Any]) -> Plan:
        plans = traced.plans_for(args)
        lowest = min(plans, key=lambda p: _peak(p, values), default=None)
        if lowest is None or _peak(lowest, values) >= self._eager_peak(lowest, values):
            cause = "eager calls take less memory, and the limit needs that"
            self._decided[self._kind, self._sizes] = cause
            raise NotCompiled(cause)
        return lowest

    def _eager_peak(self, plan: Plan, values: Values) -> float:
        """Return that of a call that saves nothing: measured, or else a guess."""
        if isinstance(self._fit, Fit) and self._fit.eager_peak < math.inf:
            return self._fit.eager_peak
        saved = plan.footprint.held_by_default(values)
        saved *= _UNFUSED_SAVES if self.fuses else 1
        return self._kind.least_need or _EAGER_OVER_SAVED * saved or math.inf

    def _share(self, values: Values) -> Share:
        assert isinstance(self._fit, Fit)
        return Share(values, self._fit.rooms, True, False)

    def _add(self, traced: TracedBlock, request: Request) -> None:
        if len(traced.requests) >= MOST_PLANS or not self.may_compile:
            return
        if any(_is_as_low(each, request) for each in traced.requests):
            return
        try:
            traced.plans.append(traced.compile(request))
            traced.requests.append(request)
        except CannotAdd:
            traced.requests += [request] * MOST_PLANS
        self.note_compile()


def _fits(plan: Plan, values: Values, rooms: Sequence[Room], share: float) -> bool:
    """``share`` is that of the other calls which keep what they save."""
    footprint = plan.footprint
    held = footprint.held(values) * share
    return all(
        copies * held + (0 if phase == "between" else footprint.peak(phase, values))
        <= room
        for phase, copies, room in rooms
    )


def _peak(plan: Plan, values: Values) -> int:
    return max(plan.footprint.peak(each, values) for each in ("forward", "backward"))


def _has_room_for_more(plan: Plan, wanted: Request) -> bool:
    made_for = plan.request
    if not (isinstance(made_for, Share) and isinstance(wanted, Share)):
        return True
    return made_for.sizes != wanted.sizes or wanted.limit > 1.25 * made_for.limit


def _is_as_low(made_for: Request, wanted: Request) -> bool:
    """Say whether a compile would give much the same plan again."""
    if not (isinstance(made_for, Share) and isinstance(wanted, Share)):
        return made_for == wanted
    is_near = 0.9 * made_for.limit <= wanted.limit <= 1.1 * made_for.limit
    return is_near and (made_for.sizes == wanted.sizes or wanted.limit == 1)

"""The options of each call of a pass, from measured passes and compiled plans."""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import cast, NamedTuple

from .._schedule.demands import Demand, Outline
from .._schedule.needs import LEAN, Needs, Part, Sizes
from .._schedule.options import (
    Costs,
    eager_options,
    NOTHING,
    offloading,
    Rises,
    spanning,
    STEP_OVER_FORWARD,
)
from .._schedule.spans import fewest_snapshots, kept_inputs
from .._schedule.terms import Machine, Option, Slot, Way
from .calls import Kind
from .traced import Compiled, Plan, Traced


# Plans that are yet to be compiled are guessed at these shares of the way from each
# plan to the next higher one. Cheap values go first, so time falls with the square.
_GUESSES = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4)
# Until it is compiled, PyTorch's default plan is taken to hold this much more.
_DEFAULT_MARGIN = 1.1
# A compiled call takes this share of an eager one's time on the host.
_COMPILED_HOST_SHARE = 0.4
# The script asked to compile, so an eager call must save this share of a forward.
_EAGER_HANDICAP = 1 / 2


class Guess(NamedTuple):
    """Stands for a plan that could be compiled."""

    traced: Traced
    is_default: bool = False


class Menus:
    """For one pass, of these sizes, that is like the outline."""

    def __init__(
        self,
        outline: Outline,
        sizes: Sizes,
        scale: float,
        has_gradients: bool,
        needs: Needs,
        eager: Mapping[Hashable, Demand],
        machine: Machine,
    ) -> None:
        """``eager`` has a call of each kind, for those that were measured compiled."""
        self.outline, self._sizes, self._scale = outline, sizes, scale
        self.has_gradients, self._needs, self._eager = has_gradients, needs, eager
        share = machine.link_room / max(len(outline.demands), 1)
        self.machine = machine._replace(link_room=share)
        self._made: dict[object, tuple[Option, ...]] = {}

    def slots(
        self,
        start: int,
        compiled: Sequence[Compiled | None],
        sweeps: int = 0,
        guesses: bool = False,
    ) -> list[Slot]:
        """``sweeps`` bounds how often spans may run a block's forward."""
        demands, spanned = self.outline.demands, set()
        if sweeps:
            links = [n for n, d in enumerate(demands) if d.costs != NOTHING]
            kept = kept_inputs(len(links), fewest_snapshots(len(links), sweeps))
            spanned = {slot for n, slot in enumerate(links[:-1]) if n not in kept}
        found = []
        for slot, (demand, own) in enumerate(zip(demands, compiled)):
            key = *demand[:3], own, slot in spanned, guesses, not slot
            if (options := self._made.get(key)) is None:
                options = self._made[key] = self._options(demand, *key[3:])
            found.append(Slot(options, *(start + each for each in demand[3:])))
        return found

    def costs_of(self, demand: Demand) -> Costs | None:
        own = demand if demand.costs else self._eager.get(cast(Kind, demand.kind))
        if own is None or own.costs is None:
            return None
        return own.costs.scaled(self._scale * demand.sizes[0] / max(own.sizes[0], 1))

    def excess(self, kind: Kind, call: Compiled, plan: Plan | None, phase: str) -> int:
        """Return what it takes beyond its prediction, or else what its siblings do."""
        parts = {p: Part(phase, kind, p, self.has_gradients) for p in call.traced.plans}
        if plan and self._needs.of(parts[plan], call.sizes).is_bound:
            own = self._needs.excess(parts[plan], call.sizes)
            return own if call.scale == 1 else max(own, 0)
        return max(0, *(self._needs.excess(p, call.sizes) for p in parts.values()))

    def _options(
        self,
        demand: Demand,
        call: Compiled | None,
        may_span: bool,
        guesses: bool,
        is_first: bool,
    ) -> tuple[Option, ...]:
        kind, costs = cast(Kind, demand.kind), self.costs_of(demand)
        inputs = sum(costs.inputs) if costs else 0
        if is_first and costs:  # the model's own code holds its input
            costs = costs._replace(inputs=())
        if call is None:
            return tuple(self._eager_options(demand, costs, may_span))
        plans = [self._option_for(kind, call, each) for each in call.plans]
        if guesses and not call.traced.is_pinned:
            plans += self._guesses(call, plans)
        eager = []
        if call.traced.is_a_blocks and costs is not None:
            eager = self._eager_options(
                demand, costs._replace(has_checkpoint=False), may_span
            )
            host_time = _COMPILED_HOST_SHARE * eager[0].host_time
            plans = [
                e._replace(host_time=host_time, cover=max(e.cover, costs.timing.cover))
                for e in plans
            ]
            # Two models gave these times. Only fusion makes them truly differ.
            lead = (
                plans[0].device_time
                - call.scale * call.plans[0].time(call.values)
                - eager[0].device_time
            )
            lead = max(lead, 0) if call.traced.fuses else lead
            lead += _EAGER_HANDICAP * costs.timing.time
            eager = [e._replace(device_time=e.device_time + lead) for e in eager]
        return (
            *plans,
            *self._under_the_floor(kind, call, plans, inputs, is_first, may_span),
            *eager,
        )

    def _eager_options(
        self, demand: Demand, costs: Costs | None, may_span: bool
    ) -> list[Option]:
        kind = cast(Kind, demand.kind)
        is_first_size = demand.sizes == self.outline.sizes
        sizes = self._sizes if is_first_size else demand.sizes
        scale = 1 if is_first_size else max(self._scale, 1)
        forward, backward = (
            int(scale * self._needs.of(Part(phase, kind), sizes).bytes)
            for phase in ("forward", "backward")
        )
        if costs is None or costs == NOTHING:
            return [Option(Way.KEEP, 0, forward, 0, 0, 0)]
        if kind.why_not_replayed:
            costs = costs.without_replays()
        lean = self._needs.of(Part("forward", kind, None, LEAN), sizes)
        rises = Rises(
            forward,
            backward,
            kind in self._needs.replayed,
            int(scale * lean.bytes) if lean.is_bound else forward,
        )
        return eager_options(costs, rises, self.machine, may_span)

    def _option_for(self, kind: Kind, call: Compiled, plan: Plan) -> Option:
        # Any of its calls may be the first to run it. The first plan has no other.
        is_new = not (plan.has_run or plan is call.plans[0])
        peaks = (
            call.peak(plan, phase, self.has_gradients)
            + is_new * call.traced.tuning
            + self.excess(kind, call, plan, phase)
            for phase in ("forward", "backward")
        )
        # Some of a peak is fixed, so a foreseen one is never scaled down.
        forward, backward = (int(max(call.scale, 1) * each) for each in peaks)
        cover = call.scale * call.plans[0].footprint.forward_time(call.values)
        time = STEP_OVER_FORWARD * cover + call.scale * plan.time(call.values)
        held = int(call.scale * plan.footprint.held(call.values))
        return Option(Way.COMPILED, held, forward, backward, time, 0, cover, plan=plan)

    def _guesses(self, call: Compiled, plans: list[Option]) -> Iterator[Option]:
        known, traced = sorted(plans, key=lambda each: each.held), call.traced
        top, footprint = known[-1], cast(Plan, known[-1].plan).footprint
        if not any(p.footprint.is_default and not p.skips_inductor for p in call.plans):
            held = _DEFAULT_MARGIN * footprint.held_by_default(call.values)
            more = int(call.scale * (held + footprint.untiled(call.values))) - top.held
            more = 0 if footprint.is_default else max(more, 0)
            # It holds new gradients beside the old ones.
            twice = traced.trained * (
                self.has_gradients and footprint.accumulates_in_place
            )
            default = top._replace(
                held=top.held + more,
                forward=top.forward + more,
                backward=top.backward + more,
                device_time=STEP_OVER_FORWARD * top.cover,
            )
            known.append(default)
            yield default._replace(
                backward=default.backward + twice, plan=Guess(traced, True)
            )
        for (low, high), share in itertools.product(
            itertools.pairwise(known), _GUESSES
        ):
            held, forward, backward = (
                a + int(share * (b - a)) for a, b in zip(low[1:4], high[1:4])
            )
            lost = (1 - share) ** 2 * (low.device_time - high.device_time)
            yield Option(
                Way.COMPILED,
                held,
                forward,
                backward,
                high.device_time + lost,
                0,
                low.cover,
                plan=Guess(traced),
            )

    def _under_the_floor(
        self,
        kind: Kind,
        call: Compiled,
        plans: list[Option],
        input_bytes: int,
        is_first: bool,
        may_span: bool,
    ) -> Iterator[Option]:
        """A plan's saved tensors are taken to have the size of its input."""
        if kind.count < 2:
            return
        stream = call.tangents * call.scale
        unit = max(int(stream or input_bytes), 1)
        inputs = [unit] * (call.traced.is_a_blocks and not is_first)
        for each in plans if self.machine.link_room and unit > 1 else ():
            sizes = [unit] * (each.held // unit) + inputs
            yield from offloading(each, sizes, self.machine)
            if sizes and each.held % unit:  # smaller tensors go only with all the rest
                yield from offloading(each, [each.held + sum(inputs)], self.machine)
        if may_span and inputs:
            lowest = min(plans, key=lambda each: each.held)
            yield spanning(
                lowest, unit, lowest.cover, lowest.host_time / STEP_OVER_FORWARD
            )

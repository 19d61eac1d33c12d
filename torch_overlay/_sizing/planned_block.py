"""What a call of a block takes under ``compile=True``, with each of its plans."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Hashable
from typing import NamedTuple

from torch import Tensor
from torch._dynamo.exc import TorchDynamoException
from torch.utils._pytree import tree_map_only

from .._graphs.costs.model import CostModel
from .._graphs.graph.joint import JointGraph
from .._graphs.graph.nodes import tensors_of
from .._graphs.policy.budget import StockChoice
from .._graphs.policy.peak import PeakChoice
from .._graphs.policy.requests import Frugal
from .._graphs.prediction.profile import MEASURED_MARGIN
from .._graphs.prediction.reader import CannotModel
from .._graphs.rewrites.accumulation import with_accumulation
from .._graphs.rewrites.own_costs import own_costs
from .._graphs.rewrites.tiling import WHOLE_BLOCK
from .._model.blocks.block import HAS_HOOKS, has_hooks_inside
from .._model.blocks.compiled import cause_of
from .._model.blocks.refusals import CannotCompile
from .._patching.block_graphs import as_eager_does, checked_outputs
from .eager_block import BlockCost, Call
from .explain.points import simulated_policy
from .explain.tracing import study, Traced
from .hollow import meta_like
from .op_times import graph_time
from .quantized import is_packed


# Plans are made at these shares of the way from the lowest peak to the default plan's.
_BETWEEN = (0, 0.25, 0.5, 0.75)


# A plan is scaled to calls between these multiples of the one that was traced. A
# smaller call has fewer tiles, or none.
_SCALES = 0.8, 4
# Tiles add up each gradient in fp32, beside its own type.
_COPIES_OF_FIXED_BYTES = 3


class _Trace(NamedTuple):
    call: Call
    plans: list[BlockCost]  # none if the block cannot be compiled

    def scale_to(self, other: Call) -> float:
        return max(other.stream_bytes, 1) / max(self.call.stream_bytes, 1)

    def doubt(self, other: Call) -> int:
        """Return how many bytes the frugal plan's peak may be off, by scaling.

        Eager's peak shows what does not grow with the tokens: gradients, or a square.
        """
        scale, lowest = self.scale_to(other), self.plans[0].backward
        if not _SCALES[0] <= scale <= _SCALES[1]:
            return other.plain.backward
        bend = abs(other.plain.backward - scale * self.call.plain.backward)
        return int(min(_COPIES_OF_FIXED_BYTES * bend, max(scale, 1) * lowest))

    def scaled(self, plan: BlockCost, other: Call) -> BlockCost:
        old, new, scale = self.call, other, self.scale_to(other)
        sizes = zip(plan[:3], new.plain, old.plain)
        forward, held, backward = (int(own * a / (b or 1)) for own, a, b in sizes)
        # Attention's time grows faster than the tokens, and no compiler shortens it.
        time = scale * plan.time + new.plain.time - scale * old.plain.time
        if plan.held < old.stream_bytes:
            time += new.forward_time - scale * old.forward_time
        time = max(time, min(scale * plan.time, new.plain.time) / 2)
        forward += new.stream_bytes  # a copy, since the script may write to its input
        return BlockCost(forward, held, backward, time, cached=new.plain.cached)


class PlannedBlocks:
    """A trace takes seconds, so its plans are scaled to other sizes as eager's are."""

    def __init__(self, traced: Traced, limit: int, taken: int) -> None:
        self._traced, self._limit, self._taken = traced, limit, taken
        self._traces: dict[Hashable, list[_Trace]] = {}
        self.failures: dict[str, str] = {}  # by the block's type

    def plans(self, call: Call, runs: int) -> list[BlockCost]:
        """Return the lowest plan, and then ever quicker ones."""
        if not call.has_backward:
            return [call.plain]
        if call.signature not in self._traces:
            self.trace(call, runs)
        if not (trace := self._nearest(call)).plans:
            return call.replayed
        plans, eager = (
            [trace.scaled(each, call) for each in trace.plans],
            call.replayed[0],
        )
        # Training stays eager where that takes less, and the limit needs it.
        return [eager, *plans] if eager.backward < plans[0].backward else plans

    def doubt(self, call: Call) -> int:
        if not call.has_backward or not (trace := self._nearest(call)).plans:
            return 0
        return trace.doubt(call)

    def trace(self, call: Call, runs: int) -> None:
        args, kwargs = tree_map_only(Tensor, meta_like, call.inputs_without_cache)
        traced = self._traced._replace(autocast=call.autocast)
        analyse = functools.partial(self._plans_in, call, runs)
        # A packed layer's stand-in is a custom Function, as the library's own is.
        has_packed = any(map(is_packed, call.block.modules()))
        check = functools.partial(checked_outputs, trusts_functions=has_packed)
        try:
            if has_hooks_inside(call.block):
                raise CannotCompile(HAS_HOOKS)
            with warnings.catch_warnings(), as_eager_does():
                warnings.filterwarnings("ignore", module="torch._dynamo")
                plans = study(call.block.forward, args, kwargs, analyse, traced, check)
        except (ValueError, CannotCompile, CannotModel, TorchDynamoException) as error:
            plans, cause = [], cause_of(error.__cause__ or error)
            self.failures[type(call.block).__name__] = cause
        self._traces.setdefault(call.signature, []).append(_Trace(call, plans))

    def _nearest(self, call: Call) -> _Trace:
        def distance(trace: _Trace) -> tuple[int, float]:
            doubt = trace.doubt(call) if trace.plans else 0
            return doubt, abs(math.log(trace.scale_to(call)))

        return min(self._traces[call.signature], key=distance)

    def _plans_in(
        self, call: Call, runs: int, stock: StockChoice, joint: JointGraph
    ) -> list[BlockCost]:
        costs = dataclasses.replace(
            own_costs(call.accumulates), cpu_stands_for_gpu=self._traced.stands_in
        )
        time = graph_time(joint, costs)
        if call.accumulates:
            shapes = {each.shape for each in call.block.parameters()}
            weights = (n for n in joint.gradient_of if tensors_of(n)[0].shape in shapes)
            joint = with_accumulation(joint, set(weights))
        request = Frugal.first(runs, self._limit, self._taken)
        variants = simulated_policy(stock, joint, costs).variants(
            joint, request, "none"
        )
        planning = variants.plain.planning
        low, high = planning.planner.cut_plans[0].peak, planning.planner.default.peak
        limits = (low + int(share * (high - low)) for share in _BETWEEN)
        further = (*map(planning.planner.within, limits), planning.planner.default)
        choices = [planning.choice_of(each, None) for each in further]
        lowest = variants.choose_frugal(request.room)
        if WHOLE_BLOCK in lowest.rewrite:  # a longer call has groups of heads too
            lowest, choices = variants.choose_frugal(0), [lowest, *choices]
        found = [_cost(lowest, time, costs)]
        for each in (_cost(choice, time, costs) for choice in choices):
            if each.time < found[-1].time:
                found.append(each)
        return found


def _cost(choice: PeakChoice, time: float, costs: CostModel) -> BlockCost:
    joint, (forward, held, backward) = choice.joint, choice.phases
    given = joint.sizes.storages(joint.inputs)
    ends = joint.sizes.storages([*joint.outputs, *joint.tangents])
    outside = sum(size for storage, size in ends.items() if storage not in given)
    # Where a whole block runs in tiles, Inductor has nothing to fuse at its fullest.
    margin = MEASURED_MARGIN * (costs.inductor and WHOLE_BLOCK not in choice.rewrite)
    forward, backward = (n + int(margin * (n - held)) for n in (forward, backward))
    return BlockCost(forward, held, backward - outside, time + choice.time)

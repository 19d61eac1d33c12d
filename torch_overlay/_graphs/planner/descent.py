"""Lowering a plan's peak by small changes, which the segments' estimate misses."""

import math
from collections.abc import Iterator
from itertools import accumulate

from .cuts import Cuts
from .liveness import Plan, simulate
from .op_graph import OpGraph


# Counted, not timed, so that ranks agree. Small graphs can afford a longer search.
_FEWEST_TRIES, _OPS_TO_SIMULATE = 24, 60_000
# What starting a simulation costs, in ops.
_OPS_PER_TRY = 20


def descend(
    graph: OpGraph, plan: Plan, cuts: Cuts, most_cost: float = math.inf
) -> Plan:
    tries = max(_FEWEST_TRIES, _OPS_TO_SIMULATE // (len(graph.ops) + _OPS_PER_TRY))
    seen = {plan.saved}
    while True:
        for saved in _neighbours(graph, plan, cuts):
            if saved in seen:
                continue
            if len(seen) > tries:
                return plan
            seen.add(saved)
            candidate = simulate(graph, saved)
            if candidate.cost <= most_cost and _height(candidate) < _height(plan):
                plan = candidate
                break
        else:
            return plan


def _height(plan: Plan) -> tuple[int, int, float]:
    # Like layers reach the same peak, and lowering one of them is progress.
    ties = plan.memory.count(plan.memory[plan.fullest]) if plan.memory else 0
    return plan.peak, ties, plan.time


def _neighbours(graph: OpGraph, plan: Plan, cuts: Cuts) -> Iterator[frozenset[int]]:
    """Yield changes to what is held at the peak, most promising first."""
    if not plan.memory:
        return
    peak = plan.fullest
    done = plan.backward[: max(peak + 1 - plan.backward_begins, 0)]
    rebuilt = [
        tensor
        for index in done
        for tensor in graph.ops[index].makes
        if tensor in graph.saveable and plan.backward_until.get(tensor, 0) >= peak
    ]
    held = [t for t in plan.saved - graph.required if plan.backward_until[t] >= peak]
    # Each move: the bytes that it may gain, where it lies, and what it changes.
    moves = [(graph.sizes[t], t, t, False) for t in (*held, *rebuilt)]
    if rebuilt:
        made = [0] * len(cuts)
        for tensor in rebuilt:
            made[cuts.first_at(graph.maker[tensor])] += graph.sizes[tensor]
        first, last = (f(graph.maker[t] for t in rebuilt) for f in (min, max))
        added = cuts.widths(ignored=plan.saved)
        for cut, spared in enumerate(accumulate(made)):
            if first <= cuts.positions[cut] <= last:
                moves.append((spared - added[cut], cuts.positions[cut], cut, True))
    for _, _, which, is_cut in sorted(moves, key=lambda move: move[:2], reverse=True):
        yield plan.saved | cuts.tensors([which]) if is_cut else plan.saved ^ {which}

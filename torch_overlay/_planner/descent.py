"""Lowering a plan's peak by small changes, which the segments' estimate misses."""

import math
from collections.abc import Iterator

from .cuts import Cut
from .graph import StepGraph
from .liveness import Plan, simulate


# Counted, not timed, so that ranks agree. Small graphs can afford a longer search.
_FEWEST_TRIES, _OPS_TO_SIMULATE = 24, 60_000


def descend(
    graph: StepGraph, plan: Plan, cuts: list[Cut], most_cost: float = math.inf
) -> Plan:
    tries = max(_FEWEST_TRIES, _OPS_TO_SIMULATE // (len(graph.ops) + 20))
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
    return plan.peak, plan.memory.count(plan.peak), plan.cost


def _neighbours(
    graph: StepGraph, plan: Plan, cuts: list[Cut]
) -> Iterator[frozenset[int]]:
    """Yield changes to what is held at the peak, most promising first."""
    if not plan.memory:
        return
    peak = plan.memory.index(plan.peak)
    done = plan.backward[: max(peak + 1 - plan.backward_begins, 0)]
    rebuilt = [
        tensor
        for index in done
        for tensor in graph.ops[index].makes
        if tensor in graph.saveable and plan.backward_until.get(tensor, 0) >= peak
    ]
    held = [t for t in plan.saved - graph.required if plan.backward_until[t] >= peak]
    moves = [(graph.sizes[t], t, plan.saved - {t}) for t in held]
    moves += [(graph.sizes[t], t, plan.saved | {t}) for t in rebuilt]
    makers = [graph.maker[tensor] for tensor in rebuilt]
    for cut in cuts:
        if makers and min(makers) <= cut.position <= max(makers):
            spared = sum(
                graph.sizes[t] for t in rebuilt if graph.maker[t] <= cut.position
            )
            gain = spared - sum(graph.sizes[t] for t in cut.tensors - plan.saved)
            moves.append((gain, cut.position, plan.saved | cut.tensors))
    for _, _, saved in sorted(moves, key=lambda move: move[:2], reverse=True):
        yield saved

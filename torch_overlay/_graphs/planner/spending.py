"""Spending the bytes that a plan leaves under a limit, with the knapsack solver."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import itemgetter, sub
from typing import NamedTuple

from .liveness import Plan, simulate
from .op_graph import OpGraph
from .other_memory import Load


Solver = Callable[
    [Sequence[float], Sequence[float], float], tuple[float, list[int], list[int]]
]
# The value of saving each set of tensors, given the plan so far.
Candidates = Callable[[OpGraph, Plan], dict[frozenset[int], float]]

# Each round costs a simulation, and frees less room than the one before.
_MOST_ROUNDS = 6
_ALONE = (Load("forward", 0, 0), Load("backward", 0, 0))


class _Item(NamedTuple):
    tensors: frozenset[int]
    value: float
    size: int
    # Saving it adds its size from this moment until the one that would rebuild it.
    start: int
    stop: int


def costly_ops(graph: OpGraph, plan: Plan) -> dict[frozenset[int], float]:
    return _candidates(graph, plan, only_costly=True)


def all_ops(graph: OpGraph, plan: Plan) -> dict[frozenset[int], float]:
    return _candidates(graph, plan, only_costly=False)


def _candidates(
    graph: OpGraph, plan: Plan, only_costly: bool
) -> dict[frozenset[int], float]:
    """Return, for each op that is rerun, the fewest bytes that would spare it.

    Those are its results, or tensors made from them by cheap ops: saving the residual
    sum after a matmul spares the matmul, and cuts the forward as well.
    """
    sizes = graph.sizes.__getitem__
    # What to save so that no reader needs a tensor, or None if nothing else will do.
    instead: dict[int, frozenset[int] | None] = dict.fromkeys(graph.gradients)
    candidates: dict[frozenset[int], float] = {}
    costly = set()
    for index in reversed(plan.backward):
        op = graph.ops[index]
        shield: frozenset[int] | None = frozenset() if op.in_forward else None
        for tensor in op.makes:
            if shield is None or tensor in plan.saved or tensor not in instead:
                continue
            choice = instead[tensor]
            if tensor in graph.saveable and (
                choice is None or sizes(tensor) < sum(map(sizes, choice))
            ):
                choice = frozenset([tensor])
            shield = None if choice is None else shield | choice
        if shield and op.time:
            candidates[shield] = candidates.get(shield, 0) + op.time
        if op.cost and op.in_forward:
            costly.add(shield)
            shield = None
        for tensor in op.reads:
            others = instead.get(tensor, frozenset())
            instead[tensor] = (
                None if shield is None or others is None else shield | others
            )
    return {s: time for s, time in candidates.items() if s in costly or not only_costly}


def spend(
    graph: OpGraph, plan: Plan, limit: int, candidates: Candidates, solve: Solver
) -> Plan:
    """Return ``plan`` with the best of the candidates that keep it within ``limit``.

    Saving a tensor also shortens what is rebuilt, which frees room for another round.
    """
    allowed = limit
    for _ in range(_MOST_ROUNDS):
        chosen = _choose(graph, plan, _items(graph, plan, candidates), allowed, solve)
        if not chosen:
            break
        richer = simulate(graph, plan.saved.union(*(item.tensors for item in chosen)))
        if richer.peak <= limit:
            plan, allowed = richer, limit
        else:
            # An op that now runs later keeps its own inputs for longer.
            allowed -= richer.peak - limit
    return plan


def _items(graph: OpGraph, plan: Plan, candidates: Candidates) -> list[_Item]:
    rerun_at = {index: m for m, index in enumerate(plan.backward, plan.backward_begins)}
    retains_graph = graph.other_memory.retains_graph
    items = [
        _Item(
            tensors,
            value,
            size=sum(graph.sizes[t] for t in tensors),
            start=min(plan.forward_until[t] for t in tensors) + 1,
            stop=len(plan.memory)
            if retains_graph
            else max(rerun_at[graph.maker[t]] for t in tensors),
        )
        for tensors, value in candidates(graph, plan).items()
    ]
    # The solver prefers the first of equal items, and the backward frees these soonest.
    return sorted(items, key=lambda item: (item.stop, -item.start, min(item.tensors)))


def _choose(
    graph: OpGraph, plan: Plan, items: list[_Item], limit: int, solve: Solver
) -> list[_Item]:
    """Solve a knapsack at the fullest moment, until no moment is over the limit."""
    loads = graph.other_memory.loads or _ALONE
    # One more moment, when the run has no bytes of its own, lies between the halves.
    memory, middle = [*plan.memory, 0], plan.backward_begins
    spans = {
        "forward": range(middle),
        "backward": range(middle, len(plan.memory)),
        "between": range(len(plan.memory), len(memory)),
    }
    while items:
        changes = [0] * len(memory)
        for item in items:
            if item.start < item.stop:
                changes[item.start] += item.size
                changes[item.stop] -= item.size
        added = list(accumulate(changes))
        total, overruns = sum(item.size for item in items), []
        for load in loads:
            if span := spans[load.phase]:
                free = limit - load.on_top(plan.phases.held)
                rooms = [max(free - memory[moment], 0) for moment in span]
                left = list(map(sub, rooms, added[span.start : span.stop]))
                index = left.index(min(left))
                excess = int(load.copies * total) - left[index]
                overruns.append((excess, span[index], rooms[index], load))
        excess, moment, room, load = max(overruns, key=itemgetter(0))
        if excess <= 0:
            break
        sizes = {
            item: math.ceil(item.size * count)
            for item in items
            if item.size and (count := load.copies + (item.start <= moment < item.stop))
        }
        held, values = list(sizes), [item.value for item in sizes]
        dropped = {held[i] for i in solve(list(sizes.values()), values, room)[2]}
        items = [item for item in items if item not in dropped]
    return items

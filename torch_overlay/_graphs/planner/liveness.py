"""The memory that a step holds at each moment, for one choice of saved tensors."""

from bisect import bisect_left
from collections.abc import Set
from dataclasses import dataclass, replace
from itertools import accumulate

from .op_graph import OpGraph
from .other_memory import Phases


@dataclass(frozen=True)
class Plan:
    saved: frozenset[int]
    peak: int  # with the step's other memory, which ``memory`` leaves out
    cost: float
    time: float
    # A moment is one op's run. The forward's come first, then those in ``backward``.
    memory: list[int]
    backward: list[int]
    # For each tensor, the last moment at which the forward or the backward holds it.
    forward_until: dict[int, int]
    backward_until: dict[int, int]
    phases: Phases
    fullest: int  # the first moment at the peak

    @property
    def backward_begins(self) -> int:
        return len(self.memory) - len(self.backward)


def simulate(graph: OpGraph, saved: Set[int]) -> Plan:
    """Return the plan that saves those of ``saved`` that the backward would read."""
    if graph.on_each_device:
        plans = [simulate(each, saved) for each in graph.on_each_device]
        highest = [max(held) for held in zip(*(plan.memory for plan in plans))]
        return replace(max(plans, key=lambda plan: plan.peak), memory=highest)
    ops, sizes = graph.ops, graph.sizes
    backward, used = _backward_order(graph, saved | graph.required)
    forward = forward_order(graph, used)
    end = len(forward) + len(backward)
    changes = [0] * (end + 2)

    def run(
        order: list[int], start: int, already_held: Set[int], absent: Set[int]
    ) -> dict[int, int]:
        until = {}
        for moment, index in enumerate(order, start):
            reads, makes, _, _, scratch, _, _ = ops[index]
            for tensor in reads:
                until[tensor] = moment
            for tensor in makes:
                if tensor in absent:
                    until[tensor] = moment
                elif tensor in already_held:
                    # An op that is run for one result makes all of them again.
                    scratch += sizes[tensor]
                else:
                    until[tensor] = moment
                    changes[moment] += sizes[tensor]
            if scratch:
                changes[moment] += scratch
                changes[moment + 1] -= scratch
        if fused := absent - graph.copies:
            for index in reversed(order):
                reads, makes = ops[index][:2]
                if makes and makes[0] in fused:
                    for tensor in reads:
                        until[tensor] = max(until[tensor], until[makes[0]])
        return until

    not_in_forward = (graph.fused_in_forward | graph.copies) - used
    not_in_backward = graph.fused_in_backward - used
    forward_until = run(forward, 0, frozenset(), not_in_forward)
    backward_until = run(backward, len(forward), used, not_in_backward)
    loads, drops_outputs, retains_graph = graph.other_memory
    kept = frozenset() if drops_outputs else graph.outputs
    forward_until.update(
        dict.fromkeys(graph.outputs, len(forward) - 1 if drops_outputs else end)
    )
    backward_until.update(dict.fromkeys(graph.gradients, end))
    if retains_graph:
        backward_until.update(dict.fromkeys(used, end))
    for tensor, moment in forward_until.items():
        if tensor not in used and tensor not in not_in_forward:
            changes[moment + 1] -= sizes[tensor]
    for tensor, moment in backward_until.items():
        is_output = tensor in used and tensor in kept
        if not is_output and tensor not in not_in_backward:
            changes[moment + 1] -= sizes[tensor]

    cost, time, held = 0.0, 0.0, sum(sizes[tensor] for tensor in used - kept)
    for moment, index in enumerate(backward, len(forward)):
        op = ops[index]
        if op.in_forward:
            cost, time = cost + op.cost, time + op.time
            if op.replay_bytes:
                held += op.replay_bytes
                changes[bisect_left(forward, index)] += op.replay_bytes
                changes[moment + 1] -= op.replay_bytes
    memory = list(accumulate(changes[:end]))
    first, second = memory[: len(forward)], memory[len(forward) :]
    phases = Phases(max(first, default=0), held, max(second, default=0))
    phase = "forward" if phases.forward >= phases.backward else "backward"
    if loads:
        phase = max(loads, key=lambda load: load.total(phases)).phase
    fullest = len(forward) - 1
    if phase == "forward" and first:
        fullest = first.index(phases.forward)
    elif phase == "backward" and second:
        fullest = len(forward) + second.index(phases.backward)
    return Plan(
        used,
        graph.other_memory.peak(phases),
        cost,
        time,
        memory,
        backward,
        forward_until,
        backward_until,
        phases,
        max(fullest, 0),
    )


def _backward_order(
    graph: OpGraph, saved: Set[int]
) -> tuple[list[int], frozenset[int]]:
    """Return the backward's ops in running order, and the saved tensors they read.

    PyTorch keeps the traced order of the backward's own ops, and runs what each one
    lacks just before it (``reordering_to_mimic_autograd_engine``).
    """
    ops, maker = graph.ops, graph.maker
    waiting = [False] * len(ops)
    for index in graph.backward_effects:
        waiting[index] = True
    used = set(graph.gradients & saved)
    for tensor in graph.gradients - used:
        waiting[maker[tensor]] = True
    for index in range(len(ops) - 1, -1, -1):
        if waiting[index]:
            for tensor in ops[index].reads:
                if tensor in saved:
                    used.add(tensor)
                else:
                    waiting[maker[tensor]] = True

    order: list[int] = []
    for root in (*range(graph.backward_start, len(ops)), *range(graph.backward_start)):
        if not waiting[root]:
            continue
        waiting[root] = False
        pulled = [root]
        for index in pulled:
            for tensor in ops[index].reads:
                if waiting[maker[tensor]] and tensor not in used:
                    waiting[maker[tensor]] = False
                    pulled.append(maker[tensor])
        pulled.sort()
        order += pulled
    return order, frozenset(used)


def forward_order(graph: OpGraph, saved: Set[int]) -> list[int]:
    """Saving a tensor that only the backward reads moves its ops into the forward."""
    ops, maker = graph.ops, graph.maker
    moved: set[int] = set()
    pending = list(saved)
    while pending:
        index = maker[pending.pop()]
        if not ops[index].in_forward and index not in moved:
            moved.add(index)
            pending += ops[index].reads
    return sorted([*graph.forward_ops, *moved]) if moved else graph.forward_ops

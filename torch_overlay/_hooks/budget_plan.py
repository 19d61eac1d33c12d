"""PyTorch's own plan for a budget, with the obligations counted and met."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._functorch import partitioners

from . import planning
from .planning import Planning
from .tensors import tensors_of


Chooser = Callable[..., list[fx.Node]]


def solve_min_cut(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Solve each min-cut only once for a graph, however many budgets are tried."""
    plan = planning.current.get()
    if plan is None or kwargs or len(args) != 3 or args[0] is not plan.graph:
        return stock(*args, **kwargs)
    options = dataclasses.astuple(args[2])
    if options not in plan.min_cuts:
        saved, banned = stock(*args)
        # Only tensors can be knapsack items; see the note on sizes in choose().
        plan.min_cuts[options] = saved, type(banned)(filter(tensors_of, banned))
    return plan.min_cuts[options]


def choose(stock: Chooser, plan: Planning) -> list[fx.Node]:
    # Among the inputs, a size has no storage, just like a tuple. PyTorch then takes
    # each op with several results for an input, and never offers it to the solver.
    inputs = plan.node_info.inputs
    tensors = [n for n in inputs if isinstance(n.meta.get("val"), torch.Tensor)]
    node_info = dataclasses.replace(plan.node_info, inputs=tensors)

    budget = plan.budget
    if budget == 0:
        plan.budget_bytes = 0
    elif budget < 1:
        default = stock(plan.graph, node_info, 1)
        whole = _size(default) - _size(tensors)
        if whole > 0:
            plan.budget_bytes = int(budget * whole)
            reserved = sum(plan.obligations.random_bytes.values())
            budget = max(budget - reserved / whole, 0)
    saved = stock(plan.graph, node_info, budget)
    plan.reason = plan.reason or f"no solver ran: {_why_no_solver_ran(plan, budget)}"
    return plan.obligations.added_to(saved, plan.node_info)


def _size(nodes: list[fx.Node]) -> int:
    return sum(map(partitioners._size_of, nodes))


def _why_no_solver_ran(plan: Planning, spendable: float) -> str:
    if plan.budget == 1:
        return "budget 1 is PyTorch's default plan"
    if plan.budget == 0:
        return "budget 0 recomputes all that it can"
    if spendable == 0:
        return "the random draws take the whole budget"
    if plan.budget_bytes is None:
        return "PyTorch's default plan saves no more than the inputs' size"
    return "a min-cut met the budget, or left nothing to choose"

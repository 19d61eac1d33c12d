"""PyTorch's own choice for a budget, with the constraints counted and met."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import fx
from torch._functorch import partitioners

from ..graph.joint import JointGraph
from ..rules.constraints import Constraints


# The partitioner's choose_saved_values_set(joint_graph, node_info, memory_budget).
StockChoice = Callable[..., list[fx.Node]]


class BudgetChoice(NamedTuple):
    saved: list[fx.Node]
    budget_bytes: int | None  # None where the budget is no limit
    spendable: (
        float  # the share that is left after the random draws and the copies of inputs
    )


def choose_for_budget(
    joint: JointGraph, constraints: Constraints, budget: float, stock: StockChoice
) -> BudgetChoice:
    # A symbolic size among the inputs has no storage, just like a tuple. PyTorch then
    # takes each op with several results for an input, and hides it from the solver.
    tensors = [n for n in joint.inputs if isinstance(n.meta.get("val"), torch.Tensor)]
    node_info = dataclasses.replace(joint.node_info, inputs=tensors)

    budget_bytes = 0 if budget == 0 else None
    if 0 < budget < 1:
        whole = _size(stock(joint.graph, node_info, 1)) - _size(tensors)
        if whole > 0:
            budget_bytes = int(budget * whole)
            reserved = sum(constraints.random_bytes.values())
            reserved += joint.sizes.total_bytes(constraints.inputs.copied)
            budget = max(budget - reserved / whole, 0)
    saved = constraints.added_to(stock(joint.graph, node_info, budget), joint)
    return BudgetChoice(saved, budget_bytes, budget)


def _size(nodes: list[fx.Node]) -> int:
    return sum(map(partitioners._size_of, nodes))

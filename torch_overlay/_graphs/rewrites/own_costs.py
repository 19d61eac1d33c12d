"""The cost model for a graph that may hold the rewrites' own ops."""

from dataclasses import dataclass

import torch
from torch import fx

from ..costs.call import Call
from ..costs.flops import has_flop_formula, is_custom
from ..costs.model import CostModel
from ..graph.sizes import Sizes
from ..policy import setting
from . import accumulation, row_launches, tile_op
from .custom_costs import custom_cost
from .program import parse
from .tile_costs import TileCosts


@dataclass(frozen=True)
class OwnCosts(CostModel):
    # Whether the parameters already have gradients for new ones to be added to.
    accumulates: bool = False
    may_run_ops: bool = False  # to time them, on the graph's real device

    def rerun_cost(self, node: fx.Node, sizes: Sizes) -> float:
        """The user's estimator does not know tiles."""
        if node.target is tile_op.OP:
            return node.meta.get(tile_op.FLOPS, 0)
        if node.target is row_launches.OP:
            return 0
        if self.estimator is None and is_custom(node) and not has_flop_formula(node):
            return custom_cost(node, sizes, self.may_run_ops)
        return super().rerun_cost(node, sizes)

    def kernel_scratch(self, call: Call, device: torch.device) -> int:
        if call.name == accumulation.NAME:
            return 0
        if call.name != tile_op.NAME:
            return super().kernel_scratch(call, device)
        program = parse(call.arguments["text"])
        rows = call.arguments["inputs"][program.is_tiled.index(True)].shape[0]
        costs = TileCosts(program, self.is_gpu(device), self.inductor)
        return costs.scratch(rows, program.tile_rows)

    def allocates(self, op: object) -> bool:
        return not (self.accumulates and op is accumulation.OP)


def own_costs(accumulates: bool = False, may_run_ops: bool = False) -> OwnCosts:
    stock = vars(setting.cost_model())
    return OwnCosts(**stock, accumulates=accumulates, may_run_ops=may_run_ops)

"""The cost model for a graph that may hold the rewrites' own ops."""

from dataclasses import dataclass

import torch
from torch import fx

from ..costs.call import Call
from ..costs.model import CostModel
from ..graph.sizes import Sizes
from ..policy import setting
from . import accumulation, tile_op
from .program import parse
from .tile_costs import TileCosts


@dataclass(frozen=True)
class OwnCosts(CostModel):
    # Whether the parameters already have gradients for new ones to be added to.
    accumulates: bool = False

    def rerun_cost(self, node: fx.Node, sizes: Sizes) -> float:
        """Tiles are always saved, and the user's estimator does not know them."""
        return 0 if node.target is tile_op.OP else super().rerun_cost(node, sizes)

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


def own_costs(accumulates: bool = False) -> OwnCosts:
    return OwnCosts(**vars(setting.cost_model()), accumulates=accumulates)

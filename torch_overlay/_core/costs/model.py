"""The cost model: all that the core is told about the compiler and the estimator."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import fx

from ..graph.nodes import op_name
from ..graph.sizes import Sizes
from ..planner.margin import Margin
from ..planner.op_graph import OpGraph
from .flops import flops_of, has_flop_formula, is_custom
from .scratch import scratch_bytes


# A fused kernel holds its operands and results at once, which costs a few tensors.
# docs/results/peak.md has the measurements behind these numbers.
_MARGIN_PERCENT, _MARGIN_TENSORS, _MOST_MARGIN_PERCENT = 5, 4, 30


@dataclass(frozen=True)
class CostModel:
    inductor: bool = False
    # The user's own value for running an op again. Without one, FLOPs are counted.
    estimator: Callable[[fx.Node], float] | None = None

    def rerun_cost(self, node: fx.Node, sizes: Sizes) -> float:
        """Return the cost of a costly op, and 0 for a cheap one."""
        if self.estimator is None or op_name(node).startswith("higher_order::"):
            return flops_of(node, sizes)
        return self.estimator(node) if has_flop_formula(node) or is_custom(node) else 0

    def scratch_bytes(self, node: fx.Node, sizes: Sizes) -> int:
        return scratch_bytes(node, sizes)

    def margin(self, graph: OpGraph) -> Margin:
        if not self.inductor:
            return Margin()
        sizes = (s for t, s in enumerate(graph.sizes) if t not in graph.gradients)
        fixed_bytes = _MARGIN_TENSORS * max(sizes, default=0)
        return Margin(_MARGIN_PERCENT, fixed_bytes, _MOST_MARGIN_PERCENT)

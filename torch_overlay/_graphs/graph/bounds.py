"""Upper bounds for the sizes that depend on data."""

import math
from typing import Any

import torch
from torch import fx, SymInt, Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from .nodes import is_view, tensors_of
from .ops import op_name


# Each has at most one row for each element of its first operand.
_SELECTIONS = (
    *("aten::nonzero", "aten::masked_select", "aten::_unique2"),
    *("aten::unique_dim", "aten::unique_consecutive"),
)


def upper_bounds(graph: fx.Graph) -> dict[Any, Any]:
    """Return a formula in the inputs' sizes, for each such symbol that has one."""
    bounds: dict[Any, Any] = {}
    if not any("unbacked_bindings" in node.meta for node in graph.nodes):
        return bounds
    for node in graph.nodes:
        for tensor in tensors_of(node):
            shape: Any = tensor.shape
            for dim, size in enumerate(shape):
                is_unknown = isinstance(size, SymInt) and free_unbacked_symbols(size)
                if is_unknown and (symbol := size.node.expr) not in bounds:
                    bound = _bound(node, tensor, dim) if symbol.is_Symbol else None
                    if isinstance(bound, SymInt):
                        bound = bound.node.expr.xreplace(bounds)
                    if bound is not None and not free_unbacked_symbols([bound]):
                        bounds[symbol] = bound
    return bounds


def _bound(node: fx.Node, result: Tensor, dim: int) -> Any:
    operands = [t for each in node.all_input_nodes for t in tensors_of(each)]
    masks = [each for each in operands[1:] if each.dtype in (torch.bool, torch.uint8)]
    size: Any = result.shape[dim]
    if (most := size.node.shape_env.bound_sympy(size.node.expr).upper) < 2**31:
        return int(most)
    if op_name(node) == "aten::index" and masks:
        return math.prod(masks[0].shape)
    if op_name(node) in _SELECTIONS:
        return math.prod(operands[0].shape)
    is_piece = op_name(node).startswith(("aten::slice", "aten::split")) and is_view(
        node
    )
    return operands[0].shape[dim] if is_piece else None

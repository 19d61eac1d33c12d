"""Computing a region's gradients for a tangent of 1, and scaling them later.

They can then be made in the forward, from the same tiles, so no matmul runs again.
"""

from collections.abc import Iterable, Set

import torch
from torch import fx

from ..graph.nodes import tangent_dependents
from ..graph.ops import argument, op_name
from .editor import CannotTile, Editor
from .regions import is_zero
from .row_ops import RESHAPES


_ATEN = torch.ops.aten

# Linear in their first operand, if no other depends on the tangent.
_LINEAR = RESHAPES | {
    *("aten::expand", "aten::t", "aten::permute", "aten::transpose", "aten::slice"),
    *("aten::neg", "aten::sum", "aten::mean", "aten::slice_backward", "aten::_to_copy"),
    *("aten::select", "aten::select_backward", "prims::convert_element_type"),
    *("aten::nll_loss_backward", "aten::_log_softmax_backward_data"),
    *("aten::_softmax_backward_data", "aten::tanh_backward", "aten::sigmoid_backward"),
}
# Linear in these operands together, so each must depend on the tangent or be zero.
_SUMS = {
    "aten::add": ("self", "other"),
    "aten::sub": ("self", "other"),
    "aten::where": ("self", "other"),
    "aten::masked_fill": ("self", "value"),
    "aten::scatter": ("self", "src"),
    "aten::scatter_add": ("self", "src"),
    "aten::slice_scatter": ("self", "src"),
    "aten::constant_pad_nd": ("self", "value"),
}


def scale_later(editor: Editor, ends: Iterable[fx.Node], anchor: fx.Node) -> None:
    """Free these nodes from the tangent. ``anchor`` is in the forward."""
    ends, dependent = list(ends), tangent_dependents(editor.graph)
    chain = set(ends) & dependent
    for node in reversed(editor.graph.nodes):
        if node in chain:
            chain.update(each for each in node.all_input_nodes if each in dependent)
    ordered = [node for node in editor.graph.nodes if node in chain]
    if not ordered:
        raise CannotTile("it has no gradients")
    tangent, *steps = ordered
    if tangent.meta["val"].dim() or any(node.op == "placeholder" for node in steps):
        raise CannotTile("its gradients come from more than one number")
    if not all(_is_linear(node, chain) for node in steps):
        raise CannotTile("its backward is not shown to be linear")
    editor.anchor, value = anchor, tangent.meta["val"]
    one = editor.emit(_ATEN.full.default, [], 1, dtype=value.dtype, device=value.device)
    unscaled = {tangent: one}
    for node in steps:
        args, kwargs = fx.map_arg(
            (node.args, node.kwargs), lambda n: unscaled.get(n, n)
        )
        unscaled[node] = editor.emit(node.target, *args, **kwargs)  # type: ignore[arg-type]
    for node in reversed(steps):
        editor.erase_unused([node])
        if node in ends and not node._erased:
            editor.anchor = node
            editor.replace(node, _scaled(editor, unscaled[node], tangent))


def _scaled(editor: Editor, gradient: fx.Node, tangent: fx.Node) -> fx.Node:
    """A zero stays zero, as a masked row's does in eager if the tangent is infinite."""
    value = gradient.meta["val"]
    was_zero = editor.emit(_ATEN.eq.Scalar, gradient, 0)
    scaled = editor.emit(_ATEN.mul.Tensor, gradient, tangent)
    zero = editor.emit(
        _ATEN.full.default, [], 0, dtype=value.dtype, device=value.device
    )
    return editor.emit(_ATEN.where.self, was_zero, zero, scaled)


def _is_linear(node: fx.Node, chain: Set[fx.Node]) -> bool:
    # Without the loss's scale, gradients in fp16 would round to zero.
    dtype = getattr(node.meta.get("val"), "dtype", None)
    if dtype not in (torch.float32, torch.float64, torch.bfloat16):
        return False
    name = op_name(node)
    given = (*node.args, *node.kwargs.values())
    varying = [
        i for i, each in enumerate(given) if isinstance(each, fx.Node) and each in chain
    ]
    if name in _SUMS:
        terms = [argument(node, each) for each in _SUMS[name]]
        in_chain = [isinstance(term, fx.Node) and term in chain for term in terms]
        is_homogeneous = all(a or is_zero(term) for a, term in zip(in_chain, terms))
        return is_homogeneous and sum(in_chain) == len(varying)
    if name == "aten::div":
        return varying == [0] and argument(node, "rounding_mode") is None
    return (
        len(varying) == 1
        if name in ("aten::mul", "aten::mm")
        else name in _LINEAR and varying == [0]
    )

"""Computing tiled gradients for a tangent of 1, and scaling them later.

They can then be made in the forward, from the same tiles, so no matmul runs again.
"""

import operator
from collections.abc import Iterable, Set

import torch
from torch import fx

from ..graph.nodes import tangent_dependents, tensors_of
from ..graph.ops import argument, op_name
from .editor import CannotTile, Editor
from .layouts import names, PERMUTATIONS, RESHAPES
from .scope import is_zero, Scope


_ATEN = torch.ops.aten

# Linear in their first operand, if no other depends on the tangent.
_LINEAR = (RESHAPES | PERMUTATIONS) | names(
    "expand slice select split split_with_sizes unbind index index_select gather "
    "neg sum mean cumsum flip _to_copy prims::convert_element_type "
    "slice_backward select_backward nll_loss_backward nll_loss2d_backward "
    "_log_softmax_backward_data _softmax_backward_data tanh_backward sigmoid_backward "
    "mse_loss_backward smooth_l1_loss_backward huber_loss_backward"
)
# Linear in these operands together, so each must depend on the tangent or be zero.
_SUMS = {
    **dict.fromkeys(names("add sub where"), ("self", "other")),
    **dict.fromkeys(names("masked_fill constant_pad_nd fill"), ("self", "value")),
    **dict.fromkeys(
        names("scatter scatter_add slice_scatter select_scatter copy"), ("self", "src")
    ),
    **dict.fromkeys(names("cat stack"), ("tensors",)),
    "aten::index_put": ("self", "values"),
    "aten::index_add": ("self", "source"),
}
_PRODUCTS = names("mul mm bmm")


def scale_later(editor: Editor, scope: Scope, ends: Iterable[fx.Node]) -> None:
    """Compute these nodes for a tangent of 1, and multiply by the real one after."""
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
    editor.anchor = scope.seed
    unscaled = {tangent: _number(editor, 1, tangent)}
    for node in steps:
        args, kwargs = fx.map_arg(
            (node.args, node.kwargs), lambda n: unscaled.get(n, n)
        )
        unscaled[node] = editor.emit(node.target, *args, **kwargs)  # type: ignore[arg-type]
    editor.anchor = min(chain.intersection(ends), key=ordered.index)
    fill = _fill_for_zeros(editor, scope, unscaled)
    for node in reversed(steps):
        editor.erase_unused([node])
        if node in ends and not node._erased:
            editor.anchor = node
            editor.replace(node, _scaled(editor, unscaled[node], tangent, fill))
    editor.erase_unused([fill])


def _fill_for_zeros(
    editor: Editor, scope: Scope, unscaled: dict[fx.Node, fx.Node]
) -> fx.Node:
    """Return what a gradient of zero becomes if the tangent is not finite.

    In eager it stays zero behind a mask that selects, and is NaN behind one that
    multiplies. So the narrow ops before the tiled ones also run on the true tangent.
    """
    emit, after = editor.emit, {*scope.wide, *scope.ends}
    for node in unscaled:
        if not after.isdisjoint(filter(unscaled.__contains__, node.all_input_nodes)):
            after.add(node)
    fill = _number(editor, 0, next(iter(unscaled)))
    for node, own in unscaled.items():
        if node not in after and node.op != "placeholder" and after & node.users.keys():
            is_lost = emit(_ATEN.eq.Scalar, own, 0)
            lost = emit(_ATEN.where.self, is_lost, node, _number(editor, 0, node))
            lost = emit(_ATEN.sum.default, lost, dtype=fill.meta["val"].dtype)
            fill = emit(_ATEN.add.Tensor, fill, emit(_ATEN.mul.Tensor, lost, 0))
    return fill


def _scaled(
    editor: Editor, gradient: fx.Node, tangent: fx.Node, fill: fx.Node
) -> fx.Node:
    was_zero = editor.emit(_ATEN.eq.Scalar, gradient, 0)
    scaled = editor.emit(_ATEN.mul.Tensor, gradient, tangent)
    fill = editor.convert(fill, gradient.meta["val"].dtype)
    return editor.emit(_ATEN.where.self, was_zero, fill, scaled)


def _number(editor: Editor, number: int, like: fx.Node) -> fx.Node:
    value = like.meta["val"]
    how = {"dtype": value.dtype, "device": value.device}
    return editor.emit(_ATEN.full.default, [], number, **how)


def _is_linear(node: fx.Node, chain: Set[fx.Node]) -> bool:
    # Without the loss's scale, gradients in fp16 would round to zero.
    dtypes = {tensor.dtype for tensor in tensors_of(node)}
    if not dtypes or dtypes - {torch.float32, torch.float64, torch.bfloat16}:
        return False
    name = op_name(node)
    read: list[fx.Node] = []
    fx.map_arg((node.args, node.kwargs), read.append)
    varying = [each for each in read if each in chain]
    if name in _SUMS:
        given = [argument(node, each) for each in _SUMS[name]]
        terms = given[0] if _SUMS[name] == ("tensors",) else given
        in_chain = [isinstance(term, fx.Node) and term in chain for term in terms]
        is_homogeneous = all(a or is_zero(term) for a, term in zip(in_chain, terms))
        return is_homogeneous and sum(in_chain) == len(varying)
    if name in _PRODUCTS:
        return len(varying) == 1
    is_quotient = name == "aten::div" and argument(node, "rounding_mode") is None
    is_listed = name in _LINEAR or node.target is operator.getitem
    return (is_listed or is_quotient) and varying == [node.args[0]]

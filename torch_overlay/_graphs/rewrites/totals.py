"""Rewriting an op that spans rows as one for each row, and a narrow one after it."""

import operator
from typing import Any

import torch
from torch import fx

from ..graph.ops import argument, op_name
from .editor import Editor
from .formulas import product, shape_of
from .layouts import LIKELIHOODS, op_of, POINTWISE_LOSSES, reduced_dims
from .scope import is_zero, Scope
from .tile_kernels import summing_dtype


_ATEN = torch.ops.aten
_NONE, _MEAN = 0, 1


def split_totals(editor: Editor, scope: Scope) -> bool:
    """Return whether the graph has changed."""
    count = editor.emitted
    for node in dict.fromkeys(map(op_of, (*scope.refusals, *scope.wide))):
        editor.anchor, name = node, op_name(node)
        if name in LIKELIHOODS and name.endswith("backward"):
            if op_name(argument(node, "total_weight")) != "aten::full":
                _split_loss_gradient(editor, node)
        elif name in LIKELIHOODS and argument(node, "reduction") != _NONE:
            _split_loss(editor, node)
        elif node not in scope.refusals or node._erased:
            continue
        elif name.removesuffix("_backward") in POINTWISE_LOSSES:
            _split_pointwise_loss(editor, node)
        elif name in ("aten::sum", "aten::mean"):
            _split_reduction(editor, scope, node)
        elif name == "aten::index":
            # Its gradient joins the scope only once it is a scatter.
            for each in [*node.args[1][0].users] if node.args[1][0] else ():  # type: ignore[index,union-attr]
                if op_name(each) in ("aten::index", "aten::index_put"):
                    editor.anchor = each
                    _split_picks(editor, each)
    return editor.emitted != count


def _split_reduction(editor: Editor, scope: Scope, node: fx.Node) -> None:
    source, dtype = node.all_input_nodes[0], node.meta["val"].dtype
    dims, rows, shape = reduced_dims(node), scope.wide[source].dims, shape_of(source)
    if within := [dim for dim in dims if dim not in rows and shape[dim] != 1]:
        op = _ATEN.sum.dim_IntList if op_name(node) == "aten::sum" else _ATEN.mean.dim
        each = editor.emit(op, source, sorted(within), True, dtype=summing_dtype(dtype))
        total = editor.emit(op, each, sorted(dims), bool(argument(node, "keepdim")))
        editor.replace(node, editor.convert(total, dtype))


def _split_loss(editor: Editor, node: fx.Node) -> None:
    scores, labels, weights, reduction, ignored = node.args
    emit, dtype = editor.emit, node.meta["val"][0].dtype
    wide = summing_dtype(dtype)
    each = emit(node.target, scores, labels, weights, _NONE, ignored)  # type: ignore[arg-type]
    loss = emit(_ATEN.sum.default, emit(operator.getitem, each, 0), dtype=wide)
    counted = counts = emit(_ATEN.ne.Scalar, labels, ignored)
    if weights is not None:
        classes = emit(_ATEN.mul.Tensor, labels, counted)
        counts = emit(
            _ATEN.mul.Tensor, emit(_ATEN.index.Tensor, weights, [classes]), counted
        )
    count = emit(_ATEN.sum.default, counts, dtype=wide)
    if reduction == _MEAN:
        loss = emit(_ATEN.div.Tensor, loss, count)
    results = editor.convert(loss, dtype), editor.convert(count, dtype)
    for user in list(node.users):
        editor.replace(user, results[user.args[1]])  # type: ignore[index]
    editor.erase_unused(results)


def _split_loss_gradient(editor: Editor, node: fx.Node) -> None:
    """Split it by rows, so that the pieces of a loss share their steps."""
    args: Any = node.args
    gradient, scores, labels, weights, reduction, ignored, count = args
    if reduction == _MEAN:
        gradient = editor.emit(_ATEN.div.Tensor, gradient, count)
    each = editor.emit(_ATEN.expand.default, gradient, shape_of(labels))
    value = count.meta["val"]
    one = editor.emit(_ATEN.full.default, [], 1, dtype=value.dtype, device=value.device)
    node.args = each, scores, labels, weights, _NONE, ignored, one
    editor.erase_unused([count])


def _split_pointwise_loss(editor: Editor, node: fx.Node) -> None:
    if (reduction := argument(node, "reduction")) == _NONE:
        return
    parameters = node.target._schema.arguments  # type: ignore[union-attr]
    given = {each.name: argument(node, each.name) for each in parameters}
    given["reduction"], shape = _NONE, shape_of(given["self"])
    if "grad_output" in given:
        count = editor.size(product(shape)) if reduction == _MEAN else 1
        gradient = editor.emit(_ATEN.div.Tensor, given["grad_output"], count)
        given["grad_output"] = editor.emit(_ATEN.expand.default, gradient, shape)
    made = editor.emit(node.target, *given.values())  # type: ignore[arg-type]
    if "grad_output" not in given:
        total = _ATEN.mean.default if reduction == _MEAN else _ATEN.sum.default
        made = editor.emit(total, made)
    editor.replace(node, made)


def _split_picks(editor: Editor, node: fx.Node) -> None:
    """``scores[arange(len(scores)), labels]`` is a gather."""
    args: Any = node.args
    scores, indices, *written = args
    if len(shape := shape_of(scores)) != 2 or len(indices) != 2 or None in indices:
        return
    if not _counts_up(indices[0]) or any(shape_of(i) != shape[:1] for i in indices):
        return
    if indices[1].meta["val"].dtype != torch.int64:
        return
    if written and not (is_zero(scores) and shape_of(written[0]) == shape[:1]):
        return
    emit, labels = editor.emit, indices[1]
    wrapped = emit(_ATEN.add.Tensor, labels, editor.size(shape[1]))
    labels = emit(_ATEN.where.self, emit(_ATEN.lt.Scalar, labels, 0), wrapped, labels)
    labels = emit(_ATEN.unsqueeze.default, labels, 1)
    if written:
        values = emit(_ATEN.unsqueeze.default, written[0], 1)
        editor.replace(node, emit(_ATEN.scatter_add.default, scores, 1, labels, values))
    else:
        picked = emit(_ATEN.gather.default, scores, 1, labels)
        editor.replace(node, emit(_ATEN.squeeze.dim, picked, 1))


def _counts_up(node: fx.Node) -> bool:
    is_range = op_name(node) in ("aten::arange", "prims::iota")
    return (
        is_range and not argument(node, "start") and argument(node, "step") in (None, 1)
    )

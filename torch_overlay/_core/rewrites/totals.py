"""Splitting a total over everything into one for each row, and a total of those."""

import operator

import torch
from torch import fx

from ..graph.ops import argument, op_name
from .editor import Editor
from .regions import Region, shape_of
from .tile_kernels import summing_dtype


_ATEN = torch.ops.aten
_NONE, _MEAN = 0, 1


def reduced_dims(node: fx.Node) -> set[int]:
    rank, dims = len(shape_of(node.all_input_nodes[0])), argument(node, "dim")
    return {
        d % rank for d in ([dims] if isinstance(dims, int) else dims or range(rank))
    }


def split_totals(editor: Editor, region: Region) -> None:
    for node in dict.fromkeys(user for each in region.wide for user in each.users):
        editor.anchor = node
        if op_name(node) == "aten::nll_loss_forward":
            _split_loss(editor, node)
        elif op_name(node) in ("aten::sum", "aten::mean"):
            _split_reduction(editor, region, node)


def _split_reduction(editor: Editor, region: Region, node: fx.Node) -> None:
    source, dims, dtype = node.args[0], reduced_dims(node), node.meta["val"].dtype
    lead, _ = region.lead(shape_of(source))  # type: ignore[arg-type]
    within, across = [d for d in dims if d >= lead], [d for d in dims if d < lead]
    if within and across:
        op = _ATEN.sum.dim_IntList if op_name(node) == "aten::sum" else _ATEN.mean.dim
        rows = editor.emit(op, source, sorted(within), True, dtype=summing_dtype(dtype))
        total = editor.emit(op, rows, sorted(dims), bool(argument(node, "keepdim")))
        editor.replace(node, editor.convert(total, dtype))


def _split_loss(editor: Editor, node: fx.Node) -> None:
    scores, labels, weights, reduction, ignored = node.args
    emit, dtype = editor.emit, node.meta["val"][0].dtype
    wide = summing_dtype(dtype)
    each = emit(node.target, scores, labels, weights, _NONE, ignored)  # type: ignore[arg-type]
    loss = emit(operator.getitem, each, 0)
    counted = counts = emit(_ATEN.ne.Scalar, labels, ignored)
    if weights is not None:
        classes = emit(_ATEN.mul.Tensor, labels, counted)
        counts = emit(
            _ATEN.mul.Tensor, emit(_ATEN.index.Tensor, weights, [classes]), counted
        )
    count = emit(_ATEN.sum.default, counts, dtype=wide)
    if reduction != _NONE:
        loss = emit(_ATEN.sum.default, loss, dtype=wide)
    if reduction == _MEAN:
        loss = emit(_ATEN.div.Tensor, loss, count)
    results = editor.convert(loss, dtype), editor.convert(count, dtype)
    for user in list(node.users):
        editor.replace(user, results[user.args[1]])  # type: ignore[index]
    editor.erase_unused(results)

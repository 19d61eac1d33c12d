"""Summing a large embedding's gradient over the tokens that were looked up.

Inductor adds it up in an fp32 table of all the words, and then casts that, or adds it
to a tied head's gradient. Here the sums have a row for each token. Each word then looks
up its row, inside the kernel that writes the gradient.
"""

import math

import torch
from torch import fx

from ..graph.joint import JointGraph
from ..graph.nodes import tensors_of
from ..graph.ops import argument, op_name
from .editor import Editor
from .formulas import shape_of
from .scope import is_zero


_ATEN = torch.ops.aten
_MASKED = "aten::_unsafe_masked_index_put_accumulate"
_PUTS = ("aten::index_put", "aten::_unsafe_index_put")
# Inductor fuses a lookup into these. Any other reader needs the whole table anyway.
_READERS = ("prims::convert_element_type", "aten::add")
# A table under this share of all the gradients' bytes does not set a step's floor.
_LEAST_SHARE = 0.1
_SPARED = "spared_table_bytes"


def sparse_tables(joint: JointGraph) -> list[fx.Node]:
    """Return the large tables of sums in which at least half the rows stay zero."""
    sizes = joint.sizes
    gradients = (tensor for node in joint.gradients for tensor in tensors_of(node))
    least = _LEAST_SHARE * sum(map(sizes.dense_bytes, gradients))

    def is_sparse(node: fx.Node) -> bool:
        table, (tokens, *others) = node.meta["val"], argument(node, "indices")
        if others or tokens.meta["val"].dtype not in (torch.int64, torch.int32):
            return False
        return (
            table.dim() == 2
            and isinstance(table.shape[0], int)
            and tokens.meta["val"].device == table.device
            and 2 * math.prod(sizes.shape(tokens.meta["val"])) <= table.shape[0]
            and sizes.dense_bytes(table) >= least
        )

    return [
        node
        for node in joint.graph.nodes
        if op_name(node) == _MASKED
        or (op_name(node) in _PUTS and argument(node, "accumulate"))
        if node in joint.after_tangent and is_zero(node.args[0]) and is_sparse(node)
        if all(op_name(user) in _READERS for user in node.users)
    ]


def with_compact_sums(joint: JointGraph, tables: list[fx.Node]) -> JointGraph:
    editor = Editor(joint)
    for table in map(editor.copy_of, tables):
        editor.anchor = table
        editor.replace(table, _compacted(editor, table))
    return editor.finish()


def spared_bytes(joint: JointGraph) -> int:
    """Return the size of the tables that this graph does without."""
    return sum(node.meta.get(_SPARED, 0) for node in joint.graph.nodes)


def _compacted(editor: Editor, node: fx.Node) -> fx.Node:
    emit, table, (tokens,) = editor.emit, node.meta["val"], argument(node, "indices")
    words, width = table.shape
    count = math.prod(shape_of(tokens))
    whole = {"dtype": torch.int64, "device": table.device}
    if op_name(node) == _MASKED:  # its mask hides the tokens that are out of range
        tokens = emit(_ATEN.clamp_min.default, tokens, -words)
        tokens = emit(_ATEN.clamp_max.default, tokens, words - 1)
    places = emit(
        torch.ops.prims.iota.default,
        editor.size(count),
        start=1,
        step=1,
        requires_grad=False,
        **whole,
    )
    # A word's row is the place of any one of its tokens. Row 0 stays zero for the rest.
    unseen = emit(_ATEN.full.default, [words], 0, **whole)
    places = editor.view(places, shape_of(tokens))
    row_of = emit(_ATEN.index_put.default, unseen, [tokens], places)
    rows = emit(_ATEN.index.Tensor, row_of, [tokens])
    zeros = emit(
        _ATEN.full.default,
        [count + 1, width],
        0,
        dtype=table.dtype,
        device=table.device,
    )
    rest = ([rows] if isinstance(a, (list, tuple)) else a for a in node.args[1:])
    sums = emit(node.target, zeros, *rest, **node.kwargs)  # type: ignore[arg-type]
    lookup = emit(_ATEN.index.Tensor, sums, [row_of])
    lookup.meta[_SPARED] = words * width * table.element_size()
    return lookup

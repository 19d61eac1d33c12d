"""Running attention's backward for a group of heads at a time.

Its kernel holds the query's gradient in fp32, and a gradient of the keys and values for
each query head. Heads do not meet, so a group needs only its share of those.
"""

import math
import operator
from typing import Any

import torch
from torch import fx

from ..graph.ops import argument, op_name
from .editor import Editor
from .formulas import shape_of


_ATEN = torch.ops.aten
_BACKWARDS = {
    f"aten::_scaled_dot_product_{kind}_backward"
    for kind in (
        *("flash_attention", "flash_attention_for_cpu"),
        *("efficient_attention", "cudnn_attention"),
    )
}
_BY_HEAD = ("grad_out", "grad_out_", "query", "key", "value", "out", "logsumexp")
_MASKS = ("attn_bias", "attn_mask")
_HEADS, _GRADIENTS, _MOST_GROUPS = 1, 3, 8


def split_by_heads(editor: Editor) -> int:
    """Split each backward that allows it, and return the most groups that one has."""
    backwards = [node for node in editor.graph.nodes if _can_split(node)]
    return max((_split(editor, node) for node in backwards), default=0)


def _can_split(node: fx.Node) -> bool:
    """Dropout's draws depend on a head's number."""
    if op_name(node) not in _BACKWARDS or argument(node, "dropout_p"):
        return False
    queries, keys, values = (shape_of(argument(node, n)) for n in _BY_HEAD[2:5])
    heads = [each[_HEADS] for each in (queries, keys, values)]
    is_static = len(queries) == 4 and all(isinstance(each, int) for each in heads)
    trains_a_bias = any((argument(node, "grad_input_mask") or ())[_GRADIENTS:])
    return is_static and heads[1] == heads[2] > 1 and not trains_a_bias


def _split(editor: Editor, node: fx.Node) -> int:
    target: Any = node.target
    keys, editor.anchor = shape_of(argument(node, "key"))[_HEADS], node
    step = math.ceil(keys / _MOST_GROUPS)
    groups = [(first, min(first + step, keys)) for first in range(0, keys, step)]
    names = [each.name for each in target._schema.arguments]

    def share(name: str, item: Any, group: tuple[int, int]) -> Any:
        if name not in (*_BY_HEAD, *_MASKS) or item is None:
            return item
        shape = shape_of(item)
        if name in _MASKS and (len(shape) < 4 or shape[_HEADS] == 1):
            return item
        bounds = (each * (shape[_HEADS] // keys) for each in group)
        part = editor.emit(_ATEN.slice.Tensor, item, _HEADS, *bounds)
        # The kernels take some strides for granted, so each is as if it had no others.
        return part if name in _MASKS else editor.emit(_ATEN.clone.default, part)

    # These come first, so that a loop before them makes the pieces and not the whole.
    tangents = [share(names[0], node.args[0], group) for group in groups]
    found = []
    for tangent, group in zip(tangents, groups):
        args = (share(*each, group) for each in list(zip(names, node.args))[1:])
        kwargs = {name: share(name, to, group) for name, to in node.kwargs.items()}
        call = editor.emit(target, tangent, *args, **kwargs)
        wanted = (each.args[1] for each in node.users)
        found.append({n: editor.emit(operator.getitem, call, n) for n in wanted})
    for result in list(node.users):
        parts = [each[result.args[1]] for each in found]
        editor.replace(result, _joined(editor, parts, result))
    return len(groups)


def _joined(editor: Editor, parts: list[fx.Node], like: fx.Node) -> fx.Node:
    """Later views rely on the order of its strides."""
    strides = editor.sizes.strides(like.meta["val"])
    order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
    parts = [editor.permuted(each, order) for each in parts]
    whole = editor.contiguous(
        editor.emit(_ATEN.cat.default, parts, order.index(_HEADS))
    )
    return editor.permuted(whole, list(map(order.index, range(len(order)))))

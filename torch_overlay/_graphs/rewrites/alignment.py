"""Padding a head's vocabulary, in a way that tiles can follow.

A GPU's matmuls are much slower if a row's length is odd. Inductor's own remedy runs
each matmul at full size to time it, which a limit may have no room for. It also pads
rows, and copies the weight and the logits' gradient once for each matmul.
"""

from typing import Any

import torch
from torch import fx, Tensor

from ..graph.nodes import tangent_dependents
from ..graph.ops import op_name
from ..graph.sizes import Sizes
from . import arithmetic
from .layouts import permutation, PERMUTATIONS
from .seeds import heads_among


_ATEN = torch.ops.aten
_DEVICES = ("cuda", "xpu")  # on which Inductor pads

# A head's three matmuls have the same three sides, in different orders.
Heads = frozenset[tuple[int, ...]]


def sides(left: Tensor, right: Tensor) -> tuple[int, ...]:
    return tuple(sorted(map(Sizes().of, (*left.shape, right.shape[-1]))))


def align_heads(module: fx.GraphModule) -> Heads:
    """Edit a joint graph in place, and return its heads that are on an accelerator."""
    # Imported here, since it takes seconds and other backends do without it.
    from torch._inductor import config

    if not (config.shape_padding and config.pattern_matcher):
        return frozenset()
    backward = tangent_dependents(module.graph)
    matmuls = [node for node in module.graph.nodes if _is_on_a_gpu(node)]
    heads = heads_among((n for n in matmuls if n not in backward), Sizes())
    words = {_sides_of(head): head.meta["val"].shape[1] for head in heads}
    padding = _Padding(module.graph)
    for node in matmuls:
        length, dtype = words.get(_sides_of(node)), node.meta["val"].dtype
        if isinstance(length, int) and arithmetic.padding(length, dtype):
            padding.pad_matmul(node, length)
    if padding.made:
        module.recompile()
    return frozenset(words) | padding.sides


def _is_on_a_gpu(node: fx.Node) -> bool:
    if node.target not in (_ATEN.mm.default, _ATEN.addmm.default):
        return False
    return "val" in node.meta and node.meta["val"].device.type in _DEVICES


def _sides_of(matmul: fx.Node) -> tuple[int, ...]:
    return sides(*(each.meta["val"] for each in matmul.args[-2:]))  # type: ignore[union-attr]


class _Padding:
    """A tensor and its transpose share one padded copy."""

    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self.made: dict[tuple[fx.Node, int], fx.Node] = {}
        self.sides: set[tuple[int, ...]] = set()

    def pad_matmul(self, node: fx.Node, words: Any) -> None:
        operands = (self._padded(each, words, node) for each in node.args)
        result = self._emit(node, node.target, *operands, **node.kwargs)
        self.sides.add(_sides_of(result))
        for dim in _dims_of_length(node, words):
            result = self._emit(node, _ATEN.slice.Tensor, result, dim, 0, words)
        node.replace_all_uses_with(result)
        flips = [each for each in node.all_input_nodes if _is_flip(each)]
        for each in (node, *flips):
            if not each.users:
                self._graph.erase_node(each)

    def _padded(self, node: Any, words: int, matmul: fx.Node) -> fx.Node:
        if not (dims := _dims_of_length(node, words)):
            return node
        if _is_flip(node):
            source = self._padded(node.args[0], words, matmul)
            return self._emit(matmul, _ATEN.permute.default, source, [1, 0])
        if (node, words) not in self.made:
            value = node.meta["val"]
            extra = arithmetic.padding(words, value.dtype)
            ends = [(0, extra * (dim in dims)) for dim in reversed(range(value.dim()))]
            self.made[node, words] = self._emit(
                matmul, _ATEN.constant_pad_nd.default, node, list(sum(ends, ()))
            )
        return self.made[node, words]

    def _emit(self, like: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """The new node keeps the matmul's half, module and checkpoint policy."""
        with self._graph.inserting_before(like):
            node = self._graph.call_function(target, args, kwargs)
        values = fx.map_arg(args, lambda each: each.meta["val"])
        with like.meta["val"].fake_mode, torch._C._DisableAutocast():
            node.meta = like.meta | {"val": target(*values, **kwargs)}
        node.meta.pop("tensor_meta", None)
        return node


def _is_flip(node: fx.Node) -> bool:
    return op_name(node) in PERMUTATIONS and permutation(node) == [1, 0]


def _dims_of_length(node: fx.Node, length: int) -> list[int]:
    shape = node.meta["val"].shape
    return [
        d for d, size in enumerate(shape) if isinstance(size, int) and size == length
    ]

"""Finding a head's logits among eager ops, and what tiles take in their place."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import fx, Tensor

from .._graphs.costs.flops import flops_of
from .._graphs.costs.timing import overhead_time
from .._graphs.graph.nodes import tensors_of
from .._graphs.graph.ops import argument, op_name
from .._graphs.graph.sizes import Sizes
from .._graphs.rewrites.arithmetic import padding
from .._graphs.rewrites.layouts import names, POINTWISE_LOSSES
from .._graphs.rewrites.seeds import HEAD_ROWS
from .._graphs.rewrites.tile_kernels import product_dtype
from .._model.head import cross_entropy, linear
from .._model.head.tile_size import rows_in_a_tile


# The labels of the logits and all of their width, of the product that starts them, and
# of an embedding's gradient that could be added to an earlier one row by row.
LOGITS, PRODUCT, TABLE = "logits", "product", "table"

_MATMULS = names("mm addmm")
# As in the head's table in docs/blocks.md, with the ops that are tagged as pointwise.
_DEFERRED = POINTWISE_LOSSES | names(
    "_to_copy clone where masked_fill xlogy _softmax _log_softmax index index_select "
    "stack nll_loss_forward nll_loss2d_forward"
)
_BY_ROWS = names("gather logsumexp sum mean amax amin max min argmax argmin topk")
# A compiled tile reads its logits twice, and writes their gradient.
_COMPILED_PASSES = 3
# Plain cross-entropy has eager tiles of its own, which move so many bytes.
_CROSS_ENTROPY = names("_to_copy clone _log_softmax nll_loss_forward")
_MOVED_FOR_A_LOGIT = 22


class Tiles(NamedTuple):
    peak: int  # with what they hold
    held: int  # gradients, from the forward to the backward
    time: float  # in place of the time of the ops that are labelled LOGITS


class Head(NamedTuple):
    weight: Tensor
    rows: int
    dtype: torch.dtype
    is_trained: bool  # its weight
    passes_gradient: bool  # to its hidden states
    flops: int

    def in_tiles(
        self, room: int, on_gpu: bool, inductor: bool, found: "Logits", time: float
    ) -> Tiles:
        """``time`` is that of the ops between the matmuls, run eagerly."""
        width, classes = sorted(self.weight.shape)
        count, size = self.weight.numel(), self.dtype.itemsize
        gradient = self.weight.nbytes * self.is_trained
        held = gradient + self.rows * width * size * self.passes_gradient
        wider = 4 * count * (self.is_trained and self.weight.itemsize < 4)
        is_compiled = inductor and self.rows * classes >= linear.FEWEST_TO_COMPILE
        per_row = found.most_bytes // self.rows
        if found.is_cross_entropy and not is_compiled:
            own = cross_entropy.bytes_for_a_logit(size)
            per_row = math.ceil(own if on_gpu else 2 * own + 4) * classes
            time = overhead_time(0, _MOVED_FOR_A_LOGIT * self.rows * classes, on_gpu)
        if is_compiled:
            per_row = 2 * size * classes if on_gpu else per_row
            moved = _COMPILED_PASSES * self.rows * classes * size
            time = overhead_time(0, moved, on_gpu)
        room -= held + (0 if on_gpu else wider)
        room = min(int(linear.TILE_SHARE * room), room)
        rows = min(rows_in_a_tile(self.rows, per_row, room, on_gpu, wider), self.rows)
        tiles = math.ceil(self.rows / rows)
        total = product_dtype(self.weight.dtype, tiles, on_gpu).itemsize * count
        total *= self.is_trained
        is_padded = on_gpu and size == 2 and padding(classes, self.dtype)
        copy = count * size * bool(is_padded)
        in_loop = held - gradient + total + copy + rows * per_row
        rounding = held + total * (total != gradient)
        time += overhead_time(0, (tiles - 1) * (2 * count * size + 2 * total), on_gpu)
        reruns = found.is_by_rows or self.dtype == torch.float16
        return Tiles(max(in_loop, rounding), held, time + self.flops * reruns)


class Logits:
    """Labels the ops outside the blocks, as they run."""

    def __init__(
        self, weights: Iterable[Tensor], tables: Iterable[Tensor], accumulates: bool
    ) -> None:
        self._weights = {tuple(sorted(each.shape)): each for each in weights}
        tied = {id(each) for each in self._weights.values()}
        self._tables = {t.shape for t in tables if accumulates or id(t) in tied}
        self.heads: list[Head] = []
        self.is_open = False  # from a head's forward to its backward
        self.read_by, self.is_by_rows, self.most_bytes = "", False, 0
        self.is_cross_entropy = True  # so far

    def label(self, node: fx.Node, is_logits: Callable[[Tensor], bool]) -> str:
        name, result = op_name(node), tensors_of(node)[0]
        operands = [t for each in node.all_input_nodes for t in tensors_of(each)]
        in_backward = torch._C._current_autograd_node() is not None
        if name == "aten::embedding_dense_backward":
            self.is_open = False
            is_large = result.shape in self._tables and operands[1].numel() < len(
                result
            )
            return TABLE if is_large else ""
        if (
            name in _MATMULS
            and not in_backward
            and self._is_a_head(node, *operands[-2:])
        ):
            self.is_open = True
            return PRODUCT
        if not self.is_open:
            return ""
        if any(map(is_logits, operands)):
            if in_backward and name in _MATMULS:
                self.is_open = False
            elif not in_backward:
                self._note_reader(node)
        classes = {max(head.weight.shape) for head in self.heads}
        is_wide = result.dim() > 1 and not classes.isdisjoint(result.shape)
        return LOGITS if self.is_open and is_wide else ""

    def _is_a_head(self, node: fx.Node, hidden: Tensor, matrix: Tensor) -> bool:
        weight = self._weights.get(tuple(matrix.shape))
        if weight is None or len(hidden) < HEAD_ROWS:
            return False
        trains = matrix.requires_grad, hidden.requires_grad
        flops = flops_of(node, Sizes())
        self.heads.append(Head(weight, len(hidden), hidden.dtype, *trains, flops))
        return True

    def _note_reader(self, node: fx.Node) -> None:
        target: Any = node.target
        name = op_name(node).removesuffix("_")
        self.is_cross_entropy &= (
            name in _CROSS_ENTROPY and tensors_of(node)[0].itemsize == 4
        )
        if name in _BY_ROWS or argument(node, "reduction") == 0:
            self.is_by_rows |= tensors_of(node)[0].dim() > 0
        elif name not in _DEFERRED and torch.Tag.pointwise not in target.tags:
            self.read_by = self.read_by or name

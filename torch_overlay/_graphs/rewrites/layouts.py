"""Following rows through an op, from an operand to the result and back.

The one rule: an op keeps rows apart if each dimension that counts rows is carried from
its operands to its result. Any other dimension is a column, and a tile holds it whole.
"""

import operator
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import fx, Tensor

from ..graph.ops import argument, op_name
from . import row_launches
from .editor import CannotTile, refusal
from .formulas import Equality, product, shape_of
from .pieces import as_assembly, as_piece, Piece
from .rows import joined, Reorder, Rows, Slice


def names(text: str) -> frozenset[str]:
    return frozenset(name if "::" in name else f"aten::{name}" for name in text.split())


GROUPED = names("_grouped_mm torch_overlay::grouped_mm")
MATMULS = names("mm addmm bmm") | GROUPED
RESHAPES = names("view _unsafe_view reshape squeeze unsqueeze clone detach alias")
PERMUTATIONS = names("permute transpose t")
LIKELIHOODS = names(
    "nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward"
)
POINTWISE_LOSSES = names(
    "mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy "
    "binary_cross_entropy_with_logits"
)
FILLS = names(
    "full zeros ones empty empty_strided new_full new_zeros new_ones new_empty "
    "new_empty_strided full_like zeros_like ones_like empty_like"
)
# These lack PyTorch's tag for pointwise ops.
_POINTWISE = names(
    "_to_copy prims::convert_element_type prims::fma where masked_fill xlogy expand "
    "copy fill"
)
# Their ``dim`` is the one that they do not work along, or sizes depend on their data.
_UNLIKE_THEIR_DIM = names(
    "renorm _weight_norm_interface _weight_norm_interface_backward unique_dim "
    "unique_consecutive unique_dim_consecutive"
)
_ACROSS = "works across rows"

# For each dimension of an operand that an op carries along, the result's.
Carried = dict[int, int]


class Layout(NamedTuple):
    rows: Rows
    dims: tuple[int, ...]  # that count the rows, outermost first; none has size 1

    def columns(self, shape: list[Any]) -> list[int]:
        sizes = [size for dim, size in enumerate(shape) if dim not in self.dims]
        if not all(isinstance(size, int) for size in sizes):
            raise CannotTile(f"the width of a {shape} tensor is dynamic")
        return sizes


def op_of(node: fx.Node) -> Any:
    """Return the call that makes a tensor, which may be one of several results."""
    return node.args[0] if node.target is operator.getitem else node


def is_pointwise(node: fx.Node) -> bool:
    tags = getattr(node.target, "tags", ())
    if op_name(node).removesuffix("_backward") in POINTWISE_LOSSES:
        return bool(argument(node, "reduction") == 0)
    return torch.Tag.pointwise in tags or op_name(node) in _POINTWISE


def reduced_dims(node: fx.Node) -> set[int]:
    """Return the dimensions that an op names, in its operand of the highest rank."""
    values = [each.meta["val"] for each in (node, *node.all_input_nodes)]
    rank = max(each.dim() for each in values if isinstance(each, Tensor))
    dims = argument(node, "dims") or argument(node, "dim")
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    return {dim % rank for dim in dims}


def permutation(node: fx.Node) -> list[int]:
    """Return the operand's dimension that each of the result's is."""
    order = list(range(rank := node.meta["val"].dim()))
    if op_name(node) == "aten::permute":
        return [dim % rank for dim in argument(node, "dims")]
    first, second = argument(node, "dim0") or 0, argument(node, "dim1")
    second = -1 if second is None else second
    order[first], order[second] = order[second], order[first]
    return order


class Follower:
    """Each method raises ``CannotTile`` for an op that may mix rows."""

    def __init__(self, same: Equality) -> None:
        self._same = same

    def result(self, node: fx.Node, known: dict[fx.Node, Layout]) -> Layout:
        """Propose a layout, from the operands that have one."""
        op = op_of(node)
        # A constant may be shared by pieces, and says nothing of their rows.
        known = {
            n: known[n]
            for n in op.all_input_nodes
            if n in known and op_name(n) not in FILLS
        }
        source = next(iter(known))
        layout = known[source]
        if (piece := as_piece(node)) and piece.dim in layout.dims:
            return self.of_piece(piece, layout)
        if assembly := as_assembly(node):
            if assembly.rest in known:
                return known[assembly.rest]
            placed = [(p, known[p.node]) for p in assembly.pieces if p.node in known]
            wholes = (self._of_whole(*each) for each in placed)
            if whole := next(filter(None, wholes), None):
                return whole
            if len({each.rows for _, each in placed}) > 1:
                return self._of_join(node, assembly.pieces, known)
        if op_name(node) in RESHAPES:
            return self._reshaped(node, layout, source, node)
        if op_name(node) in PERMUTATIONS:
            return _permuted(layout, shape_of(source), permutation(node))
        carried = self._carried(node, source)
        if not carried.keys() >= set(layout.dims):
            raise refusal(op, _ACROSS)
        return Layout(layout.rows, tuple(carried[dim] for dim in layout.dims))

    def operands(self, node: fx.Node, layout: Layout) -> dict[fx.Node, Layout]:
        """Return the layouts of the operands that have all of the result's rows."""
        op, name = op_of(node), op_name(node)
        if name in FILLS:
            return {}
        if (piece := as_piece(node)) and (whole := self._of_whole(piece, layout)):
            return {piece.whole: whole}
        if (assembly := as_assembly(node)) and assembly.pieces[0].dim in layout.dims:
            found = {p.node: self.of_piece(p, layout) for p in assembly.pieces}
            if isinstance(assembly.rest, fx.Node):
                found[assembly.rest] = layout
            return found
        source = op.all_input_nodes[0] if op.all_input_nodes else node
        if name in RESHAPES:
            return {source: self._reshaped(node, layout, node, source)}
        if name in PERMUTATIONS:
            back = sorted(range(len(order := permutation(node))), key=order.__getitem__)
            return {source: _permuted(layout, shape_of(node), back)}
        found = {}
        for each in op.all_input_nodes:
            if isinstance(each.meta.get("val"), Tensor):
                carried = self._carried(node, each)
                dims = tuple(d for d in sorted(carried) if carried[d] in layout.dims)
                if len(dims) == len(layout.dims):
                    found[each] = Layout(layout.rows, dims)
                elif not is_pointwise(op) and (dims or not _may_be_shared(op, each)):
                    raise refusal(op, _ACROSS)
        if not (found or is_pointwise(op)):
            raise refusal(op, _ACROSS)
        return found

    def of_piece(self, piece: Piece, whole: Layout) -> Layout:
        dims = [d for d in whole.dims if d != piece.dim or piece.length != 1]
        if not dims or piece.length == 0:
            raise refusal(op_of(piece.node), "takes a single row, or none")
        shifted = (d - (piece.lacks_dim and d > piece.dim) for d in dims)
        return Layout(whole.rows.sliced(_slice(piece, whole.dims)), tuple(shifted))

    def _of_whole(self, piece: Piece, layout: Layout) -> Layout | None:
        """Return None unless the piece is known to be these rows of some whole."""
        dims = _whole_dims(piece, layout)
        if self._same(piece.length, shape_of(piece.whole)[piece.dim]):
            is_kept = piece.dim in layout.dims and not piece.lacks_dim
            return layout if is_kept else None
        rows = layout.rows.unsliced(_slice(piece, dims))
        return Layout(rows, dims) if rows else None

    def _of_join(
        self, node: fx.Node, pieces: list[Piece], known: dict[fx.Node, Layout]
    ) -> Layout:
        if all(piece.node in known for piece in pieces):
            dims = _whole_dims(pieces[0], known[pieces[0].node])
            if rows := joined([(_slice(p, dims), known[p.node].rows) for p in pieces]):
                return Layout(rows, dims)
        raise refusal(node, "may repeat rows, or adds others")

    def _reshaped(
        self, op: fx.Node, layout: Layout, old: fx.Node, new: fx.Node
    ) -> Layout:
        """Runs of rows and of columns must each keep their size."""
        sizes = [(d, size) for d, size in enumerate(shape_of(old)) if size != 1]
        pending = [(d, size) for d, size in enumerate(shape_of(new)) if size != 1]
        dims = []
        for is_row, run in groupby(sizes, lambda each: each[0] in layout.dims):
            wanted, taken = product(size for _, size in run), 1
            while not self._same(taken, wanted):
                if not pending:
                    raise refusal(op, "mixes rows with columns")
                dim, size = pending.pop(0)
                taken *= size
                if is_row:
                    dims.append(dim)
        if old.meta["val"].dtype != new.meta["val"].dtype:
            raise refusal(op, "reads its bytes as another type")
        return Layout(layout.rows, tuple(dims))

    def _carried(self, node: fx.Node, operand: fx.Node) -> Carried:
        given, made = shape_of(operand), shape_of(node)
        pairs = _dimension_pairs(op_of(node), operand, len(given), len(made))
        return {a: b for a, b in pairs.items() if self._same(given[a], made[b])}


def _dimension_pairs(op: fx.Node, operand: fx.Node, rank: int, made: int) -> Carried:
    name = op_name(op)
    aligned = {dim: dim + made - rank for dim in range(max(rank - made, 0), rank)}
    if _is_an_index(op, operand):
        return {}
    if name == row_launches.NAME:
        return {0: 0}
    if is_pointwise(op) or name == "aten::constant_pad_nd":
        ends = list(argument(op, "pad") or ())[::-1]
        padded = {rank - len(ends) // 2 + n // 2 for n, end in enumerate(ends) if end}
        return {a: b for a, b in aligned.items() if a not in padded}
    if name in MATMULS:
        left, right = factors(op)
        if left is right:
            return {}
        summed = {left: rank - 1, right: rank - 2}.get(operand)
        return {a: b for a, b in aligned.items() if a != summed}
    if name in LIKELIHOODS:
        has_classes = argument(op, "self").meta["val"].dim() in (rank, made)
        return (
            _without({1} if has_classes else set(), rank, made) if rank and made else {}
        )
    if (dim := indexed_dim(op)) is not None:
        return {a: b for a, b in aligned.items() if b != dim}
    parameters = getattr(getattr(op.target, "_schema", None), "arguments", ())
    is_along = any(each.name in ("dim", "dims") for each in parameters)
    if is_along and name.startswith(("aten::", "prims::")):
        if name not in _UNLIKE_THEIR_DIM:
            return _without(reduced_dims(op), rank, made)
    elif not made:
        return {}
    raise refusal(op, "is not known to work row by row")


def _without(dims: set[int], rank: int, made: int) -> Carried:
    """The side of the higher rank has these dimensions, and the other may lack them."""
    kept = [dim for dim in range(max(rank, made)) if dim not in dims]
    sides = [kept if n == max(rank, made) else range(n) for n in (rank, made)]
    return dict(zip(*sides)) if len(sides[0]) == len(sides[1]) else {}


def factors(matmul: fx.Node) -> Any:
    return matmul.args[1:3] if op_name(matmul) == "aten::addmm" else matmul.args[:2]


def indexed_dim(op: fx.Node) -> int | None:
    """Return the one dimension that an op indexes with a vector of integers."""
    if op_name(op) not in ("aten::index", "aten::index_put"):
        return None
    *skipped, index = argument(op, "indices")
    is_vector = index is not None and index.meta["val"].dim() == 1
    if any(skipped) or not is_vector:
        return None
    return len(skipped)


def _is_an_index(op: fx.Node, operand: fx.Node) -> bool:
    """True of an operand that is about columns, whatever its shape."""
    if op_name(op) == row_launches.NAME:
        return operand in argument(op, "shared")
    if op_name(op) in LIKELIHOODS:
        return operand in (argument(op, "weight"), argument(op, "total_weight"))
    listed = argument(op, "indices") if indexed_dim(op) is not None else ()
    is_named = op_name(op).startswith("aten::index_") and not listed
    index = argument(op, "index") if is_named else argument(op, "offs")
    return operand is index or operand in listed


def _may_be_shared(op: fx.Node, operand: fx.Node) -> bool:
    is_broadcast = op_name(op) in MATMULS or operand is argument(op, "values")
    return is_broadcast or _is_an_index(op, operand) or not operand.meta["val"].dim()


def _whole_dims(piece: Piece, layout: Layout) -> tuple[int, ...]:
    shifted = {d + (piece.lacks_dim and d >= piece.dim) for d in layout.dims}
    return tuple(sorted(shifted | {piece.dim}))


def _slice(piece: Piece, dims: tuple[int, ...]) -> Slice:
    shape, step = shape_of(piece.whole), 1 if piece.length == 1 else piece.step
    inner = product(shape[dim] for dim in dims if dim > piece.dim)
    sizes = shape[piece.dim], piece.start, piece.length
    if step != 1:
        return Slice(sizes[0], inner, *sizes[1:], step)
    # Any view of the same run of rows then gives the same slice.
    size, start, length = (product([each, inner]) for each in sizes)
    return Slice(size, 1, start, length)


def _permuted(layout: Layout, shape: list[Any], order: list[int]) -> Layout:
    dims = tuple(new for new, old in enumerate(order) if old in layout.dims)
    among = tuple(layout.dims.index(order[dim]) for dim in dims)
    move = Reorder(tuple(shape[dim] for dim in layout.dims), among)
    return Layout(layout.rows.reordered(move), dims)

"""Reading an op as taking one piece out of a tensor, or putting pieces into one."""

import operator
from typing import Any, NamedTuple

from torch import fx

from ..graph.ops import argument, op_name
from ..graph.sizes import Sizes
from .formulas import formula, shape_of


_SPLITS = ("aten::split", "aten::split_with_sizes", "aten::unbind")
_SLICES = ("aten::slice", "aten::slice_backward", "aten::slice_scatter")
_SELECTS = ("aten::select", "aten::select_backward", "aten::select_scatter")


class Piece(NamedTuple):
    """A tensor that is a slice of a whole one. It may lack the sliced dimension."""

    node: fx.Node
    whole: fx.Node
    dim: int  # of the whole
    start: Any
    step: Any = 1

    @property
    def lacks_dim(self) -> bool:
        return self.node.meta["val"].dim() < self.whole.meta["val"].dim()

    @property
    def length(self) -> Any:
        return 1 if self.lacks_dim else shape_of(self.node)[self.dim]


class Assembly(NamedTuple):
    pieces: list[Piece]
    rest: Any = None  # the tensor or the number that fills what no piece covers


def as_piece(node: fx.Node) -> Piece | None:
    source: Any = node.args[0] if node.args else None
    if op_name(node) in ("aten::slice", "aten::select"):
        return _piece(node, node, source)
    if node.target is not operator.getitem or op_name(source) not in _SPLITS:
        return None
    whole, earlier = source.args[0], source.meta["val"][: node.args[1]]
    dim = argument(source, "dim") % whole.meta["val"].dim()
    if op_name(source) == "aten::unbind":
        return Piece(node, whole, dim, len(earlier))
    return Piece(node, whole, dim, formula(sum(formula(t.shape[dim]) for t in earlier)))


def as_assembly(node: fx.Node) -> Assembly | None:
    name = op_name(node)
    first: Any = node.args[0] if node.args else None
    if name in ("aten::slice_backward", "aten::select_backward"):
        return Assembly([_piece(node, first, node)], 0)
    if name in ("aten::slice_scatter", "aten::select_scatter"):
        return Assembly([_piece(node, argument(node, "src"), node)], first)
    if name in ("aten::cat", "aten::stack"):
        pieces, start = [], 0
        for each in (each for each in first if 0 not in shape_of(each)):
            dim = argument(node, "dim") % node.meta["val"].dim()
            pieces.append(Piece(each, node, dim, formula(start)))
            start += pieces[-1].length
        return Assembly(pieces)
    if name == "aten::constant_pad_nd":
        ends = list(map(formula, argument(node, "pad")))
        padded = {place // 2 for place, end in enumerate(ends) if end != 0}
        if len(padded) == 1 and all(isinstance(e, int) and e >= 0 for e in ends):
            (place,), rank = padded, node.meta["val"].dim()
            piece = Piece(first, node, rank - 1 - place, ends[2 * place])
            return Assembly([piece], argument(node, "value"))
    return None


def _piece(op: fx.Node, node: fx.Node, whole: fx.Node) -> Piece:
    """PyTorch has guarded on how a start compares with zero and with the size."""
    dim = argument(op, "dim") % whole.meta["val"].dim()
    start = argument(op, "index" if op_name(op) in _SELECTS else "start") or 0
    size, sizes = whole.meta["val"].shape[dim], Sizes()
    traced = sizes.of(start.meta["val"] if isinstance(start, fx.Node) else start)
    start = formula(start)
    if traced < 0:
        start = formula(start + formula(size)) if traced + sizes.of(size) > 0 else 0
    step = formula(argument(op, "step")) if op_name(op) in _SLICES else 1
    return Piece(node, whole, dim, start, step)

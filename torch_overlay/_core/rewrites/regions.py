"""Finding the tensors that a matmul makes much wider than its operand."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from torch import fx, SymInt, Tensor

from ..graph.joint import JointGraph
from ..graph.ops import argument, op_name
from ..graph.sizes import Sizes
from .editor import CannotTile


MATMULS = ("aten::mm", "aten::addmm")
# An MLP widens less, and one of its layers is seldom a step's floor.
_LEAST_WIDENING = 8
_FEWEST_ROWS = 64
# More matmuls of one shape are layers, which recomputation holds one at a time.
_MOST_ALIKE = 8


def shape_of(node: fx.Node) -> list[Any]:
    return list(node.meta["val"].shape)


def product(sizes: Sequence[Any]) -> Any:
    return math.prod(map(_formula, sizes))


def _formula(size: Any) -> Any:
    return size.node.expr if isinstance(size, SymInt) else size


def widening_matmuls(joint: JointGraph) -> list[fx.Node]:
    """Return those that may set a step's floor, with the largest result first."""
    return widening_among(filter(joint.in_forward, joint.graph.nodes), joint.sizes)


def widening_among(forward: Iterable[fx.Node], sizes: Sizes) -> list[fx.Node]:
    by_shape: dict[tuple[int, ...], list[fx.Node]] = {}
    for node in forward:
        if op_name(node) in MATMULS:
            by_shape.setdefault(tuple(sizes.shape(node.meta["val"])), []).append(node)
    largest = max(map(math.prod, by_shape), default=0)
    found = []
    for rows, width in sorted(by_shape, key=math.prod, reverse=True):
        # An adapter widens too, but beside a matmul that does not.
        nodes = by_shape[rows, width]
        inner = max(sizes.shape(n.all_input_nodes[-1].meta["val"])[0] for n in nodes)
        is_large = rows >= _FEWEST_ROWS and 2 * rows * width >= largest
        if is_large and width >= _LEAST_WIDENING * inner and len(nodes) <= _MOST_ALIKE:
            found += nodes
    return found


def is_flip(node: fx.Node) -> bool:
    """Say whether it is a matrix's transpose."""
    name = op_name(node)
    if (
        name not in ("aten::t", "aten::permute", "aten::transpose")
        or len(shape_of(node)) != 2
    ):
        return False
    if name == "aten::permute":
        return argument(node, "dims")[0] % 2 == 1
    return (
        name == "aten::t" or (argument(node, "dim0") - argument(node, "dim1")) % 2 == 1
    )


def is_zero(item: Any) -> bool:
    """Say whether a number or a node is zero throughout."""
    if not isinstance(item, fx.Node):
        return bool(item == 0)
    name = op_name(item)
    if name == "aten::scalar_tensor":
        return bool(item.args[0] == 0)
    if name in ("aten::full", "aten::full_like", "aten::new_full"):
        return argument(item, "fill_value") == 0
    return name in ("aten::zeros", "aten::zeros_like", "aten::new_zeros")


class Part(NamedTuple):
    """Some of the rows, as in ``logits[:, :-1]``. Tiles hold the rest too, as junk."""

    whole: list[Any]  # the leading sizes that the rows are viewed as
    dim: int
    start: int
    dropped: int  # along that dimension, at both ends

    @property
    def shape(self) -> list[Any]:
        return [n - self.dropped * (d == self.dim) for d, n in enumerate(self.whole)]


@dataclass
class Region:
    seed: fx.Node
    sizes: Sizes
    part: Part | None = None

    def __post_init__(self) -> None:
        self.rows, self._width = shape_of(self.seed)

    @cached_property
    def wide(self) -> dict[fx.Node, None]:
        """The seed, and all wide tensors joined to it other than by a matmul."""
        found, pending = {self.seed: None}, [self.seed]
        for node in pending:
            sources = [] if op_name(node) in MATMULS else node.all_input_nodes
            users = (
                u for u in node.users if op_name(u) not in MATMULS and not is_flip(u)
            )
            for other in (*sources, *users):
                if other not in found and self._is_wide(other):
                    found[other] = None
                    pending.append(other)
        return found

    def same(self, first: Any, second: Any) -> bool:
        """Say whether two sizes, or lists of them, are equal at every call."""
        if isinstance(first, list):
            return len(first) == len(second) and all(map(self.same, first, second))
        difference = _formula(first) - _formula(second)
        if isinstance(difference, int):
            return difference == 0
        return difference.expand() in self._zeros

    @cached_property
    def _zeros(self) -> set[Any]:
        """Labels have symbols of their own, which only a guard ties to the rows."""
        zeros = {0}
        shape_env = self.seed.meta["val"].fake_mode.shape_env
        for guard in shape_env.guards if shape_env else ():
            if getattr(equation := shape_env.replace(guard.expr), "is_Equality", False):
                difference = (equation.lhs - equation.rhs).expand()
                zeros |= {difference, -difference}
        return zeros

    def find_part(self) -> None:
        for node in self.wide:
            if op_name(node) == "aten::slice" and self.part is None:
                whole, shape = shape_of(node.all_input_nodes[0]), shape_of(node)
                if not self.same(whole[:-1], shape[:-1]):
                    self.part = self.part_of(node, whole, shape)

    def part_of(self, node: fx.Node, whole: list[Any], sliced: list[Any]) -> Part:
        """Return the rows that a slice, or its backward, takes."""
        lead, is_part = self.lead(whole)
        dim, start = argument(node, "dim") % len(whole), argument(node, "start") or 0
        dropped = _formula(whole[dim]) - _formula(sliced[dim])
        is_plain = isinstance(start, int) and start >= 0 and argument(node, "step") == 1
        if (
            is_part
            or dim >= lead
            or not is_plain
            or getattr(dropped, "free_symbols", ())
        ):
            raise CannotTile(f"{node.name} takes rows by more than one fixed shift")
        return Part(whole[:lead], dim, start, int(dropped))

    def lead(self, shape: list[Any]) -> tuple[int, bool]:
        """Return how many leading dimensions are rows, and whether only the part's."""
        for count in range(1, len(shape) + 1):
            rows = product(shape[:count])
            is_part = self.part is not None and self.same(
                rows, product(self.part.shape)
            )
            if is_part or self.same(rows, self.rows):
                if any(getattr(_formula(n), "free_symbols", ()) for n in shape[count:]):
                    raise CannotTile(f"the width of a {shape} tensor is dynamic")
                return count, is_part
        raise CannotTile(f"a {shape} tensor does not begin with its {self.rows} rows")

    def _is_wide(self, node: fx.Node) -> bool:
        value = node.meta.get("val")
        if (
            node.op != "call_function"
            or not isinstance(value, Tensor)
            or value.dim() < 2
        ):
            return False
        *leading, width = self.sizes.shape(value)
        rows = self.sizes.of(self.rows)
        return (
            2 * width > self.sizes.of(self._width)
            and rows < 2 * math.prod(leading) <= 2 * rows
        )

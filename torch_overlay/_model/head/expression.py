"""Wide tensors as expressions that can be computed for any of their rows.

A row is one token's scores for all classes. Every op in an expression keeps rows apart,
so an op that only moves rows can be applied to the leaves, which are narrow.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass(eq=False)
class Interest:
    """Whether the script wants the logits' own gradient. It outlives their source."""

    is_shown: bool = False


@dataclass(eq=False)
class Source:
    """One call of a head. Its tensors are snapshots, which autograd tracks."""

    head: Any
    hidden: Tensor  # [rows, width], in the logits' dtype
    weight: Tensor
    bias: Tensor | None
    weight_is_trained: bool
    # What stands for each deferred tensor that is alive and was made from these logits.
    living: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)
    interest: Interest = field(default_factory=Interest)
    has_early_gradients: bool = False
    ops: int = 0  # on them, that are deferred

    @property
    def is_watched(self) -> bool:
        return self.interest.is_shown

    @property
    def needs_gradients(self) -> bool:
        tensors = self.hidden, self.weight, self.bias
        return any(each is not None and each.requires_grad for each in tensors)


@dataclass(frozen=True, eq=False)
class Product:
    """Rows of the logits. ``rows`` has their numbers, and size 1 along the classes."""

    source: Source
    rows: Tensor


@dataclass(frozen=True, eq=False)
class Operand:
    """A real tensor: one for each row, or else one that all rows share."""

    tensor: Tensor
    is_tiled: bool
    # The shared tensor that it is a copy of, if that needs a gradient, and its version.
    original: Tensor | None = None
    version: int = 0


@dataclass(frozen=True, eq=False)
class Apply:
    """An op on tiles of [rows, classes]."""

    op: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)


Leaf = Product | Operand
Expression = Product | Operand | Apply


def without_gradient(expression: Expression) -> Expression:
    is_so = isinstance(expression, Apply) and expression.op is torch.Tensor.detach
    return expression if is_so else Apply(torch.Tensor.detach, [expression])


def has_changed(expression: Expression) -> bool:
    """Say whether a trained operand was written to since the expression read it."""
    operands = (each for each in parts_of(expression) if isinstance(each, Operand))
    return any(
        o.original is not None and o.original._version != o.version for o in operands
    )


def parts_of(expression: Expression, only_trained: bool = False) -> list[Expression]:
    """Return each part once, after the parts that it reads."""
    found: dict[Expression, None] = {}
    _visit(expression, found, only_trained)
    return list(found)


def _visit(part: Expression, found: dict[Expression, None], only_trained: bool) -> None:
    """Not a closure, whose cycle would keep the tensors alive until a collection."""
    if part not in found:
        if not (only_trained and part is without_gradient(part)):
            for each in _operands(part):
                _visit(each, found, only_trained)
        found[part] = None


def with_rows_moved(
    expression: Expression, move: Callable[[Tensor], Tensor]
) -> Expression:
    moved: dict[Expression, Expression] = {}
    for part in parts_of(expression):
        match part:
            case Product(source, rows):
                moved[part] = Product(source, move(rows))
            case Operand(tensor, is_tiled):
                moved[part] = Operand(move(tensor), True) if is_tiled else part
            case Apply(op, args, kwargs):
                moved[part] = Apply(op, _replaced(args, moved), kwargs)
    return moved[expression]


@dataclass(frozen=True)
class _Slot:
    number: int


class TileProgram:
    """An expression's ops without its tensors, so that it can outlive them."""

    def __init__(self, expression: Expression, leaves: Sequence[Leaf]) -> None:
        steps = [each for each in parts_of(expression) if isinstance(each, Apply)]
        slots = {part: _Slot(n) for n, part in enumerate((*leaves, *steps))}
        self._steps = [(s.op, _replaced(s.args, slots), s.kwargs) for s in steps]

    def __len__(self) -> int:
        return len(self._steps)

    def key(self) -> Any:
        return tuple((op, repr((args, kwargs))) for op, args, kwargs in self._steps)

    def __call__(self, *tiles: Tensor) -> Any:
        values: list[Any] = list(tiles)
        for op, args, kwargs in self._steps:
            given = (values[a.number] if isinstance(a, _Slot) else a for a in args)
            values.append(op(*given, **kwargs))
        return values[-1]


def _operands(part: Expression) -> Iterator[Expression]:
    args = part.args if isinstance(part, Apply) else ()
    return (each for each in args if isinstance(each, Expression))


def _replaced(args: Sequence[Any], new: dict[Any, Any]) -> list[Any]:
    return [new[each] if isinstance(each, Expression) else each for each in args]

"""Which rows of a matmul's result a tensor holds, and in what order.

Tiles always run over the matmul's own rows. Slicing, transposing or joining a tensor
changes only its ``Rows``, and leaves its values in a tile where they are.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import fx

from .editor import Editor
from .formulas import Equality, formula


_ATEN = torch.ops.aten


class Slice(NamedTuple):
    """Of the rows viewed as ``[-1, size, inner]``, along the middle dimension."""

    size: Any
    inner: Any
    start: Any
    length: Any
    step: Any = 1

    def ends_before(self, other: "Slice") -> bool:
        gap = formula(other.start - self.start - (self.length - 1) * self.step - 1)
        return gap >= 0 if isinstance(gap, int) else bool(gap.expand().is_nonnegative)


class Reorder(NamedTuple):
    shape: tuple[Any, ...]
    order: tuple[int, ...]

    def inverse(self) -> "Reorder":
        back = tuple(map(self.order.index, range(len(self.order))))
        return Reorder(tuple(self.shape[d] for d in self.order), back)


class Rows:
    """A list of rows, each at most once. Equal routes lead to the same object."""

    def __init__(
        self, same: Equality, parent: "Rows | None" = None, move: Any = None
    ) -> None:
        self._same, self._parent, self._move = same, parent, move
        self._children: list[Rows] = []
        # A join has parts in place of a parent, and each part knows its joins.
        self._parts: list[tuple[Slice, Rows]] = []
        self._joins: list[Rows] = []

    @property
    def is_original(self) -> bool:
        return self._parent is None and not self._parts

    @property
    def is_complete(self) -> bool:
        if self._parent is None:
            return self.is_original
        return isinstance(self._move, Reorder) and self._parent.is_complete

    def sliced(self, move: Slice) -> "Rows":
        if self._same(move.size, move.length):
            return self
        parts = (rows for place, rows in self._parts if self._same(place, move))
        return next(parts, None) or self._child(move)

    def unsliced(self, move: Slice) -> "Rows | None":
        """Return the rows of which these are that slice, if any are known."""
        if isinstance(self._move, Slice) and self._same(self._move, move):
            return self._parent
        places = ((join, *part) for join in self._joins for part in join._parts)
        return next(
            (j for j, p, r in places if r is self and self._same(p, move)), None
        )

    def reordered(self, move: Reorder) -> "Rows":
        if list(move.order) == sorted(move.order):
            return self
        if isinstance(self._move, Reorder) and self._same(self._move, move.inverse()):
            assert self._parent is not None
            return self._parent
        return self._child(move)

    def avoids(self, other: "Rows") -> bool:
        """Say whether the two are shown to have no row in common."""
        mine, theirs = self._route(), other._route()
        if mine[0] is not theirs[0]:
            first, second = (mine[0], other) if mine[0]._parts else (theirs[0], self)
            return all(part.avoids(second) for _, part in first._parts)
        forks = ((a._move, b._move) for a, b in zip(mine, theirs) if a is not b)
        a, b = next(forks, (None, None))
        if not (isinstance(a, Slice) and isinstance(b, Slice)):
            return False
        offset, is_even = formula(a.start - b.start), a.step == b.step
        interleave = is_even and isinstance(offset, int) and bool(offset % a.step)
        is_apart = a.ends_before(b) or b.ends_before(a) or interleave
        return self._same(a[:2], b[:2]) and is_apart

    def numbers(self, editor: Editor, original: fx.Node) -> fx.Node:
        """Emit the numbers of these rows, given those of all."""
        emit, move = editor.emit, self._move
        if self._parts:
            pieces = [
                editor.view(rows.numbers(editor, original), [-1, p.length * p.inner])
                for p, rows in self._parts
            ]
            return editor.view(emit(_ATEN.cat.default, pieces, 1), [-1])
        if self._parent is None:
            return original
        numbers = self._parent.numbers(editor, original)
        if isinstance(move, Reorder):
            numbers = editor.view(numbers, list(move.shape))
            numbers = emit(_ATEN.permute.default, numbers, list(move.order))
        else:
            end = move.start + (move.length - 1) * move.step + 1
            bounds = map(editor.size, (move.start, end, move.step))
            numbers = editor.view(numbers, [-1, move.size, move.inner])
            numbers = emit(_ATEN.slice.Tensor, numbers, 1, *bounds)
        return editor.view(numbers, [-1])

    def _child(self, move: Slice | Reorder) -> "Rows":
        for child in self._children:
            if type(child._move) is type(move) and self._same(child._move, move):
                return child
        self._children.append(Rows(self._same, self, move))
        return self._children[-1]

    def _route(self) -> list["Rows"]:
        return [*(self._parent._route() if self._parent else ()), self]


def joined(parts: Sequence[tuple[Slice, Rows]]) -> Rows | None:
    """Return the rows that have these slices, unless one row might be in two."""
    if not all(a.avoids(b) for (_, a), (_, b) in combinations(parts, 2)):
        return None
    whole = Rows(parts[0][1]._same)
    whole._parts = list(parts)
    for _, part in parts:
        part._joins.append(whole)
    return whole

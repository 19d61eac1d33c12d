"""Putting one op in the place of the nodes that lie between some wide tensors' ends.

In a tile, every tensor is viewed as [rows, ...]. The ops around the new one flatten its
operands' leading dimensions, and give its results theirs back.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from ..graph.nodes import tensors_of
from ..graph.ops import op_name
from .editor import CannotTile, Editor
from .program import parse, Program, Result, Step, Value
from .regions import is_flip, Region, shape_of
from .tile_kernels import summing_dtype
from .tile_op import OP


_ATEN, _CPU = torch.ops.aten, torch.device("cpu")
_FAKE_ROWS = 7


class Loop:
    """A program under construction. Its values are renumbered at the end."""

    def __init__(self, editor: Editor, region: Region) -> None:
        self.editor, self.region = editor, region
        self.values: dict[fx.Node, Value] = {}
        self.totals: dict[fx.Node, Result] = {}
        self._inputs: dict[tuple[fx.Node, bool], Value] = {}
        self._flattened: dict[tuple[Any, str], Value] = {}
        self._steps: dict[Value, Step] = {}
        self.weight_bytes = 0  # that its matmuls read for each tile
        self._widest_row = 0  # in bytes, with half precision counted as fp32

    def step(
        self, op: Any, *args: Any, like: fx.Node | None = None, **kwargs: Any
    ) -> Value:
        """Its result takes as much room as ``like``, or none."""
        value = self._next_value()
        name = "getitem" if op is operator.getitem else str(op)
        row_bytes = 0 if like is None else self._bytes_per_row(like)
        self._steps[value] = Step(name, args, kwargs, row_bytes)
        if like is not None:
            widened = self._bytes_per_row(like, summing_dtype)
            self._widest_row = max(self._widest_row, widened)
        return value

    def shared(self, node: fx.Node) -> Value:
        """Constants are made in the tile, where Inductor writes them into kernels."""
        self.check_outside(node)
        if not _is_constant(node):
            return self._input(node, False)
        args = [self.shared(a) if isinstance(a, fx.Node) else a for a in node.args]
        return self.step(node.target, *args, like=None, **node.kwargs)

    def check_outside(self, node: fx.Node) -> None:
        if node in self.values or node in self.totals:
            raise CannotTile(f"all rows of {node.name} are needed at once")

    def rows(self, node: fx.Node, leading: list[Any]) -> Value:
        """Return a tensor whose first dimensions are, or broadcast to, ``leading``."""
        shape = shape_of(node)
        if node in self.values and self.region.same(shape[: len(leading)], leading):
            return self.values[node]
        self.check_outside(node)
        if (node, str(leading)) not in self._flattened:
            flat = self._flatten(node, leading)
            self._flattened[node, str(leading)] = self._input(flat, True)
        return self._flattened[node, str(leading)]

    def in_part(self, rank: int) -> Value:
        """Return which rows are no junk, with ``rank`` dimensions."""
        assert self.region.part is not None
        shape, device = self.region.part.shape, self.region.seed.meta["val"].device
        if (None, "") not in self._flattened:
            ones = self.editor.emit(
                _ATEN.full.default, shape, 1, dtype=torch.bool, device=device
            )
            self._flattened[None, ""] = self.rows(ones, shape)
        return self.step(
            _ATEN.reshape.default, self._flattened[None, ""], [-1] + [1] * (rank - 1)
        )

    def without_junk(self, value: Value, node: fx.Node) -> Value:
        lead, is_part = self.region.lead(shape_of(node))
        if not is_part:
            return value
        mask = self.in_part(len(shape_of(node)) - lead + 1)
        return self.step(_ATEN.where.ScalarOther, mask, value, 0, like=node)

    def install(
        self,
        exits: Sequence[fx.Node],
        tile_rows: Callable[[Program], int],
        compiles: bool,
    ) -> Program:
        """Replace these nodes by the results of one op, and return what that runs."""
        results = [self.totals.get(node) or self._rows_result(node) for node in exits]
        program = self._program(results, compiles)
        program = program._replace(tile_rows=tile_rows(program))
        self._check(parse(program.text()))
        op = self.editor.emit(OP, [node for node, _ in self._inputs], program.text())
        for index, (node, result) in enumerate(zip(exits, results)):
            new = self.editor.emit(operator.getitem, op, index)
            node.replace_all_uses_with(
                self._restored(new, node) if result.kind == "rows" else new
            )
        self.editor.erase_unused(reversed(exits))
        return program

    def _check(self, program: Program) -> None:
        """Run a fake tile, since the op would cast or broadcast a result in silence."""
        values = ((node.meta["val"], is_tiled) for node, is_tiled in self._inputs)
        with self.editor.fake_mode, torch._C._DisableAutocast():
            tile = [
                v.new_empty(_FAKE_ROWS, *v.shape[1:]) if t else v for v, t in values
            ]
            made = iter(program.run_tile(*tile))
            for kind, _, shape, dtype in program.results:
                part = next(made)
                if kind == "product":
                    part = part.t() @ next(made)
                if kind == "sum":
                    part = part.view(shape).to(dtype)
                wanted = [_FAKE_ROWS] * (kind == "rows") + list(shape)
                if (list(part.shape), part.dtype) != (wanted, dtype):
                    raise CannotTile("a tile's result would have another shape or type")

    def _next_value(self) -> Value:
        return Value(len(self._inputs) + len(self._steps))

    def _input(self, node: fx.Node, is_tiled: bool) -> Value:
        if is_flip(node) and node.args[0] in self.values:
            raise CannotTile(f"{node.name} transposes it")
        if node.meta["val"].device not in (self.region.seed.meta["val"].device, _CPU):
            raise CannotTile(f"{node.name} is on another device")
        return self._inputs.setdefault((node, is_tiled), self._next_value())

    def _flatten(self, node: fx.Node, leading: list[Any]) -> fx.Node:
        emit, rest = self.editor.emit, shape_of(node)[len(leading) :]
        if not self.region.same(shape_of(node), leading + rest):
            node = emit(_ATEN.expand.default, node, leading + rest)
        if self.region.lead(leading + rest)[1]:
            assert self.region.part is not None
            node = self._with_junk(
                self.editor.view(node, self.region.part.shape + rest)
            )
        return self.editor.view(node, [self.region.rows, *rest])

    def _with_junk(self, node: fx.Node) -> fx.Node:
        """Integers repeat a real row, since a zero may be a bad index or divisor."""
        assert self.region.part is not None
        _, dim, start, dropped = self.region.part
        emit, value = self.editor.emit, node.meta["val"]
        if value.is_floating_point() or value.dtype == torch.bool:
            padding = [0, 0] * (value.dim() - dim - 1) + [start, dropped - start]
            return emit(_ATEN.constant_pad_nd.default, node, padding)
        first = emit(_ATEN.slice.Tensor, node, dim, 0, 1)

        def repeated(count: int) -> list[fx.Node]:
            shape = [count if d == dim else -1 for d in range(value.dim())]
            return [emit(_ATEN.expand.default, first, shape)] if count else []

        pieces = [*repeated(start), node, *repeated(dropped - start)]
        return emit(_ATEN.cat.default, pieces, dim)

    def _restored(self, flat: fx.Node, like: fx.Node) -> fx.Node:
        shape = shape_of(like)
        lead, is_part = self.region.lead(shape)
        if is_part:
            assert self.region.part is not None
            whole, dim, start, dropped = self.region.part
            flat = self.editor.view(flat, whole + shape[lead:])
            flat = self.editor.emit(
                _ATEN.slice.Tensor, flat, dim, start, start - dropped or None
            )
            flat = self.editor.emit(
                _ATEN.clone.default, flat, memory_format=torch.contiguous_format
            )
        return self.editor.view(flat, shape)

    def _rows_result(self, node: fx.Node) -> Result:
        shape, value = shape_of(node), node.meta["val"]
        rest = list(map(int, shape[self.region.lead(shape)[0] :]))
        return Result("rows", [self.values[node]], rest, value.dtype)

    def _bytes_per_row(
        self, node: fx.Node, held_as: Callable[[Any], torch.dtype] = lambda dtype: dtype
    ) -> int:
        rests = ((list(t.shape), t.dtype) for t in tensors_of(node) if t.dim())
        return sum(
            math.prod(map(int, s[self.region.lead(s)[0] :])) * held_as(dtype).itemsize
            for s, dtype in rests
        )

    def _program(self, results: list[Result], compiles: bool) -> Program:
        needed = {value for result in results for value in result.values}
        for value, step in reversed(self._steps.items()):
            if value in needed:
                needed.update(step.reads)
        kept = {value: step for value, step in self._steps.items() if value in needed}
        numbers = {
            old: Value(n) for n, old in enumerate((*self._inputs.values(), *kept))
        }

        def renumbered(item: Any) -> Any:
            return numbers.get(item, item) if isinstance(item, Value) else item

        steps = [
            Step(
                op,
                list(map(renumbered, args)),
                {k: renumbered(v) for k, v in kwargs.items()},
                row_bytes,
            )
            for op, args, kwargs, row_bytes in kept.values()
        ]
        results = [r._replace(values=list(map(renumbered, r.values))) for r in results]
        is_tiled = [each for _, each in self._inputs]
        widening = self._widest_row - max(step.row_bytes for step in steps)
        return Program(
            is_tiled, steps, results, 0, compiles, self.weight_bytes, widening
        )


def _is_constant(node: fx.Node) -> bool:
    """True of a number or a range of integers, and of a view of one."""
    name, sources = op_name(node), node.all_input_nodes
    if name in ("aten::view", "aten::unsqueeze"):
        return len(sources) == 1 and _is_constant(sources[0])
    is_number = name in ("aten::scalar_tensor", "aten::full") and not shape_of(node)
    if sources or not (is_number or name == "prims::iota"):
        return False
    return not node.meta["val"].is_complex()

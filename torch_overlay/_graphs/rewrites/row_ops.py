"""Turning a scope's nodes into the steps that run on a tile."""

import functools
import math
import operator
from collections.abc import Set
from typing import Any

import torch
from torch import fx, Tensor

from ..graph.nodes import is_view, tensors_of
from ..graph.ops import argument, op_name
from .editor import refusal
from .formulas import shape_of
from .layouts import (
    factors,
    FILLS,
    GROUPED,
    is_pointwise,
    Layout,
    MATMULS,
    op_of,
    permutation,
    PERMUTATIONS,
    RESHAPES,
)
from .loop import Given, Loop
from .pieces import as_assembly, as_piece, Assembly
from .program import Result, ROWS, Value
from .rows import Rows
from .scope import check_can_rerun, filling, is_zero
from .tile_kernels import summing_dtype


_ATEN = torch.ops.aten


class Translator:
    """Makes each node's step on demand, for the rows that its reader has."""

    def __init__(self, loop: Loop, inside: Set[fx.Node]) -> None:
        self._loop, self._inside, self._scope = loop, inside, loop.scope
        self._values: dict[tuple[fx.Node, Layout], Value] = {}
        self.layouts: dict[fx.Node, Layout] = {}  # of the nodes that have been made

    def result(self, node: fx.Node, layout: Layout) -> Result:
        if node in self._scope.totals:
            return self._total(node, layout)
        columns = layout.columns(shape_of(node))
        return Result("rows", [self._value(node, layout)], columns, _dtype(node))

    def _value(self, node: fx.Node, layout: Layout) -> Value:
        if node in self._scope.totals and node in self._inside:
            raise refusal(node, "adds up rows that are needed again")
        if (node, layout) not in self._values:
            if node in self._inside:
                value = self._made(node, layout)
                self.layouts.setdefault(node, layout)
            else:
                value = self._loop.tiled(Given(node, layout, (*shape_of(node),)))
            self._values[node, layout] = value
        return self._values[node, layout]

    def _made(self, node: fx.Node, layout: Layout) -> Value:
        check_can_rerun(op_of(node))
        operands, name = self._scope.follower.operands(node, layout), op_name(node)
        piece, assembly = as_piece(node), as_assembly(node)
        if name in FILLS:
            return self._filled(node, layout, filling(node))
        if name in PERMUTATIONS:
            ((source, old),) = operands.items()
            columns = [d for d in range(len(shape_of(node))) if d not in old.dims]
            order = [1 + columns.index(d) for d in permutation(node) if d in columns]
            value = self._value(source, old)
            is_kept = order == sorted(order)
            return (
                value
                if is_kept
                else self._loop.step(_ATEN.permute.default, value, [0, *order])
            )
        if name in RESHAPES or (piece and piece.dim in operands[piece.whole].dims):
            ((source, old),) = operands.items()
            return self._moved(source, old, node, layout)
        if assembly and assembly.pieces[0].dim in layout.dims:
            return self._assembled(node, layout, assembly)
        if _is_one_hot(node, layout):
            return self._one_hot(node, layout, operands)
        return self._called(node, layout, operands)

    def _moved(self, source: fx.Node, old: Layout, node: fx.Node, new: Layout) -> Value:
        before, after = old.columns(shape_of(source)), new.columns(shape_of(node))
        return self._loop.reshaped(
            self._value(source, old), [-1, *before], [-1, *after]
        )

    def _filled(self, node: fx.Node, layout: Layout, number: Any) -> Value:
        if isinstance(number, fx.Node):
            raise refusal(node, "is filled with a dynamic number")
        shape, device = [ROWS, *layout.columns(shape_of(node))], node.meta["val"].device
        how = {"dtype": _dtype(node), "device": device, "holds": _held(node, layout)}
        return self._loop.step(_ATEN.full.default, shape, number, **how)

    def _assembled(self, node: fx.Node, layout: Layout, assembly: Assembly) -> Value:
        """Join pieces by masks, unless they all came to the same steps."""
        groups: dict[Value, list[Rows]] = {}
        for piece in assembly.pieces:
            if _dtype(piece.node) != _dtype(node):
                raise refusal(node, "joins rows of different types")
            own = self._scope.follower.of_piece(piece, layout)
            value = self._moved(piece.node, own, node, layout)
            groups.setdefault(value, []).append(own.rows)
        if assembly.rest is None or [layout.rows] in groups.values():
            del groups[made := next(iter(groups))]
        elif isinstance(assembly.rest, fx.Node) and tensors_of(assembly.rest):
            made = self._value(assembly.rest, layout)
        else:
            made = self._number(node, assembly.rest)
        for value, parts in groups.items():
            made = self._where(parts, value, made, node, layout)
        return made

    def _where(
        self,
        parts: list[Rows],
        value: Value,
        other: Value,
        node: fx.Node,
        layout: Layout,
    ) -> Value:
        mask = self._loop.mask(parts, len(shape_of(node)) - len(layout.dims) + 1)
        held = _held(node, layout)
        return self._loop.step(_ATEN.where.self, mask, value, other, holds=held)

    def _number(self, like: fx.Node, number: Any) -> Value:
        how = {"dtype": _dtype(like), "device": like.meta["val"].device}
        return self._loop.step(_ATEN.full.default, [], number, **how)

    def _one_hot(
        self, node: fx.Node, layout: Layout, operands: dict[fx.Node, Layout]
    ) -> Value:
        """Write the scatter as a comparison, which Inductor can fuse."""
        step, shape, held = self._loop.step, shape_of(node), _held(node, layout)
        how = {"dtype": torch.int64, "device": node.meta["val"].device}
        iota = torch.ops.prims.iota.default
        columns = step(iota, shape[-1], start=0, step=1, requires_grad=False, **how)
        index = self._operand(node, layout, operands, argument(node, "index"))
        is_hot = step(_ATEN.eq.Tensor, columns, index, holds=held)
        hot, cold = (self._number(node, n) for n in (argument(node, "value"), 0))
        made = step(_ATEN.where.self, is_hot, hot, cold, holds=held)
        return self._loop.flat(made, layout, shape)

    def _called(
        self, node: fx.Node, layout: Layout, operands: dict[fx.Node, Layout]
    ) -> Value:
        """Repeat the op with its own arguments, on tiles of its operands' ranks."""
        op, shape = op_of(node), shape_of(node)
        tile = [1 if dim in layout.dims else n for dim, n in enumerate(shape)]
        tile[layout.dims[0]] = ROWS
        args, kwargs = [], {}
        for parameter in op.target._schema.arguments:
            value = argument(op, parameter.name)
            if parameter.name in ("size", "input_sizes"):
                value = tile
            elif parameter.name == "offs" and value is not None:
                value = self._offsets(op, layout)
            else:
                operand: Any = functools.partial(self._operand, node, layout, operands)
                value = fx.map_arg(value, operand)
                value = list(value) if isinstance(value, list) else value
            if not parameter.kwarg_only:
                args.append(value)
            elif parameter.name in op.kwargs and parameter.name != "memory_format":
                kwargs[parameter.name] = value
        if torch.device(kwargs.get("device") or self._device) != self._device:
            raise refusal(op, "moves to another device")
        # A dynamic number has become a tensor, which may need another overload.
        has_number = not all(map(tensors_of, op.all_input_nodes))
        target = op.target.overloadpacket if has_number else op.target
        held = () if is_view(op) else _held(op, layout)
        made = self._loop.step(target, *args, holds=held, **kwargs)
        if op is not node:
            made = self._loop.step(operator.getitem, made, node.args[1])
        return self._loop.flat(made, layout, shape)

    def _operand(
        self,
        node: fx.Node,
        layout: Layout,
        operands: dict[fx.Node, Layout],
        each: fx.Node,
    ) -> Value | Given:
        op, loop = op_of(node), self._loop
        if not isinstance(value := each.meta["val"], Tensor):
            if not is_pointwise(op):
                raise refusal(op, "has dynamic bounds")
            dtype = torch.int64 if isinstance(value, torch.SymInt) else torch.float64
            scalar = _ATEN.scalar_tensor.default
            return loop.shared(
                loop.editor.emit(scalar, each, dtype=dtype, device=self._device)
            )
        shape = shape_of(each)
        if each in operands and each in self._inside:
            return loop.spread(self._value(each, operands[each]), operands[each], shape)
        if each in operands:
            return Given(each, operands[each], tuple(shape))
        if each in self._inside:
            raise refusal(op, f"needs all rows of {each.name} at once")
        made = shape_of(node)
        shape = [1] * (len(made) - len(shape)) + shape
        if not is_pointwise(op) or all(shape[dim] == 1 for dim in layout.dims):
            return loop.shared(each, op_name(op) in MATMULS)
        # It has something for each sequence, say, and so for each of its rows.
        shape = [made[d] if d in layout.dims else n for d, n in enumerate(shape)]
        return Given(each, layout, tuple(shape))

    def _offsets(self, op: fx.Node, layout: Layout) -> Value:
        """Return where each expert's rows end within the tile."""
        offsets, step = argument(op, "offs"), self._loop.step
        if not layout.rows.is_original or factors(op)[0].meta["val"].dim() != 2:
            raise refusal(op, "has its experts' rows in another order")
        first = step(_ATEN.select.int, self._loop.row_numbers(), 0, 0)
        ends = step(_ATEN.sub.Tensor, self._loop.shared(offsets), first)
        return step(_ATEN.clamp.default, ends, 0, ROWS)

    def _total(self, node: fx.Node, layout: Layout) -> Result:
        shape, step = list(map(int, shape_of(node))), self._loop.step
        if op_name(node) == "aten::sum":
            rows = self._without_junk(node.all_input_nodes[0], layout)
            wide = summing_dtype(_dtype(node))
            total = step(_ATEN.sum.dim_IntList, rows, [0], dtype=wide)
            return Result("sum", [total], shape, _dtype(node))
        left, right = (
            self._without_junk(each, Layout(layout.rows, (len(shape_of(each)) - back,)))
            for each, back in zip(factors(node), (1, 2))
        )
        if op_name(node) not in GROUPED:
            return Result("product", [left, right], shape, _dtype(node))
        left = step(_ATEN.permute.default, left, [1, 0])
        total = step(node.target, left, right, self._offsets(node, layout))
        return Result("sum", [total], shape, _dtype(node))

    def _without_junk(self, node: fx.Node, layout: Layout) -> Value:
        value = self._value(node, layout)
        if layout.rows.is_complete:
            return value
        return self._where([layout.rows], value, self._number(node, 0), node, layout)

    @property
    def _device(self) -> torch.device:
        return self._scope.seed.meta["val"].device


def _dtype(node: fx.Node) -> torch.dtype:
    return node.meta["val"].dtype


def _held(op: fx.Node, layout: Layout) -> list[tuple[int, torch.dtype]]:
    results = (each for each in tensors_of(op) if each.dim())
    return [
        (
            math.prod(int(n) for d, n in enumerate(t.shape) if d not in layout.dims),
            t.dtype,
        )
        for t in results
    ]


def _is_one_hot(node: fx.Node, layout: Layout) -> bool:
    """True of one number for each row, scattered over zeros."""
    if node.target is not _ATEN.scatter.value:
        return False
    base, dim, index, number = node.args
    last = len(shape_of(node)) - 1
    is_single = shape_of(index) == [*shape_of(node)[:-1], 1]  # type: ignore[arg-type]
    is_plain = is_zero(base) and not isinstance(number, fx.Node)
    return is_plain and is_single and dim in (-1, last) and last not in layout.dims

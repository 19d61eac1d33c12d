"""Putting one op in the place of the nodes that lie between some wide tensors' ends.

In a tile, a tensor is kept as [rows, *columns], with all of the tile's rows. Those that
the tensor does not have are junk, and never reach a result.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from ..graph.ops import op_name
from .editor import CannotTile, Editor, refusal
from .formulas import shape_of
from .layouts import Layout
from .program import mapped, parse, Program, Result, Step, Value
from .rows import Rows
from .scope import Scope
from .tile_kernels import summing_dtype
from .tile_op import OP


_ATEN, _CPU = torch.ops.aten, torch.device("cpu")
_FAKE_ROWS = 7


class Given(NamedTuple):
    """A tensor from outside the loop, that has something for each row."""

    node: fx.Node
    layout: Layout
    shape: tuple[Any, ...]  # that it is broadcast to


class _Mask(NamedTuple):
    parts: tuple[Rows, ...]


class Loop:
    """A program under construction. Its values are renumbered at the end.

    Equal steps are made once. So are steps that differ only in what is given to them
    for different rows, which turns a loss that was cut into pieces back into one.
    """

    def __init__(self, editor: Editor, scope: Scope) -> None:
        self.editor, self.scope = editor, scope
        self._inputs: dict[Value, fx.Node | _Mask | list[Given] | None] = {}
        self._steps: dict[Value, Step] = {}
        self._made: dict[str, list[tuple[Value, list[list[Given]]]]] = {}
        self._unreshaped: dict[Value, tuple[Value, list[int]]] = {}
        self._weights: dict[Value, int] = {}  # bytes that a matmul reads for each tile
        self._widest_row = 0  # in bytes, with half precision counted as fp32
        self._numbers: dict[Rows | None, fx.Node] = {}

    def step(
        self, op: Any, *args: Any, holds: Sequence[Any] = (), **kwargs: Any
    ) -> Value:
        """``holds`` has the elements in a row, and the dtype, of each new tensor.

        A ``Given`` is passed on as ``spread()`` would give it.
        """
        givens: list[Given] = []

        def outline(given: Given) -> Any:
            givens.append(given)
            return _tile_shape(given.layout, given.shape), given.node.meta["val"].dtype

        key = repr((op, mapped((args, kwargs), Given, outline)))
        for value, inputs in self._made.setdefault(key, []):
            if all(map(_can_join, givens, inputs)):
                for given, others in zip(givens, inputs):
                    if given not in others:
                        others.append(given)
                return value
        inputs = []

        def opened(given: Given) -> Value:
            inputs.append([given])
            return self.spread(self._input(inputs[-1]), given.layout, given.shape)

        args, kwargs = mapped((args, kwargs), Given, opened)
        value, name = self._next_value(), "getitem" if op is operator.getitem else op
        row_bytes = sum(count * dtype.itemsize for count, dtype in holds)
        self._steps[value] = Step(str(name), args, kwargs, row_bytes)
        widened = sum(count * summing_dtype(dtype).itemsize for count, dtype in holds)
        self._widest_row = max(self._widest_row, widened)
        self._made[key].append((value, inputs))
        return value

    def shared(self, node: fx.Node, is_weight: bool = False) -> Value:
        """Constants are made in the tile, where Inductor writes them into kernels."""
        if _is_constant(node):
            args = [self.shared(a) if isinstance(a, fx.Node) else a for a in node.args]
            kwargs: dict[str, Any] = node.kwargs
            return self.step(node.target, *args, **kwargs)
        value = self._input(node)
        if is_weight:
            self._weights[value] = self.scope.sizes.dense_bytes(node.meta["val"])
        return value

    def tiled(self, given: Given) -> Value:
        return self._input([given])

    def row_numbers(self) -> Value:
        return self._input(None)

    def mask(self, parts: Sequence[Rows], rank: int) -> Value:
        """Return which of the tile's rows are among these, in ``rank`` dimensions."""
        mask = self._input(_Mask(tuple(parts)))
        return self.reshaped(mask, [-1], [-1] + [1] * (rank - 1))

    def reshaped(self, value: Value, old: list[int], new: list[int]) -> Value:
        value, old = self._unreshaped.get(value, (value, old))
        if old == new:
            return value
        made = self.step(_ATEN.reshape.default, value, new)
        self._unreshaped[made] = value, old
        return made

    def spread(self, value: Value, layout: Layout, shape: Sequence[Any]) -> Value:
        """Give a value its tensor's rank, so that an op's own arguments fit it."""
        flat, first = [-1, *layout.columns(list(shape))], layout.dims[0]
        if math.prod(shape[:first]) != 1:
            order = [*range(1, first + 1), 0, *range(first + 1, len(flat))]
            value = self.step(_ATEN.permute.default, value, order)
            flat = [flat[dim] for dim in order]
        return self.reshaped(value, flat, _tile_shape(layout, shape))

    def flat(self, value: Value, layout: Layout, shape: Sequence[Any]) -> Value:
        """Undo ``spread()``."""
        sizes, first = _tile_shape(layout, shape), layout.dims[0]
        if math.prod(shape[:first]) != 1:
            order = [first, *range(first), *range(first + 1, len(sizes))]
            value = self.step(_ATEN.permute.default, value, order)
            sizes = [sizes[dim] for dim in order]
        return self.reshaped(value, sizes, [-1, *layout.columns(list(shape))])

    def install(
        self,
        exits: dict[fx.Node, tuple[Result, Layout]],
        tile_rows: Callable[[Program], int],
        compiles: bool,
    ) -> fx.Node:
        """Replace these nodes by the results of one op, and return that."""
        results = list({repr(r): r for r, _ in exits.values()}.values())
        program, inputs = self._program(results, compiles)
        program = program._replace(tile_rows=tile_rows(program))
        self._check(parse(program.text()), inputs)
        emit = self.editor.emit
        op = emit(OP, inputs, program.text())
        made = [emit(operator.getitem, op, index) for index in range(len(results))]
        for node, (result, layout) in exits.items():
            new = made[results.index(result)]
            is_total = result.kind != "rows"
            node.replace_all_uses_with(
                new if is_total else self._restored(new, node, layout)
            )
        self.editor.erase_unused(reversed(exits))
        return op

    def _check(self, program: Program, inputs: list[fx.Node]) -> None:
        """Run a fake tile, since the op would cast or broadcast a result in silence."""
        values = zip((node.meta["val"] for node in inputs), program.is_tiled)
        with self.editor.fake_mode, torch._C._DisableAutocast():
            tile = [
                v.new_empty(_FAKE_ROWS, *v.shape[1:]) if t else v for v, t in values
            ]
            made = iter(program.run_tile(*tile))
            for kind, _, shape, dtype in program.results:
                part = next(made)
                if kind == "product":
                    part = part.movedim(0, -1) @ next(made).movedim(0, -2)
                if kind == "sum":
                    part = part.view(shape).to(dtype)
                wanted = [_FAKE_ROWS, *shape] if kind == "rows" else list(shape)
                if (list(part.shape), part.dtype) != (wanted, dtype):
                    raise CannotTile("a tile's result would have another shape or type")

    def _next_value(self) -> Value:
        return Value(len(self._inputs) + len(self._steps))

    def _input(self, source: Any) -> Value:
        """Return a tensor's input. A list may grow, so it is never shared."""
        if not isinstance(source, list):
            for value, known in self._inputs.items():
                if known == source:
                    return value
        node = source[0].node if isinstance(source, list) else source
        devices = self.scope.seed.meta["val"].device, _CPU
        if isinstance(node, fx.Node) and node.meta["val"].device not in devices:
            raise refusal(node, "is on another device")
        self._inputs[value := self._next_value()] = source
        return value

    def _emitted(self, source: Any) -> fx.Node:
        """Return an input of the op. A tiled one has the matmul's own rows."""
        emit, rows = self.editor.emit, self.scope.rows
        if source is None or isinstance(source, fx.Node):
            return source or self._numbers_of(None)
        if isinstance(source, _Mask):
            how = {"dtype": torch.bool, "device": self.scope.seed.meta["val"].device}
            none, true = (
                emit(_ATEN.full.default, s, n, **how) for s, n in [([rows], 0), ([], 1)]
            )
            return emit(
                _ATEN.index_put.default, none, [self._places(source.parts)], true
            )
        pieces = list(map(self._flattened, source))
        if source[0].layout.rows.is_original:
            return pieces[0]
        value, shape = pieces[0].meta["val"], [rows, *shape_of(pieces[0])[1:]]
        if value.is_floating_point() or value.dtype == torch.bool:
            junk = emit(
                _ATEN.full.default, shape, 0, dtype=value.dtype, device=value.device
            )
        else:  # pad with a real row, since a zero may be a bad index or divisor
            junk = emit(_ATEN.slice.Tensor, pieces[0], 0, 0, 1)
            junk = self.editor.contiguous(emit(_ATEN.expand.default, junk, shape))
        values = emit(_ATEN.cat.default, pieces) if pieces[1:] else pieces[0]
        places = self._places([given.layout.rows for given in source])
        return emit(_ATEN.index_put.default, junk, [places], values)

    def _flattened(self, given: Given) -> fx.Node:
        node, layout, shape = given.node, given.layout, list(given.shape)
        if not self.scope.same(shape_of(node), shape):
            node = self.editor.emit(_ATEN.expand.default, node, shape)
        node = self.editor.permuted(node, _rows_first(layout, len(shape)))
        count = self.scope.rows if layout.rows.is_complete else -1
        return self.editor.view(node, [count, *layout.columns(shape)])

    def _restored(self, flat: fx.Node, like: fx.Node, layout: Layout) -> fx.Node:
        editor, shape = self.editor, shape_of(like)
        if not layout.rows.is_original:
            flat = editor.emit(_ATEN.index.Tensor, flat, [self._places([layout.rows])])
        order = _rows_first(layout, len(shape))
        node = editor.view(flat, [shape[dim] for dim in order])
        node = editor.permuted(node, list(map(order.index, range(len(shape)))))
        # Later views rely on the order of its strides, and a convolution even on the
        # stride of a dimension of size 1.
        strides = self.scope.sizes.strides(like.meta["val"])
        if self.scope.sizes.strides(node.meta["val"]) == strides:
            return node
        order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
        node = editor.view(editor.permuted(node, order), [-1])
        node = editor.view(node, [shape[dim] for dim in order])
        return editor.permuted(node, list(map(order.index, range(len(shape)))))

    def _places(self, parts: Sequence[Rows]) -> fx.Node:
        numbers = list(map(self._numbers_of, parts))
        return self.editor.emit(_ATEN.cat.default, numbers) if parts[1:] else numbers[0]

    def _numbers_of(self, rows: Rows | None) -> fx.Node:
        if rows not in self._numbers:
            self._numbers[rows] = (
                rows.numbers(self.editor, self._numbers_of(None))
                if rows
                else self.editor.emit(
                    torch.ops.prims.iota.default,
                    self.editor.size(self.scope.rows),
                    **{"start": 0, "step": 1, "requires_grad": False},
                    dtype=torch.int64,
                    device=self.scope.seed.meta["val"].device,
                )
            )
        return self._numbers[rows]

    def _program(
        self, results: list[Result], compiles: bool
    ) -> tuple[Program, list[fx.Node]]:
        needed = {value for result in results for value in result.values}
        for value, step in reversed(self._steps.items()):
            if value in needed:
                needed.update(step.reads)
        sources: list[Any] = []
        numbers: dict[Value, Value] = {}
        for value, source in self._inputs.items():
            if value in needed:
                if source not in sources:
                    sources.append(source)
                numbers[value] = Value(sources.index(source))
        if all(isinstance(each, fx.Node) for each in sources):
            sources.append(None)  # only a tiled input tells the op how many rows it has
        kept = [(value, step) for value, step in self._steps.items() if value in needed]
        numbers |= {old: Value(len(sources) + n) for n, (old, _) in enumerate(kept)}

        def renumbered(item: Any) -> Any:
            return mapped(item, Value, lambda value: numbers.get(value, value))

        steps = [
            step._replace(args=renumbered(step.args), kwargs=renumbered(step.kwargs))
            for _, step in kept
        ]
        results = [r._replace(values=renumbered(r.values)) for r in results]
        is_tiled = [not isinstance(each, fx.Node) for each in sources]
        weights = sum(size for value, size in self._weights.items() if value in needed)
        widening = self._widest_row - max(step.row_bytes for step in steps)
        program = Program(is_tiled, steps, results, 0, compiles, weights, widening)
        return program, list(map(self._emitted, sources))


def _tile_shape(layout: Layout, shape: Sequence[Any]) -> list[int]:
    """The first dimension of rows holds them all."""
    sizes = layout.columns(list(shape))
    for dim in layout.dims:
        sizes.insert(dim, -1 if dim == layout.dims[0] else 1)
    return sizes


def _rows_first(layout: Layout, rank: int) -> list[int]:
    return [*layout.dims, *(dim for dim in range(rank) if dim not in layout.dims)]


def _can_join(given: Given, others: list[Given]) -> bool:
    rows = given.layout.rows
    return given in others or all(rows.avoids(each.layout.rows) for each in others)


def _is_constant(node: fx.Node) -> bool:
    """True of a number or a range of integers, and of a view of one."""
    name, sources = op_name(node), node.all_input_nodes
    if name in ("aten::view", "aten::unsqueeze"):
        return len(sources) == 1 and _is_constant(sources[0])
    is_number = name in ("aten::scalar_tensor", "aten::full") and not shape_of(node)
    if sources or not (is_number or name == "prims::iota"):
        return False
    return not node.meta["val"].is_complex()

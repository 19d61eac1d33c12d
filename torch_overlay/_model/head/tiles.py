"""Computing a narrow result of deferred logits, and its gradients, in tiles of rows.

The result's node leads straight to the head's operands. It leads to the logits too, for
a script that wants their own gradient.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._graphs.rewrites import arithmetic
from ..._graphs.rewrites.tile_kernels import (
    add_product,
    even_tiles,
    MOST_ROUNDINGS,
    product_dtype,
    summing_dtype,
)
from ..._runtime.engine import retains_graph
from .cross_entropy import bytes_for_a_logit, cross_entropy_in
from .expression import (
    Apply,
    Expression,
    Operand,
    parts_of,
    Product,
    TileProgram,
    without_gradient,
)
from .tile_parts import listed, LogitsFunction, Weight
from .tile_size import rows_in_a_tile


SECOND_BACKWARD = (
    "Trying to backward through the graph a second time. Pass retain_graph=True to the "
    "first backward."
)

Gradients = list[Tensor | None]


class Subject(NamedTuple):
    """A deferred tensor whose values have not been made."""

    tensor: Tensor
    expression: Expression
    axis: int
    whole: Callable[[], list[Tensor]]  # computes the values without storing them

    @property
    def is_trained(self) -> bool:
        return self.expression is not without_gradient(self.expression)

    @property
    def leading(self) -> tuple[int, ...]:
        return *self.tensor.shape[: self.axis], *self.tensor.shape[self.axis + 1 :]


class Total(NamedTuple):
    """The rows' results are added up and divided."""

    divisor: Tensor
    has_rows: Tensor  # if none counts, even an infinite gradient gives zeros
    ignores_rows: bool = False


def in_tiles(subject: Subject, rows: Apply, total: Total | None = None) -> list[Tensor]:
    """Return the results of ``rows``, whose first operand is the subject's tile."""
    loop = _Loop(subject, rows, total)
    if not loop.trained:
        with torch.no_grad():
            return loop.run()[0]
    return list(_Tiled.apply(loop, subject.tensor, *loop.operands))


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loop: "_Loop", *_: Tensor | None) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        results, ctx.early = loop.run(loop.early_seed(), ctx.needs_input_grad[2:])
        ctx.loop = loop
        ctx.mark_non_differentiable(*(r for r in results if not r.is_floating_point()))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, *_: Any) -> tuple[Any, ...]:
        loop, early, retains = ctx.loop, ctx.early, retains_graph()
        needs = ctx.needs_input_grad[2:]
        if not retains:
            ctx.loop = ctx.early = None
        if gradient is None:
            return (None,) * (2 + len(needs))
        if loop is None:
            raise RuntimeError(SECOND_BACKWARD)
        is_batched = torch._C._functorch.is_legacy_batchedtensor(gradient)
        if is_batched or torch.is_grad_enabled() or loop.is_watched:
            return None, loop.whole_gradient(gradient), *[None] * len(needs)
        if not early:
            return None, None, *loop.run(loop.seed_for(gradient), needs)[1]
        scale: Any = gradient.where(loop.total.has_rows, 0)
        # A 1-d scale keeps its fp32 precision when it multiplies a half-precision
        # tensor.
        scale = scale.view(1) if arithmetic.of(scale.device).is_gpu else scale.item()
        early = [e if e is None or not retains else e.clone() for e in early]
        # An ignored row gets zeros in eager, even from a gradient that is not finite.
        is_ignored = None if early[0] is None else ~early[0].any(1, keepdim=True)
        for each in (each for each in early if each is not None):
            torch.atleast_1d(each).mul_(scale)
        if is_ignored is not None and loop.total.ignores_rows:
            early[0].masked_fill_(is_ignored, 0)
        return None, None, *early


class _Loop:
    def __init__(self, subject: Subject, rows: Apply, total: Total | None) -> None:
        self._subject, self._rows, self.total = subject, rows, total
        self._count = math.prod(subject.leading)
        self._version = 0 if subject.tensor.is_inference() else subject.tensor._version
        parts, trained = parts_of(rows), parts_of(rows, only_trained=True)
        self._products = [each for each in parts if isinstance(each, Product)]
        self._others = [each for each in parts if isinstance(each, Operand)]
        self._program = TileProgram(rows, [*self._products, *self._others])
        self._sources = list(dict.fromkeys(each.source for each in self._products))
        self.trained = [
            place
            for place, each in enumerate(self._products)
            if each in trained and each.source.needs_gradients
        ]
        # The gradients are returned in this order.
        self.operands = [t for s in self._sources for t in (s.hidden, s.weight, s.bias)]
        self._shared: dict[int, int] = {}  # from a tile's input to its operand
        for place, each in enumerate(self._others, len(self._products)):
            if each in trained and each.original is not None:
                self.trained.append(place)
                self._shared[place] = len(self.operands)
                self.operands.append(each.original)

    @property
    def is_watched(self) -> bool:
        return any(source.is_watched for source in self._sources)

    def early_seed(self) -> Tensor | None:
        """A total's gradients are linear in one number, so the forward can make them.

        Not in fp16, where they need the loss's scale, nor for one of many pieces, each
        of which would hold a weight's gradient.
        """
        sources = [p.source for n, p in enumerate(self._products) if n in self.trained]
        if (
            self.total is None
            or not sources
            or any(
                each.hidden.dtype == torch.float16
                or each.has_early_gradients
                or 2 * self._count < len(each.hidden)
                for each in sources
            )
        ):
            return None
        for each in sources:
            each.has_early_gradients = True
        dtype = summing_dtype(self._subject.tensor.dtype)
        return self.seed_for(self.total.divisor.new_ones((), dtype=dtype))

    def seed_for(self, gradient: Tensor) -> Tensor:
        """Return the gradient of each row's result."""
        if self.total is None:
            return gradient
        share = gradient.to(summing_dtype(gradient.dtype)) / self.total.divisor
        return share.expand(self._count)

    def whole_gradient(self, gradient: Tensor) -> Tensor:
        """Return the gradient of the subject, as eager makes it."""
        is_recorded, subject = torch.is_grad_enabled(), self._subject
        if is_recorded and subject.tensor._version != self._version:
            raise RuntimeError(
                "the logits were changed in place after the loss was taken, and "
                "create_graph=True needs them as they were"
            )
        whole = subject.tensor if is_recorded else subject.whole()[0].requires_grad_()
        op, (_, *others), options = self._rows.op, self._rows.args, self._rows.kwargs
        with torch.enable_grad():
            flat = whole.movedim(subject.axis, -1).reshape(self._count, -1)
            given = (self._flat(a) if isinstance(a, Operand) else a for a in others)
            with torch._C.DisableTorchFunctionSubclass():
                result = listed(op(flat, *given, **options))[0]
            result = result if self.total is None else self._added_up(result)
            # Differentiating the subject itself would run its hooks twice.
            (made,) = torch.autograd.grad(result, flat, gradient, None, is_recorded)
        return made.reshape(*subject.leading, -1).movedim(-1, subject.axis)

    def run(
        self, seed: Tensor | None = None, needs: Sequence[bool] = ()
    ) -> tuple[list[Tensor], Gradients]:
        """Return the results and, given a seed, the operands' gradients."""
        # An enclosing checkpoint or offloader must not get what a tile saves.
        own_saves = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t)
        with torch._C._DisableAutocast(), own_saves:
            parts, gradients = self._run(seed, needs if seed is not None else ())
            results = [torch.cat(each) for each in zip(*parts)]
            if self.total is not None:
                results = [self._added_up(results[0])]
            for place, operand in enumerate(self.operands[: len(gradients)]):
                if operand is not None and (made := gradients[place]) is not None:
                    made = made[: len(operand)] if operand.dim() else made
                    gradients[place] = made.to(operand.dtype)
        return results, gradients

    def _run(
        self, seed: Tensor | None, needs: Sequence[bool]
    ) -> tuple[list[Sequence[Tensor]], Gradients]:
        trained, head = self.trained if needs else [], self._sources[0].head
        given: list[Any] = list(map(self._flat, self._others))
        is_tiled = [each.is_tiled for each in self._others]
        if trained:
            given.append(seed)
            is_tiled.append(True)
        weights = {s: Weight(s) for s in self._sources}
        classes = tuple(weights[each.source].classes for each in self._products)
        function, is_compiled = head.tile_function(
            LogitsFunction(self._program, tuple(trained), classes),
            [True] * len(self._products) + is_tiled,
            self._subject.tensor.numel(),
        )
        is_plain = bool(trained) and not is_compiled
        plain = (
            cross_entropy_in(self._rows, self._subject.tensor.dtype)
            if is_plain
            else None
        )
        function = plain or function
        tiles = even_tiles(
            self._count, self._tile_rows(needs, is_compiled, bool(plain))
        )
        head.tile_rows = min(tiles[0].stop, self._count)
        roles = [(n, weights[s].padding) for s in self._sources for n in range(3)]
        roles += [(2, 0)] * len(self._shared)
        gradients = [
            _total_for(operand, *role, len(tiles)) if wanted else None
            for operand, role, wanted in zip(self.operands, roles, needs)
        ]
        numbers = [each.rows.movedim(self._subject.axis, -1) for each in self._products]
        numbers = [each.flatten() for each in numbers]

        def run_tile(rows: slice) -> Sequence[Tensor]:
            picked = [each[rows] for each in numbers]
            hidden = [p.source.hidden[n] for p, n in zip(self._products, picked)]
            made = function(
                *(weights[p.source].logits(h) for p, h in zip(self._products, hidden)),
                *(g[rows].contiguous() if t else g for g, t in zip(given, is_tiled)),
            )
            for place, wide in zip(trained, made[len(made) - len(trained) :]):
                if place in self._shared:
                    if (total := gradients[self._shared[place]]) is not None:
                        total += wide.reshape(total.shape)
                    continue
                source = self._products[place].source
                first = 3 * self._sources.index(source)
                of_hidden, of_weight, of_bias = gradients[first : first + 3]
                if of_hidden is not None:
                    back = wide @ weights[source].matrix
                    of_hidden.index_add_(0, picked[place], back)
                if of_weight is not None:
                    add_product(of_weight, wide.t(), hidden[place])
                if of_bias is not None:
                    of_bias += wide.sum(0, dtype=of_bias.dtype)
            return made[: len(made) - len(trained)]

        watch = head.scheduler(self._sources[0].hidden.device).watch
        level, parts = watch.level(), list(map(run_tile, tiles))
        watch.note_growth(level, sum(each.nbytes for part in parts for each in part))
        return parts, gradients

    def _tile_rows(
        self, needs: Sequence[bool], is_compiled: bool, is_plain: bool
    ) -> int:
        first = self._sources[0]
        on_gpu = arithmetic.of(first.hidden.device).is_gpu
        weights: list[Any] = [
            t for t, is_needed in zip(self.operands, needs) if is_needed
        ]
        trained = [w for w in weights if any(w is s.weight for s in self._sources)]
        wider = sum(w.numel() * 4 for w in trained if w.itemsize < 4)
        totals = sum(each.nbytes for each in weights)
        width = max(len(source.weight) for source in self._sources)
        # The logits and their gradients, and what the ops between them hold in fp32.
        per_row = sum(2 * p.source.hidden.itemsize for p in self._products)
        per_row += 0 if is_compiled and on_gpu else 4 * (len(self._program) + 1)
        per_row += sum(
            each.tensor.itemsize
            for each in self._others
            if each.is_tiled and each.tensor.shape[self._subject.axis] > 1
        )
        if is_plain:
            # The CPU makes a product in fp32, and then rounds it.
            own = bytes_for_a_logit(first.hidden.itemsize)
            per_row = math.ceil(own if on_gpu else 2 * own + 4)
        head, device = first.head, first.hidden.device
        room = head.room_for_a_tile(device, totals + (0 if on_gpu else wider))
        rows = rows_in_a_tile(self._count, per_row * width, room, on_gpu, wider)
        if on_gpu and math.ceil(self._count / rows) <= MOST_ROUNDINGS:
            wider = 0
        need = totals + wider + min(rows, self._count) * per_row * width
        head.before_tiles(device, need, bool(self.trained))
        return rows

    def _flat(self, operand: Operand) -> Tensor:
        if not operand.is_tiled:
            return operand.tensor
        return operand.tensor.movedim(self._subject.axis, -1).reshape(self._count, -1)

    def _added_up(self, rows: Tensor) -> Tensor:
        assert self.total is not None
        total = rows.sum(dtype=summing_dtype(rows.dtype)) / self.total.divisor
        return total.to(rows.dtype)


def _total_for(operand: Any, role: int, padding: int, tiles: int) -> Tensor:
    """``role`` is the operand's place among the hidden states, weight and bias."""
    if role == 0:
        return operand.new_zeros(operand.shape)
    dtype = summing_dtype(operand.dtype)
    if role == 1:
        dtype = product_dtype(
            operand.dtype, tiles, arithmetic.of(operand.device).is_gpu
        )
    shape = [size + padding * (not dim) for dim, size in enumerate(operand.shape)]
    return operand.new_zeros(shape, dtype=dtype)

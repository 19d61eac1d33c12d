"""A tensor whose values are made only when something reads them.

It defers beneath autograd, which records every op on it as it would on real logits. So
an op that is not understood just makes the values, and all then goes on as in eager.
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from ..._step.runs import retains_graph
from .expression import Product, Source, without_gradient
from .reductions import REDUCTIONS
from .row_rules import extended, Wide
from .snapshots import snapshot
from .tiles import SECOND_BACKWARD, Subject


# These reach the memory without an op.
_RAW_READS = {
    *("data_ptr", "const_data_ptr", "storage", "untyped_storage", "numpy", "tolist"),
    *("__array__", "__dlpack__", "__cuda_array_interface__", "share_memory_"),
    *("__deepcopy__", "__reduce_ex__", "__repr__", "__format__", "is_shared"),
}
_WATCHES = (Tensor.register_hook, Tensor.retain_grad, torch.autograd.grad)
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


@dataclass(eq=False)
class _Call:
    """An op as it was called, with a ``_Call`` for each deferred operand."""

    op: Callable[..., Any]
    args: Any
    kwargs: Any
    piece: int | None = None  # of an op with several results

    def run(self, known: dict["_Call", Tensor]) -> Tensor:
        if self not in known:
            given = self.args, self.kwargs
            args, kwargs = tree_map_only(_Call, lambda each: each.run(known), given)
            made = self.op(*args, **kwargs)
            known[self] = made if self.piece is None else made[self.piece]
        return known[self]


@dataclass(eq=False)
class _Recipe:
    """Lives as long as its tensor. Once the values are made, it keeps only those."""

    call: Any
    wide: Any
    sources: list[Source]
    # False if a gradient that reaches the tensor would not simply flow down ``wide``.
    is_tracked: bool
    values: Tensor | None = None


class Deferred(Tensor):
    _recipe: _Recipe

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, _name_of(func)
        with torch._C.DisableTorchFunctionSubclass():
            if name in _RAW_READS:
                values = _values_of(args[0], name).detach()
                values.requires_grad_(args[0].requires_grad)
                return func(values, *args[1:], **kwargs)
            if func in _WATCHES or kwargs.get("inputs") is not None:
                _watch(func, args, kwargs)
            elif reduce := REDUCTIONS.get(func):
                given = tree_map_only(Deferred, _subject_or_self, (args, kwargs))
                if (result := reduce(func, *given)) is not None:
                    return result
            return func(*args, **kwargs)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # Inference mode leaves these whole.
        if op.has_kernel_for_dispatch_key(_COMPOSITE):
            return op.decompose(*args, **kwargs)
        if (result := _deferred_result(op, args, kwargs)) is not None:
            return result
        given = tree_map_only(Deferred, lambda t: _values_of(t, op), (args, kwargs))
        result = op(*given[0], **given[1])
        if torch.Tag.inplace_view in op.tags and isinstance(args[0], Deferred):
            return return_and_correct_aliasing(op, args, kwargs, args[0])
        return result


def deferred_linear(
    head: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, is_tied: bool
) -> Tensor:
    """Return ``F.linear`` of these, deferred. ``hidden`` has the result's dtype."""
    rows = hidden.clone(memory_format=torch.contiguous_format).flatten(0, -2)
    own = rows, snapshot(weight, is_tied), None if bias is None else bias.clone()
    source = Source(head, *own, weight.requires_grad)
    head.sources.add(source)
    return _Logits.apply(source, hidden.shape[:-1], *own)


class _Logits(torch.autograd.Function):
    """Its backward has work only if the logits' own gradient was made."""

    @staticmethod
    def forward(ctx: Any, source: Source, leading: torch.Size, *_: Any) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.source, hidden = source, source.hidden
        rows = torch.arange(len(hidden), device=hidden.device).view(*leading, 1)
        shape = *leading, len(source.weight)
        meta = torch.empty(shape, dtype=hidden.dtype, device="meta")
        wide = Wide(Product(source, rows), len(leading), meta)
        call = _Call(_whole_logits, (source, shape), {})
        return _new(_Recipe(call, wide, [source], True), hidden.is_inference())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        source = ctx.source
        if not retains_graph():
            ctx.source = None
        if gradient is None:
            return (None,) * 5
        if source is None:
            raise RuntimeError(SECOND_BACKWARD)
        rows, needs = gradient.reshape(len(source.hidden), -1), ctx.needs_input_grad[2:]
        return (
            *(None, None),
            rows @ source.weight.to(rows.dtype) if needs[0] else None,
            rows.t() @ source.hidden if needs[1] else None,
            rows.sum(0) if needs[2] else None,
        )


def _whole_logits(source: Source, shape: tuple[int, ...]) -> Tensor:
    dtype = source.hidden.dtype
    bias = None if source.bias is None else source.bias.to(dtype)
    return F.linear(source.hidden, source.weight.to(dtype), bias).view(shape)


def _new(recipe: _Recipe, is_inference: bool) -> Deferred:
    meta, device = recipe.wide.meta, recipe.sources[0].hidden.device
    with torch.inference_mode(is_inference):
        tensor = Tensor._make_wrapper_subclass(  # type: ignore[attr-defined]
            *(Deferred, meta.shape, meta.stride(), meta.storage_offset()),
            dtype=meta.dtype,
            device=device,
        )
    # C++ code that bypasses the dispatcher gets an error, and not a null pointer.
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    tensor._recipe = recipe
    for source in recipe.sources:
        source.living.add(recipe)
    return tensor


def _deferred_result(op: Any, args: Any, kwargs: Any) -> Any:
    tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
    lazy = [each for each in tensors if isinstance(each, Deferred)]
    real = [each for each in tensors if not isinstance(each, Deferred)]
    is_recorded = torch.is_grad_enabled()
    if any(each._recipe.values is not None for each in lazy) or any(
        type(each) not in (Tensor, torch.nn.Parameter)
        or each.layout != torch.strided
        or (each.requires_grad and is_recorded)
        for each in real
    ):
        return None

    def operand(tensor: Deferred) -> Wide:
        wide = tensor._recipe.wide
        if tensor.requires_grad and is_recorded:
            return wide
        return wide._replace(expression=without_gradient(wide.expression))

    # Later writes to a real operand must not reach the result.
    args = tree_map_only(
        Tensor, lambda t: t if type(t) is Deferred else t.clone(), args
    )
    if (made := extended(op, tree_map_only(Deferred, operand, args), kwargs)) is None:
        return None
    calls = tree_map_only(Deferred, lambda each: each._recipe.call, args)
    sources = list(dict.fromkeys(s for each in lazy for s in each._recipe.sources))
    is_tracked = is_recorded and op is not torch.ops.aten.detach.default
    is_tracked &= all(t._recipe.is_tracked for t in lazy if t.requires_grad)
    is_tracked &= any(each.requires_grad for each in lazy)
    is_inference = (
        lazy[0].is_inference() if op.is_view else torch.is_inference_mode_enabled()
    )

    def new(wide: Wide, piece: int | None = None) -> Deferred:
        call = _Call(op, calls, kwargs, piece)
        return _new(_Recipe(call, wide, sources, is_tracked), is_inference)

    if isinstance(made, Wide):
        return new(made)
    return [new(wide, piece) for piece, wide in enumerate(made)]


def _subject_or_self(tensor: Deferred) -> Any:
    recipe = tensor._recipe
    is_trained = tensor.requires_grad and torch.is_grad_enabled()
    if recipe.values is not None or not tensor.numel():
        return tensor
    is_watched = any(source.is_watched for source in recipe.sources)
    if is_trained and (is_watched or not recipe.is_tracked):
        return tensor
    expression, axis, _ = recipe.wide
    expression = expression if is_trained else without_gradient(expression)
    return Subject(tensor, expression, axis, functools.partial(_run, [recipe.call]))


def make_values(sources: list[Source], reader: object) -> None:
    """All living relatives are made together, so that views share their memory."""
    family = {}
    for source in sources:
        for recipe in source.living:
            family[recipe] = recipe.call
            sources += (each for each in recipe.sources if each not in sources)
    for recipe, values in zip(family, _run(family.values())):
        recipe.values, recipe.call, recipe.wide = values, None, None
        recipe.sources = []
    for source in sources:
        source.living.clear()
        source.head.read_by = str(reader)


def _values_of(tensor: Deferred, reader: object) -> Tensor:
    if tensor._recipe.values is None:
        make_values(list(tensor._recipe.sources), reader)
    assert tensor._recipe.values is not None
    return tensor._recipe.values


def _run(calls: Iterable[_Call]) -> list[Tensor]:
    known: dict[_Call, Tensor] = {}
    with torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast():
        return [call.run(known) for call in calls]


def _watch(func: Any, args: Any, kwargs: Any) -> None:
    if func is Tensor.register_hook:
        # FSDP's hooks only mark a moment of the backward, and pass on what they get.
        owner = getattr(getattr(args[1], "func", args[1]), "__module__", None) or ""
        if owner.startswith("torch.distributed."):
            return
    for each in tree_leaves((args, kwargs)):
        if isinstance(each, Deferred):
            for source in each._recipe.sources:
                source.is_watched = True


def _name_of(func: Any) -> str:
    """A property's getter is named for its property."""
    name = getattr(func, "__name__", "")
    if name != "__get__":
        return name
    owner = func.__self__
    return getattr(getattr(owner, "fget", owner), "__name__", "")

"""A tensor whose values are made only when something reads them.

It defers beneath autograd, which records every op on it as it would on real logits. So
an op that is not understood just makes the values, and all then goes on as in eager.
"""

import functools
import os
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from ..._runtime.engine import retains_graph
from ..._state import state
from ..._ways.hook_stack import is_in_a_checkpoint, is_run_again
from .expression import has_changed, Product, Source, without_gradient
from .few_classes import on_a_few_classes
from .history import Call, now, replayed
from .recipes import make_values, Memory, Recipe
from .reductions import REDUCTIONS
from .row_rules import (
    classes_mask,
    extended,
    functional_of,
    Trained,
    Wide,
)
from .safe_calls import name_of, needs_no_values
from .tiles import SECOND_BACKWARD, Subject


_WATCHES = (Tensor.register_hook, Tensor.retain_grad, torch.autograd.grad)
_LIBRARIES = tuple(
    os.path.dirname(each) + os.sep
    for each in (torch.__file__, os.path.dirname(os.path.dirname(__file__)))
)
_COMBINATIONS: dict[Any, Any] = {
    **dict.fromkeys((torch.logsumexp, Tensor.logsumexp), torch.logaddexp),
    **dict.fromkeys((torch.sum, Tensor.sum), torch.add),
}
_MOST_SOURCES, _MOST_OPS = 8, 256
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class Deferred(Tensor):
    _recipe: Recipe

    def as_subclass(self, cls: Any) -> Any:
        """PyTorch would wrap it without asking ``__torch_function__``."""
        return _Values.apply(self, "as_subclass").as_subclass(cls)

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if is_in_a_checkpoint() or getattr(state.run.get(), "checkpoint", None):
                args, kwargs = tree_map_only(
                    Deferred, _for_a_checkpoint, (args, kwargs), _is_size
                )
            if not needs_no_values(func):
                return _on_values(func, args, kwargs)
            if func in _WATCHES or kwargs.get("inputs") is not None:
                _watch(func, args, kwargs)
            is_a_fill = func is Tensor.__setitem__ and type(args[2]) in (int, float)
            if is_a_fill and (mask := classes_mask(*args[:2])) is not None:
                args[0].masked_fill_(mask, args[2])
                return None
            picked = functools.partial(on_a_few_classes, Deferred, _subject_or_self)
            for rule in (_across_a_stack, picked, _reduced):
                if (result := rule(func, args, kwargs)) is not None:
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
        defer = _deferred_write if op._schema.is_mutable else _deferred_result
        if (result := defer(op, args, kwargs)) is not None:
            return result
        given = tree_map_only(Deferred, lambda t: _values_of(t, op), (args, kwargs))
        result = op(*given[0], **given[1])
        if torch.Tag.inplace_view in op.tags and isinstance(args[0], Deferred):
            return return_and_correct_aliasing(op, args, kwargs, args[0])
        return result


def deferred_linear(
    head: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, shares: bool
) -> Tensor:
    """Return ``F.linear`` of these, deferred. ``hidden`` has the result's dtype."""
    rows = hidden.clone(memory_format=torch.contiguous_format).flatten(0, -2)
    own = (
        rows,
        head.snapshots.take(weight, shares),
        None if bias is None else bias.clone(),
    )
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
        call = Call(now(), _whole_logits, (source, shape), {})
        # The script may yet ask for the gradient of logits that came with none.
        is_tracked = any(ctx.needs_input_grad)
        return _new(Recipe(call, wide, [source], is_tracked), hidden.is_inference())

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


class _Values(torch.autograd.Function):
    """Returns a deferred tensor's values, as a plain tensor."""

    @staticmethod
    def forward(ctx: Any, tensor: Deferred, reader: str) -> Tensor:
        return _values_of(tensor, reader).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _on_values(func: Any, args: Any, kwargs: Any) -> Any:
    """Call something that may reach the memory without an op."""
    originals = {}

    def plain(tensor: Deferred) -> Tensor:
        if tensor.is_leaf:
            values = _values_of(tensor, name_of(func)).detach()
            values.requires_grad_(tensor.requires_grad)
        else:
            with torch.enable_grad():
                values = _Values.apply(tensor, name_of(func))
        originals[id(values)] = tensor
        return values

    args, kwargs = tree_map_only(Deferred, plain, (args, kwargs), _is_size)
    result = func(*args, **kwargs)
    return originals.get(id(result), result)


def _is_size(item: Any) -> bool:
    """A pytree would turn it into a tuple, which ``new()`` takes for data."""
    return type(item) is torch.Size


def assign_data(
    stock: Callable[[Tensor, Any], None], tensor: Tensor, data: Any
) -> None:
    """Stands for ``tensor.data = data``, which copies a tensor without any op."""
    if isinstance(data, Deferred):
        data = _values_of(data, "an assignment to data")
    if not (isinstance(tensor, Deferred) and isinstance(data, Tensor)):
        return stock(tensor, data)
    _values_of(tensor, "an assignment to data")
    recipe = replace(tensor._recipe, values=data.detach(), memory=Memory())
    with torch._C.DisableTorchFunctionSubclass():
        stock(tensor, _wrapper(data, data.device))
    tensor._recipe = recipe


def _wrapper(like: Tensor, device: torch.device) -> Deferred:
    tensor = Tensor._make_wrapper_subclass(  # type: ignore[attr-defined]
        *(Deferred, like.shape, like.stride(), like.storage_offset()),
        dtype=like.dtype,
        device=device,
    )
    # C++ code that bypasses the dispatcher gets an error, and not a null pointer.
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def _whole_logits(source: Source, shape: tuple[int, ...]) -> Tensor:
    dtype = source.hidden.dtype
    bias = None if source.bias is None else source.bias.to(dtype)
    return F.linear(source.hidden, source.weight.to(dtype), bias).view(shape)


def _new(recipe: Recipe, is_inference: bool) -> Deferred:
    with torch.inference_mode(is_inference):
        tensor = _wrapper(recipe.wide.meta, recipe.sources[0].hidden.device)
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
        type(each) not in (Tensor, torch.nn.Parameter) or each.layout != torch.strided
        for each in real
    ):
        return None

    sources = list(dict.fromkeys(s for each in lazy for s in each._recipe.sources))
    # A running total would hold every head's call, and every op, that went into it.
    if len(sources) > _MOST_SOURCES or any(each.ops > _MOST_OPS for each in sources):
        return None
    # With no backward to come, a copy of so large an operand costs what tiles spare.
    if not is_recorded and any(
        each.numel() >= lazy[0].numel() > 1 and each.is_floating_point()
        for each in real
    ):
        return None

    def operand(tensor: Deferred) -> Wide:
        wide = tensor._recipe.wide
        if tensor.requires_grad and is_recorded:
            return wide
        return wide._replace(expression=without_gradient(wide.expression))

    # Later writes to a real operand must not reach the result.
    copies = {id(each): each.clone() for each in real}
    trained = [each for each in real if each.requires_grad and is_recorded]

    def given(tensor: Tensor) -> Any:
        if isinstance(tensor, Deferred):
            return operand(tensor)
        is_trained = any(tensor is each for each in trained)
        return Trained(copies[id(tensor)], tensor) if is_trained else copies[id(tensor)]

    def called(tensor: Tensor) -> Any:
        is_lazy = isinstance(tensor, Deferred)
        return tensor._recipe.call if is_lazy else copies[id(tensor)]  # type: ignore[attr-defined]

    if (made := extended(op, tree_map_only(Tensor, given, args), kwargs)) is None:
        return None
    calls = tree_map_only(Tensor, called, args)
    time = now()
    for source in sources:
        source.ops += 1
    is_tracked = is_recorded and op is not torch.ops.aten.detach.default
    is_tracked &= all(_is_tracked(t) for t in lazy if t.requires_grad)
    is_tracked &= any(each.requires_grad for each in tensors)
    is_stack = op is torch.ops.aten.stack.default
    is_stale = is_stack or any(each._recipe.is_stale for each in lazy)
    is_alias = op.is_view or op is torch.ops.aten._unsafe_view.default
    is_inference = (
        lazy[0].is_inference() if op.is_view else torch.is_inference_mode_enabled()
    )

    def new(wide: Wide, piece: int | None = None) -> Deferred:
        call = Call(time, op, calls, kwargs, piece)
        memory = lazy[0]._recipe.memory if is_alias else Memory()
        recipe = Recipe(call, wide, sources, is_tracked, memory, is_stale)
        if is_stack and (is_recorded or not any(t.requires_grad for t in lazy)):
            recipe.stack = [(t, t._recipe.call) for t in lazy], [*args, 0][1], call
        return _new(recipe, is_inference)

    if isinstance(made, Wide):
        result = new(made)
        is_kept_whole = is_alias or is_tracked or not result._recipe.is_small
        return result if is_kept_whole else result._recipe.by_tiles()
    return [new(wide, piece) for piece, wide in enumerate(made)]


def _deferred_write(op: Any, args: Any, kwargs: Any) -> Tensor | None:
    """Record an in-place op. The tensor's other views can then no longer be tiled."""
    target, functional = args[0], functional_of(op)
    if not (isinstance(target, Deferred) and functional):
        return None
    # A small result is computed at once, and is then no record of a write.
    if not isinstance(made := _deferred_result(functional, args, kwargs), Deferred):
        return None
    if (made.shape, made.dtype) != (target.shape, target.dtype):
        return None
    own, new = target._recipe, made._recipe
    own.memory.writes += 1
    write = Call(new.call.time, op, new.call.args, kwargs)
    for each in [r for r in own.sources[0].living if r.memory is own.memory]:
        each.call, each.sources, each.is_stale = (
            each.call.after(write),
            new.sources,
            True,
        )
        for source in new.sources:
            source.living.add(each)
    own.wide = new.wide._replace(meta=own.wide.meta)
    own.is_tracked, own.is_stale = new.is_tracked, new.is_stale
    return target


def _reduced(func: Any, args: Any, kwargs: Any) -> Any:
    if (reduce := REDUCTIONS.get(func)) is None:
        return None
    return reduce(func, *tree_map_only(Deferred, _subject_or_self, (args, kwargs)))


def _across_a_stack(func: Any, args: Any, kwargs: Any) -> Tensor | None:
    """Defer a reduction over stacked logits, as an element-wise op on them."""
    combine = _COMBINATIONS.get(func)
    if not (
        combine and args and isinstance(args[0], Deferred) and args[0]._recipe.stack
    ):
        return None
    recipe, rank = args[0]._recipe, args[0].dim()
    parts, dim, call = recipe.stack
    given = [*args[1:], *kwargs.values()]
    is_across = given in ([dim % rank], [dim % rank - rank]) and kwargs.keys() <= {
        "dim"
    }
    is_unchanged = all(t._recipe.call is own for t, own in [*parts, (args[0], call)])
    if not (is_across and is_unchanged and len(parts) > 1):
        return None
    if any(source.is_watched for source in recipe.sources):
        return None
    return functools.reduce(combine, (tensor for tensor, _ in parts))


def _for_a_checkpoint(tensor: Deferred) -> Tensor:
    """Its second run must save the same, even if the logits have been read since."""
    recipe = tensor._recipe
    if not is_run_again():
        recipe.is_in_a_checkpoint = recipe.values is None
    elif recipe.earlier is not None:
        return _new(replace(recipe.earlier), False).requires_grad_(tensor.requires_grad)
    return tensor


def _is_tracked(tensor: Deferred) -> bool:
    """A custom Function that marks it dirty changes its history, and runs no op."""
    recipe = tensor._recipe
    return recipe.is_tracked and tensor._version <= recipe.memory.writes


def _subject_or_self(tensor: Deferred) -> Any:
    recipe = tensor._recipe
    is_trained = tensor.requires_grad and torch.is_grad_enabled()
    if recipe.values is not None or recipe.is_stale or not tensor.numel():
        return tensor
    if recipe.wide.is_one_class:
        return tensor
    is_watched = any(source.is_watched for source in recipe.sources)
    expression, axis, _ = recipe.wide
    if is_trained and (
        is_watched or not _is_tracked(tensor) or has_changed(expression)
    ):
        return tensor
    expression = expression if is_trained else without_gradient(expression)
    return Subject(tensor, expression, axis, functools.partial(replayed, [recipe.call]))


def _values_of(tensor: Deferred, reader: object) -> Tensor:
    if tensor._recipe.values is None:
        frames = reversed(traceback.extract_stack())
        own = (f for f in frames if not f.filename.startswith(_LIBRARIES))
        where = "".join(f" at {f.filename}:{f.lineno}" for f in [*own][:1])
        make_values(list(tensor._recipe.sources), f"{reader}{where}")
    assert tensor._recipe.values is not None
    return tensor._recipe.values


def _watch(func: Any, args: Any, kwargs: Any) -> None:
    if func is Tensor.register_hook:
        # FSDP's hooks only mark a moment of the backward, and pass on what they get.
        owner = getattr(getattr(args[1], "func", args[1]), "__module__", None) or ""
        if owner.startswith("torch.distributed."):
            return
    for each in tree_leaves((args, kwargs)):
        if isinstance(each, Deferred):
            recipe = each._recipe
            for interest in (*recipe.interests, *(s.interest for s in recipe.sources)):
                interest.is_shown = True

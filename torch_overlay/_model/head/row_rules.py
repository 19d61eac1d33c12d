"""Which of PyTorch's ops can be added to an expression, and how."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..._graphs.rewrites.layouts import POINTWISE_LOSSES
from .expression import Apply, Expression, Operand, parts_of, Product, with_rows_moved


_ATEN = torch.ops.aten
_ALIASES = (_ATEN.alias, _ATEN.detach, _ATEN.clone)
_ELEMENT_WISE = (_ATEN._to_copy, _ATEN.where, _ATEN.masked_fill, _ATEN.xlogy)
_ALONG_CLASSES = (_ATEN._softmax, _ATEN._log_softmax)
_VIEWS = (_ATEN.view, _ATEN._unsafe_view)
_PERMUTATIONS = (_ATEN.permute, _ATEN.transpose, _ATEN.t)
_PICKS = (_ATEN.slice, _ATEN.select, _ATEN.index_select, _ATEN.squeeze, _ATEN.unsqueeze)
_SPLITS = (_ATEN.split, _ATEN.split_with_sizes, _ATEN.unbind)


class Wide(NamedTuple):
    """A deferred tensor, as an op's operand or its result."""

    expression: Expression
    axis: int  # of the classes
    meta: Tensor  # has its sizes, strides and dtype

    @property
    def is_one_class(self) -> bool:
        """That was selected, so the tensor lacks the axis."""
        return self.axis == self.meta.dim()


class Trained(NamedTuple):
    """A real operand that needs a gradient."""

    copy: Tensor
    original: Tensor


def functional_of(op: Any) -> Any:
    """Return the op that returns what this one writes in place, or None."""
    name = op._schema.name.removeprefix("aten::")
    packet = getattr(_ATEN, name[:-1], None) if name.endswith("_") else None
    if torch.Tag.inplace_view in op.tags:
        return None
    return getattr(packet, op._overloadname, None)


def classes_mask(tensor: Any, index: Any) -> Tensor | None:
    """Return the classes that an index picks, if it picks them in every row."""
    if not _picks_in_every_row(tensor, index):
        return None
    mask = torch.zeros(tensor.shape[-1], dtype=torch.bool, device=tensor.device)
    mask[index[-1]] = True
    return mask


def classes_picked(func: Any, args: Any, kwargs: Any) -> Tensor | None:
    """Return the numbers of the classes that a call copies out of every row."""
    if kwargs or not args or not isinstance(tensor := args[0], Tensor):
        return None
    if func in (torch.index_select, Tensor.index_select) and len(args) == 3:
        is_plain = type(args[2]) is Tensor and args[2].device == tensor.device
        is_last = args[1] in (-1, tensor.dim() - 1) and is_plain and args[2].dim() == 1
        return args[2] if is_last and args[2].dtype is torch.int64 else None
    if func is not Tensor.__getitem__ or not _picks_in_every_row(tensor, args[1]):
        return None
    if type(last := args[1][-1]) not in (list, Tensor) or not len(last):
        return None
    return torch.arange(tensor.shape[-1], device=tensor.device)[last]


def _picks_in_every_row(tensor: Any, index: Any) -> bool:
    if not isinstance(index, tuple) or len(index) < 2 or type(index[-1]) is bool:
        return False
    *rows, last = index
    is_whole = all(
        each is ... or (type(each) is slice and each == slice(None)) for each in rows
    )
    has_gap = any(each is ... for each in rows)
    is_last = len(rows) <= tensor.dim() if has_gap else len(index) == tensor.dim()
    is_flat = isinstance(last, (int, slice)) or getattr(last, "ndim", None) == 1
    is_flat |= isinstance(last, list) and all(isinstance(n, int) for n in last)
    return is_whole and is_last and is_flat


def extended(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Return the op's ``Wide`` result, or a list of them, or None if it has none."""
    kind, first = op.overloadpacket, args[0]
    if op._schema.is_mutable or torch.Tag.nondeterministic_seeded in op.tags:
        return None
    if any(isinstance(each, (Tensor, Wide)) for each in kwargs.values()):
        return None
    if any(isinstance(e, Wide) and e.is_one_class for e in tree_leaves(args, _is_wide)):
        is_undone = kind is _ATEN.unsqueeze and args[1] in (-1, first.axis)
        return first._replace(meta=_on_meta(op, args, kwargs)) if is_undone else None
    if kind in _ALIASES:
        return first._replace(meta=_on_meta(op, args, kwargs))
    if kind in _ELEMENT_WISE or torch.Tag.pointwise in op.tags:
        return _element_wise(op, args, kwargs)
    if op._schema.name in POINTWISE_LOSSES:
        given = dict(zip((each.name for each in op._schema.arguments), args))
        return _element_wise(op, args, kwargs) if given.get("reduction") == 0 else None
    if kind is _ATEN.stack and all(isinstance(each, Wide) for each in first):
        return first[0]._replace(meta=op([each.meta for each in first], *args[1:]))
    if not isinstance(first, Wide) or any(
        isinstance(a, (Wide, Trained)) for a in args[1:]
    ):
        return None
    if kind in _ALONG_CLASSES and args[1] % first.meta.dim() == first.axis:
        step = Apply(op, [first.expression, 1, *args[2:]])
        dtype = torch.float32 if args[2] else first.meta.dtype  # half_to_float
        made = first.meta.new_empty(first.meta.shape, dtype=dtype)
        return Wide(step, first.axis, made)
    if kind in _PERMUTATIONS:
        marks = [1 + (dim == first.axis) for dim in range(first.meta.dim())]
        axis = op(torch.empty(marks, device="meta"), *args[1:]).shape.index(2)
        moved = with_rows_moved(first.expression, lambda leaf: op(leaf, *args[1:]))
        return Wide(moved, axis, _on_meta(op, args, kwargs))
    if first.axis != first.meta.dim() - 1:
        return None
    if kind in _VIEWS:
        return _viewed(first, _on_meta(op, args, kwargs))
    if kind is _ATEN.index:
        return _indexed(first, args[1])
    return _picked(op, args, kwargs) if kind in (*_PICKS, *_SPLITS) else None


def operand_for(tensor: Tensor, shape: Sequence[int], axis: int) -> Operand:
    """Return a real tensor that broadcasts to ``shape``, apart from ``axis``."""
    if not tensor.dim():
        return Operand(tensor, False)
    full = tensor[(None,) * (len(shape) - tensor.dim())]
    if full.numel() == full.shape[axis]:
        return Operand(full.reshape(1, -1), False)
    return Operand(full.expand(*shape[:axis], -1, *shape[axis + 1 :]), True)


def _is_wide(item: Any) -> bool:
    return isinstance(item, Wide)


def _on_meta(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    def like(item: Any) -> Any:
        if isinstance(item, Wide):
            return item.meta
        if not isinstance(item, Tensor):
            return item
        sizes = item.shape, item.stride()
        return torch.empty_strided(*sizes, dtype=item.dtype, device="meta")

    return op(*map(like, args), **{k: v for k, v in kwargs.items() if k != "device"})


def _element_wise(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Wide | None:
    trained = {
        id(each.copy): each.original for each in args if isinstance(each, Trained)
    }
    args = [each.copy if isinstance(each, Trained) else each for each in args]
    wides = [each for each in args if isinstance(each, Wide)]
    expression, axis, meta = wides[0]
    device = next(p.rows for p in parts_of(expression) if isinstance(p, Product)).device
    reals = [each for each in args if isinstance(each, Tensor)]
    if torch.device(kwargs.get("device") or device) != device or any(
        each.device != device and each.dim() for each in reals
    ):
        return None
    made = _on_meta(op, args, kwargs)
    if not isinstance(made, Tensor) or made.is_complex():
        return None
    if any((w.axis, w.meta.shape) != (axis, made.shape) for w in wides):
        return None

    def part(item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item.expression if isinstance(item, Wide) else item
        operand, original = operand_for(item, meta.shape, axis), trained.get(id(item))
        if original is None:
            return operand
        return replace(operand, original=original, version=original._version)

    parts = list(map(part, args))
    # Only a tensor that all rows share gets its gradient from the tiles.
    operands = (each for each in parts if isinstance(each, Operand))
    if any(
        o.original is not None and (o.is_tiled or o.tensor.device != device)
        for o in operands
    ):
        return None
    layout = {k: v for k, v in kwargs.items() if k != "memory_format"}
    return Wide(Apply(op, parts, layout), axis, made)


def _viewed(wide: Wide, made: Tensor) -> Wide | None:
    if made.dtype != wide.meta.dtype or made.shape[-1:] != wide.meta.shape[-1:]:
        return None
    leading = made.shape[:-1]
    return _moved(wide, lambda leaf: leaf.reshape(*leading, leaf.shape[-1]), made)


def _indexed(wide: Wide, indices: Sequence[Any]) -> Wide | None:
    given = [each for each in indices if each is not None]
    if any(isinstance(each, Wide) for each in given):
        return None
    masks = (
        each.dim() - 1 for each in given if each.dtype in (torch.bool, torch.uint8)
    )
    if len(indices) + sum(masks) > wide.axis:
        return None
    moved = with_rows_moved(wide.expression, lambda t: _ATEN.index.Tensor(t, indices))
    rows = next(part.rows for part in parts_of(moved) if isinstance(part, Product))
    shape = *rows.shape[:-1], wide.meta.shape[-1]
    return Wide(moved, len(shape) - 1, wide.meta.new_empty(shape))


def _picked(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    wide, names = args[0], [each.name for each in op._schema.arguments]
    if "dim" not in names:
        return None
    dim = {**dict(zip(names, args)), **kwargs}.get("dim", 0)
    if not isinstance(dim, int):
        return None
    made = _on_meta(op, args, kwargs)
    rank = wide.meta.dim() + (op.overloadpacket is _ATEN.unsqueeze)
    if dim % rank == rank - 1:
        if op.overloadpacket is _ATEN.select and rank > 1:
            first = args[2] % wide.meta.shape[-1]
            column = Apply(_ATEN.slice.Tensor, [wide.expression, 1, first, first + 1])
            return Wide(column, wide.axis, made)
        if op.overloadpacket is not _ATEN.slice:
            return None
        return Wide(Apply(op, [wide.expression, 1, *args[2:]]), wide.axis, made)

    def move(leaf: Tensor) -> Any:
        return op(leaf, *args[1:], **kwargs)

    if isinstance(made, Tensor):
        return _moved(wide, move, made)
    pieces = functools.cache(move)
    return [
        _moved(wide, lambda leaf, i=i: pieces(leaf)[i], each)  # type: ignore[misc]
        for i, each in enumerate(made)
    ]


def _moved(wide: Wide, move: Callable[[Tensor], Tensor], made: Tensor) -> Wide:
    return Wide(with_rows_moved(wide.expression, move), made.dim() - 1, made)

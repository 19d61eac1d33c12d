"""The functions that turn deferred logits into something narrow, a tile at a time.

Each rule is given the call, with a ``Subject`` for every deferred tensor that allows
tiles. It returns None for a call that it does not cover, bad ones included, which
PyTorch then runs or refuses itself.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .expression import Apply, Expression, Operand, without_gradient
from .row_rules import operand_for
from .tiles import in_tiles, Subject, Total


_ALONG_A_DIMENSION = {
    ("dim", "keepdim"): "sum mean logsumexp amax amin max min argmax argmin any all",
    ("k", "dim", "largest", "sorted"): "topk",
    ("dim", "index"): "gather",
    ("indices", "dim"): "take_along_dim",
}
_SAME_BY_ROWS = {"max": "amax", "min": "amin", "any": "any", "all": "all"}


def _along_classes(name: str, parameters: Sequence[str]) -> Callable[..., Any]:
    def rule(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not args or not isinstance(subject := args[0], Subject):
            return None
        given = dict(zip(parameters, args[1:])) | kwargs
        if len(args) > len(parameters) + 1 or given.keys() - {*parameters, "dtype"}:
            return None
        shape, axis = subject.tensor.shape, subject.axis
        dim = given.pop("dim", -1 if name == "topk" else None)
        if dim is None and name in ("sum", "mean") and not given:
            return _total(subject, name)
        # With tied extremes, reducing by rows would split the gradient differently.
        if dim is None and name in _SAME_BY_ROWS and not (given or subject.is_trained):
            rows = {"name": _SAME_BY_ROWS[name]}
            return func(
                *in_tiles(subject, Apply(_on_a_tile, [subject.expression], rows))
            )
        dim = dim[0] if isinstance(dim, (list, tuple)) and len(dim) == 1 else dim
        if type(dim) is not int or dim not in (axis, axis - len(shape)):
            return None
        keeps = given.pop("keepdim", "keepdim" not in parameters)
        given |= {"keepdim": True} if "keepdim" in parameters else {}
        operands: list[Any] = [subject.expression]
        for index in (given.pop(n) for n in ("index", "indices") if n in given):
            if not _is_plain(index) or _others(index.shape, axis) != subject.leading:
                return None
            operands.append(Operand(index.clone(), True))
        keywords = {"name": name, **given, **_autocast(subject)}
        if name.startswith("arg"):
            operands[0] = without_gradient(subject.expression)
        results = in_tiles(subject, Apply(_on_a_tile, operands, keywords))
        parts = [each.view(*subject.leading, -1).movedim(-1, axis) for each in results]
        parts = [(each if keeps else each.squeeze(axis)).contiguous() for each in parts]
        if len(parts) == 1:
            return parts[0]
        return getattr(torch.return_types, name)(parts)

    return rule


def _total(subject: Subject, name: str) -> Tensor | None:
    dtype = subject.tensor.dtype
    if not dtype.is_floating_point:
        return None
    count = subject.tensor.numel() if name == "mean" else 1
    wide = torch.promote_types(dtype, torch.float32)
    rows = Apply(_on_a_tile, [subject.expression], {"name": "sum", "dtype": wide})
    divisor = torch.full((), count, dtype=wide, device=subject.tensor.device)
    (total,) = in_tiles(subject, rows, Total(divisor, divisor > 0))
    with torch.autocast(divisor.device.type, **_autocast(subject)["autocast"]):
        return total.to(getattr(torch, name)(total.to(dtype)).dtype)


def _likelihood(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    given = _bound(func, args, kwargs)
    subject, target, weight = (given.pop(n) for n in ("input", "target", "weight"))
    reduction, ignored = given.pop("reduction"), given["ignore_index"]
    if not isinstance(subject, Subject) or reduction not in ("none", "mean", "sum"):
        return None
    shape = subject.tensor.shape
    if subject.axis != 1 or any(given.pop(n) is not None for n in _LEGACY):
        return None
    if weight is not None and not (_is_plain(weight) and weight.shape == shape[1:2]):
        return None
    if not _is_plain(target) or target.device != subject.tensor.device:
        return None
    if target.shape == subject.leading and target.dtype == torch.int64:
        labels, counted = target.clone().unsqueeze(1), target != ignored
        count = counted if weight is None else weight[target * counted] * counted
        count, has_rows = count.sum(), counted.any()
    elif (
        target.shape == shape and target.is_floating_point() and func is not F.nll_loss
    ):
        labels = target.clone()
        count = torch.full((), math.prod(subject.leading), device=target.device)
        has_rows = count > 0
    else:
        return None
    operands: list[Expression | None] = [subject.expression, Operand(labels, True)]
    operands.append(None if weight is None else operand_for(weight.clone(), [1], 0))
    keywords = {"name": func.__name__, **given, **_autocast(subject)}
    rows = Apply(_loss_of_a_tile, operands, keywords)
    if reduction == "none":
        return in_tiles(subject, rows)[0].view(subject.leading)
    divisor = count if reduction == "mean" else torch.ones_like(count)
    return in_tiles(
        subject, rows, Total(divisor, has_rows, not labels.is_floating_point())
    )[0]


def _pointwise_loss(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """Its terms are element-wise, so only their total needs a rule."""
    given = _bound(func, args, kwargs)
    reduction = given.pop("reduction")
    is_legacy = any(given.get(name) is not None for name in _LEGACY)
    # A divergence warns of a mean, and weights may change its divisor.
    is_plain = func is not F.kl_div and given.get("weight") is None
    totals: dict[str, Any] = {"sum": torch.sum, "mean": is_plain and torch.mean}
    totals["batchmean"] = func is F.kl_div and torch.sum
    if not (reduce := totals.get(reduction)) or is_legacy:
        return None
    given = {k: v.tensor if isinstance(v, Subject) else v for k, v in given.items()}
    terms = func(**given, reduction="none")
    total = type(terms).__torch_function__(reduce, (type(terms),), (terms,))
    return total / len(given["input"]) if reduction == "batchmean" else total


def _on_a_tile(
    tile: Tensor, *index: Tensor, name: str, autocast: Any = None, **options: Any
) -> Any:
    options |= {"index" if name == "gather" else "indices": each for each in index}
    with torch.autocast(tile.device.type, **autocast or {"enabled": False}):
        return getattr(torch, name)(tile, dim=1, **options)


def _loss_of_a_tile(
    tile: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    name: str,
    autocast: dict[str, Any],
    **options: Any,
) -> Tensor:
    labels = labels if labels.is_floating_point() else labels.squeeze(1)
    weight = None if weight is None else weight.squeeze(0)
    with torch.autocast(tile.device.type, **autocast):
        return getattr(F, name)(tile, labels, weight, reduction="none", **options)


def _autocast(subject: Subject) -> dict[str, Any]:
    """Return the autocast state, to restore when the backward reruns a tile."""
    kind = subject.tensor.device.type
    if not torch.is_autocast_enabled(kind):
        return {"autocast": {"enabled": False}}
    return {"autocast": {"dtype": torch.get_autocast_dtype(kind)}}


def _bound(func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    bound = inspect.signature(func).bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


def _is_plain(item: Any) -> bool:
    return type(item) in (Tensor, torch.nn.Parameter) and not item.requires_grad


def _others(shape: Sequence[int], axis: int) -> tuple[int, ...]:
    return *shape[:axis], *shape[axis + 1 :]


_LEGACY = ("size_average", "reduce")
REDUCTIONS: dict[Any, Callable[..., Any]] = {
    F.cross_entropy: _likelihood,
    F.nll_loss: _likelihood,
    **dict.fromkeys(
        (F.kl_div, F.mse_loss, F.l1_loss, F.smooth_l1_loss), _pointwise_loss
    ),
    **dict.fromkeys(
        (F.huber_loss, F.binary_cross_entropy_with_logits), _pointwise_loss
    ),
    **{
        getattr(owner, name): _along_classes(name, parameters)
        for parameters, names in _ALONG_A_DIMENSION.items()
        for name in names.split()
        for owner in (torch, Tensor)
    },
}

"""Telling when a call of ``nn.Linear`` is one op, which a tape records more quickly."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn, Tensor
from torch._C import _is_any_autocast_enabled, _len_torch_function_stack
from torch.nn.modules import module as global_hooks


_FORWARD, _LINEAR = nn.Linear.forward, torch._C._nn.linear
_PLAIN = (nn.Parameter, Tensor)


def operands_of(layer: nn.Module, args: Any, kwargs: Any) -> tuple[Any, ...] | None:
    """Return None if anything else would run, such as a hook, a cast or a copy."""
    own = layer.__dict__
    if kwargs or len(args) != 1 or "forward" in own or has_hooks(own):
        return None
    if has_global_hooks() or _is_any_autocast_enabled() or _len_torch_function_stack():
        return None
    if type(layer).forward is not _FORWARD or F.linear is not _LINEAR:
        return None
    x, weight, bias = args[0], *map(own["_parameters"].get, ("weight", "bias"))
    is_plain = (
        type(x) is Tensor and type(weight) in _PLAIN and "bias" in own["_parameters"]
    )
    is_plain = is_plain and (bias is None or type(bias) in _PLAIN)
    is_dense = is_plain and x.layout is torch.strided and x.is_contiguous()
    return (x, weight, bias) if is_dense else None


def has_hooks(attributes: dict[str, Any]) -> bool:
    """It takes a module's ``__dict__``, which is quicker than its attributes."""
    return bool(
        attributes["_forward_hooks"]
        or attributes["_forward_pre_hooks"]
        or attributes["_backward_hooks"]
        or attributes["_backward_pre_hooks"]
    )


def hooked_within(module: nn.Module) -> Iterator[dict[str, Any]]:
    """Yield the ``__dict__`` of each inner module that has hooks."""
    pending: list[Any] = list(module._modules.values())
    for each in pending:
        if each is not None:
            if has_hooks(own := each.__dict__):
                yield own
            if children := own["_modules"]:
                pending += children.values()


def has_global_hooks() -> bool:
    return bool(
        global_hooks._global_forward_hooks
        or global_hooks._global_forward_pre_hooks
        or global_hooks._global_backward_hooks
        or global_hooks._global_backward_pre_hooks
    )

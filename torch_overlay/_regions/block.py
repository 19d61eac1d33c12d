"""Running one call of a block: compiled if that works, and otherwise eagerly."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn, Tensor
from torch.nn.modules import module as global_hooks
from torch.utils._pytree import tree_leaves

from .._state import state
from .._step.training import Training
from .compiled import CannotCompile, CompiledKind, why_dynamo_is_off
from .head.functional import without_products
from .own_checkpoints import switched_off
from .uncompiled import UncompiledKind


# Stands in ``state.block`` for a block that runs eagerly, and leaves its parts to us.
IN_PARTS = object()


class Kind:
    """What like blocks share."""

    def __init__(self, name: str, backend: str, training: Training) -> None:
        self.name, self.training = name, training
        self.compiled, self.uncompiled = (
            CompiledKind(name, backend),
            UncompiledKind(name),
        )
        self.has_compiled = False
        self.failure = ""


@dataclass(eq=False)
class Block:
    kind: Kind
    runs: int  # how many of its kind the model has
    # Gives the module's parts blocks of their own.
    divide: Callable[[nn.Module, int], None]
    is_whole_model: bool = False
    is_part: bool = False  # of a block, so it acts only while that runs in parts
    in_parts_because: str = ""

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        is_due = state.block.get() is IN_PARTS if self.is_part else True
        if not (is_due and _is_trained(module, args, kwargs)):
            return module.forward(*args, **kwargs)
        with switched_off(module, args, kwargs), without_products():
            if _has_hooks_inside(module):
                cause = "modules inside it have hooks, which must run once"
                return self._in_parts(module, args, kwargs, cause)
            kind = self.kind
            if not (failure := kind.failure or why_dynamo_is_off()):
                try:
                    with _running(self):
                        result = kind.compiled(module, *args, **kwargs)
                    kind.has_compiled, self.in_parts_because = True, ""
                    return result
                except CannotCompile as error:
                    failure = str(error)
            # If the fault is the script's, this raises it as eager does.
            if self.is_whole_model:
                result = self._in_parts(module, args, kwargs, failure)
            else:
                with _running(self):
                    result = kind.uncompiled(
                        kind.training, self.runs, module, args, kwargs
                    )
                state.warn_once(
                    f"{type(module).__name__} runs eagerly, and is checkpointed as "
                    f"memory_limit needs, since {failure}."
                )
            kind.failure = "" if why_dynamo_is_off() else failure
            return result

    def _in_parts(self, module: nn.Module, args: Any, kwargs: Any, cause: str) -> Any:
        """A checkpoint would run hooks twice, and save nothing around a whole model."""
        if not self.in_parts_because:
            self.divide(module, self.runs)
        with _running(IN_PARTS):
            result = module.forward(*args, **kwargs)
        self.in_parts_because = cause
        state.warn_once(
            f"{type(module).__name__} runs eagerly, since {cause}. Its parts are "
            "compiled, and what lies between them is never recomputed."
        )
        return result


@contextmanager
def _running(block: object) -> Iterator[None]:
    token = state.block.set(block)
    try:
        yield
    finally:
        state.block.reset(token)


def _is_trained(module: nn.Module, args: Any, kwargs: Any) -> bool:
    if not torch.is_grad_enabled():
        return False
    if args and isinstance(args[0], Tensor) and args[0].requires_grad:
        return not args[0].is_meta
    tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
    tensors += module.parameters()
    return any(each.requires_grad and not each.is_meta for each in tensors)


def _has_hooks_inside(module: nn.Module) -> bool:
    """Dynamo would trace them into a graph that all like blocks share, or miss them."""
    pending: list[Any] = list(module._modules.values())
    for each in pending:
        if each is None:
            continue
        if each._forward_hooks or each._forward_pre_hooks:
            return True
        if each._backward_hooks or each._backward_pre_hooks:
            return True
        pending += each._modules.values()
    return bool(pending) and bool(
        global_hooks._global_forward_hooks
        or global_hooks._global_forward_pre_hooks
        or global_hooks._global_backward_hooks
        or global_hooks._global_backward_pre_hooks
    )

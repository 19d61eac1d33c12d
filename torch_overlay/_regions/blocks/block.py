"""Running one call of a block: compiled if that works, and otherwise eagerly."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn, Tensor
from torch._C import _len_torch_function_stack
from torch.nn.modules import module as global_hooks
from torch.utils._pytree import tree_leaves

from ..._state import state
from ..._step.training import Training
from ..head.functional import without_products
from .compiled import CannotCompile, CompiledKind, why_dynamo_is_off
from .own_checkpoints import switched_off
from .uncompiled import UncompiledKind


# The value of ``state.block`` inside an eager block whose children are compiled.
IN_PARTS = object()


class Kind:
    """The compiled and the eager runner that all blocks of one kind share."""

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
    # a child of a block, compiled only while that block runs eagerly
    is_part: bool = False
    in_parts_because: str = ""

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        is_due = state.block.get() is IN_PARTS if self.is_part else True
        if not (is_due and _is_trained(module, args, kwargs)):
            return module.forward(*args, **kwargs)
        # These two contexts are the slowest part of a call, so they are skipped if
        # possible.
        if module.__dict__.get("gradient_checkpointing") or _len_torch_function_stack():
            with switched_off(module, args, kwargs), without_products():
                return self._train(module, args, kwargs)
        return self._train(module, args, kwargs)

    def _train(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if _has_hooks_inside(module):
            cause = "modules inside it have hooks, which must run once"
            return self._in_parts(module, args, kwargs, cause)
        kind = self.kind
        if not (failure := kind.failure or why_dynamo_is_off()):
            try:
                result = _run_as(self, kind.compiled, module, args, kwargs)
            except CannotCompile as error:
                failure = str(error)
            else:
                kind.has_compiled, self.in_parts_because = True, ""
                return result
        # If the fault is the script's, this raises it as eager does.
        if self.is_whole_model:
            result = self._in_parts(module, args, kwargs, failure)
        else:
            given = kind.training, self.runs, module, args, kwargs
            result = _run_as(self, kind.uncompiled, *given)
            state.warn_once(
                f"{type(module).__name__} runs eagerly, and is checkpointed as "
                f"memory_limit needs, since {failure}."
            )
        kind.failure = "" if why_dynamo_is_off() else failure
        return result

    def _in_parts(self, module: nn.Module, args: Any, kwargs: Any, cause: str) -> Any:
        """Run the module eagerly, and compile its children.

        Checkpointing it would run its inner hooks twice, and around a whole model would
        save no memory.
        """
        if not self.in_parts_because:
            self.divide(module, self.runs)
        result = _run_as(IN_PARTS, lambda: module.forward(*args, **kwargs))
        self.in_parts_because = cause
        state.warn_once(
            f"{type(module).__name__} runs eagerly, since {cause}. Its parts are "
            "compiled, and what lies between them is never recomputed."
        )
        return result


def _run_as(block: object, function: Callable[..., Any], *args: Any) -> Any:
    token = state.block.set(block)
    try:
        return function(*args)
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
    """Say whether a submodule has hooks, which a shared compiled graph cannot run."""
    pending: list[Any] = list(module._modules.values())
    for each in pending:
        if each is not None:
            own = each.__dict__  # quicker than a module's attributes
            if own["_forward_hooks"] or own["_forward_pre_hooks"]:
                return True
            if own["_backward_hooks"] or own["_backward_pre_hooks"]:
                return True
            if children := own["_modules"]:
                pending += children.values()
    return bool(pending) and bool(
        global_hooks._global_forward_hooks
        or global_hooks._global_forward_pre_hooks
        or global_hooks._global_backward_hooks
        or global_hooks._global_backward_pre_hooks
    )

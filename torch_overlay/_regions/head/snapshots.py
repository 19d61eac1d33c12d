"""Keeping a tensor's present values for logits that may be read much later."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from ..._step.gradients.accumulator import may_add
from ..._step.gradients.streams import is_on_the_default_stream


def snapshot(weight: Tensor, is_tied: bool) -> Tensor:
    """Return a copy that takes memory only once either of the two is written to."""
    return _Snapshot.apply(weight, is_tied)


def part_from_original(copy: Tensor) -> None:
    """Give the copy its own memory now, so that the original keeps its address."""
    copy.untyped_storage().data_ptr()


def _resize(reference: Any, size: int) -> Any:
    """FSDP frees a weight by resizing its storage, which breaks a copy-on-write one."""
    storage = reference()
    del vars(storage)["resize_"]
    storage.data_ptr()
    return storage.resize_(size)


class _Snapshot(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, is_tied: bool) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.is_tied = is_tied
        storage = weight.untyped_storage()
        # Copy-on-write takes a whole storage, which PyTorch's allocator must own.
        is_own = storage.resizable() and storage.nbytes() == weight.nbytes
        is_shared = weight.is_cpu and storage.is_shared()
        if is_own and not is_shared and is_on_the_default_stream(weight):
            vars(storage)["resize_"] = functools.partial(_resize, weakref.ref(storage))
            return weight._lazy_clone()
        return weight.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        """Add a tied head's gradient to ``grad`` now, so that it is held once."""
        receiver = ctx.next_functions[0][0]
        if gradient is None or not ctx.is_tied or not may_add(receiver, gradient):
            return gradient, None
        leaf = receiver.variable
        if leaf.grad is None and leaf.stride() == gradient.stride():
            leaf.grad = gradient
        else:
            receiver(gradient)
        return None, None

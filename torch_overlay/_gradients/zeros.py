"""Giving returned logits a gradient that takes no memory, so that autograd fills none.

The zero comes from a node behind the loss. Autograd adds any real gradient to it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import compiled_autograd

from .._runtime.callbacks import untraced


def with_free_zeros(
    outputs: Sequence[Any], node: Any, width: int, on_gradient: Callable[[], None]
) -> Sequence[Any]:
    """Return the node's outputs. ``on_gradient`` hears if the logits get a real one."""

    def is_own(output: Any) -> bool:
        return type(output) is Tensor and output.grad_fn is node

    logits = [t for t in outputs if is_own(t) and t.dim() > 1 and t.shape[-1] == width]
    if not logits:
        return outputs
    node.register_prehook(untraced(_check, [t.output_nr for t in logits], on_gradient))
    return [
        _Loss.apply(each, *logits) if is_own(each) and not each.dim() else each
        for each in outputs
    ]


def _check(
    positions: list[int], on_gradient: Callable[[], None], tangents: Sequence[Any]
) -> None:
    given = (tangents[position] for position in positions)
    is_real = any(each is not None and not each._is_zerotensor() for each in given)
    if is_real and not compiled_autograd.in_compiled_autograd_region:
        on_gradient()


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, loss: Tensor, *logits: Tensor) -> Tensor:
        context.layouts = [(each.shape, each.dtype, each.device) for each in logits]
        return loss.detach()

    @staticmethod
    @torch.compiler.disable
    def backward(context: Any, tangent: Tensor) -> tuple[Tensor, ...]:
        # A traced backward is compiled anew, and then reads its tangents' memory.
        is_traced = compiled_autograd.in_compiled_autograd_region
        make = torch.zeros if is_traced else torch._efficientzerotensor
        return tangent, *(make(s, dtype=t, device=d) for s, t, d in context.layouts)

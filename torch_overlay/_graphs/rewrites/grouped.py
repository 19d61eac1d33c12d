"""A grouped matmul that can be traced in any type, where PyTorch's needs bf16."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula


@torch.library.custom_op("torch_overlay::grouped_mm", mutates_args=())
def _grouped_mm(left: Tensor, right: Tensor, offs: Tensor) -> Tensor:
    """``offs`` ends each group of rows or, for two matrices, of the inner size."""
    made = left.new_zeros(_shape(left.shape, right.shape, offs.shape))
    ends = offs.tolist()
    for group, part in enumerate(map(slice, [0, *ends], ends)):
        if part.start < part.stop and right.dim() == 3:
            torch.mm(left[part], right[group], out=made[part])
        elif part.start < part.stop:
            torch.mm(left[:, part], right[part], out=made[group])
    return made


def _shape(left: Any, right: Any, offs: Any) -> list[int]:
    return [*([] if len(right) == 3 else offs), left[0], right[-1]]


@_grouped_mm.register_fake
def _result(left: Tensor, right: Tensor, offs: Tensor) -> Tensor:
    return left.new_empty(_shape(left.shape, right.shape, offs.shape))


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Only a forward over groups of rows is differentiated."""
    (left, right, offs), needs = ctx.saved_tensors, ctx.needs_input_grad
    return (
        GROUPED_MM(gradient, right.mT, offs) if needs[0] else None,
        GROUPED_MM(left.t(), gradient, offs) if needs[1] else None,
        None,
    )


_grouped_mm.register_autograd(_backward, setup_context=_save)
GROUPED_MM = torch.ops.torch_overlay.grouped_mm.default


@register_flop_formula(torch.ops.torch_overlay.grouped_mm)
def _flops(left: Any, right: Any, *_: Any, **__: Any) -> int:
    return 2 * left[0] * left[1] * right[-1]

"""Foreseeing that a first pass fits only if its blocks are compiled, or weights leave.

A compiled block can run in tiles, so it may need far less than an eager one.
"""

from collections.abc import Sequence

from torch import nn, Tensor

from ..._step.scheduler import Scheduler
from ..._ways.kind import Kind


# An unseen block is taken to need this many copies of its linear layers' operands.
_OPERAND_COPIES = 3
_NARROWING = 8
FEWEST_STREAMS = 4
_MOST_EXPERTS_OF_A_ROW = 8
# The backward of a norm in fp32 holds this many such copies of its input.
_FP32_COPIES = 7


def eager_cannot_fit(
    scheduler: Scheduler,
    kind: Kind,
    block: nn.Module,
    given: Sequence[Tensor],
) -> bool:
    """False too if a block's own inputs and results do not fit, since nothing does."""
    if (stream := stream_among(given)) is None:
        return False
    count = kind.count
    to_come = count - sum(call.kind is kind for call in scheduler.holdings.calls)
    room, inputs = scheduler.room(), max(to_come, 0) * stream.nbytes
    if room <= min(inputs, FEWEST_STREAMS * stream.nbytes):
        return False
    if kind.least_need:
        return room < inputs + kind.least_need
    # The first call may be eager if it fits alone. Its backward is the last, but a span
    # may run it again beside a few inputs.
    beside = FEWEST_STREAMS * stream.nbytes if room < inputs else 0
    return room < need_bound(block, stream, count) + beside


def stream_among(given: Sequence[Tensor]) -> Tensor | None:
    floats = (each for each in given if each.is_floating_point() and each.dim() > 1)
    stream = next(floats, None)
    return None if stream is None or stream.is_sparse or stream.is_nested else stream


def guessed_need(block: nn.Module, stream: Tensor, count: int) -> int:
    """Return that of an eager call, with the gradients of ``count`` such blocks."""
    # An adapter shares its operands with the layer beside it.
    layers = filter(None, map(_widths_of, block.modules()))
    widths = sum(
        sum(each) for each in layers if _NARROWING * min(each) > stream.shape[-1]
    )
    operands = stream.nbytes // max(stream.shape[-1], 1) * widths
    return _OPERAND_COPIES * operands + count * trained_bytes(block)


def need_bound(block: nn.Module, stream: Tensor, count: int = 1) -> int:
    """Return the guess, with rows that are routed to stacks of experts' weights."""
    stacks = (each.shape for each in block.parameters() if each.dim() == 3)
    widths = sum(min(n, _MOST_EXPERTS_OF_A_ROW) * (a + b) for n, a, b in stacks)
    routed = stream.nbytes // max(stream.shape[-1], 1) * widths
    return guessed_need(block, stream, count) + _OPERAND_COPIES * routed


def lone_need(stream: Tensor) -> int:
    return _FP32_COPIES * 4 * stream.numel()


def likely_need(block: nn.Module, given: Sequence[Tensor]) -> int:
    """The guess is a bound. Llama's blocks take half of it, with LoRA or without."""
    stream = stream_among(given)
    return 0 if stream is None else guessed_need(block, stream, 0) // 2


def _widths_of(module: nn.Module) -> tuple[int, ...]:
    """A quantized layer's weight is packed, so its shape says nothing."""
    if isinstance(module, nn.Linear):
        return module.in_features, module.out_features
    weight = module._parameters.get("weight")
    if weight is None or weight.dim() != 2 or isinstance(module, nn.Embedding):
        return ()
    return weight.shape


def trained_bytes(block: nn.Module) -> int:
    return sum(p.numel() * p.itemsize for p in block.parameters() if p.requires_grad)

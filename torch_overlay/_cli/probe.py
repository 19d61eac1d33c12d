"""Measuring a training step's real peak memory and recomputation.

This watches the allocator and the executed ops and knows nothing of the partitioner,
so it can judge any plan. Peak is the most bytes live during forward and backward, above
what was live before: activations, temporaries and gradients, but not weights.
Recomputation is the matmul, attention and convolution FLOPs beyond an eager step's,
over the forward's.
"""

import gc
import math
import os
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import nn, Tensor
from torch.profiler import profile, ProfilerActivity


class Step(NamedTuple):
    peak: int
    recomputed: float
    gradient_error: float


class Probe:
    """Compares steps with an eager step of ``model``, which returns a loss."""

    def __init__(self, model: nn.Module, batch: Sequence[Tensor]) -> None:
        self.model, self.batch = model, batch
        model.zero_grad()
        _, self.forward_flops = self._observe(lambda: model(*batch))
        _, self.eager_flops = self._observe(lambda: model(*batch).backward())
        self.expected = self._take_gradients()

    def measure(self, loss: Callable[..., Tensor]) -> Step:
        """Measure one step of ``loss``, after one to warm it up."""
        loss(*self.batch).backward()
        self.model.zero_grad()
        peak, flops = self._observe(lambda: loss(*self.batch).backward())
        error = (self._take_gradients() - self.expected).abs().max()
        recomputed = (flops - self.eager_flops) / max(self.forward_flops, 1)
        return Step(peak, recomputed, (error / self.expected.abs().max()).item())

    def _take_gradients(self) -> Tensor:
        gradients = [w.grad for w in self.model.parameters() if w.grad is not None]
        self.model.zero_grad()
        return torch.cat([gradient.flatten().cpu() for gradient in gradients])

    def _observe(self, work: Callable[[], object]) -> tuple[int, int]:
        return observe(work, self.batch[0].is_cuda)


def observe(work: Callable[[], object], on_cuda: bool = False) -> tuple[int, int]:
    """Return the peak of ``work`` above what was live before, and its FLOPs."""
    # Otherwise the profiler prints a line at each start and stop.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    gc.collect()
    if on_cuda:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    with profile(
        activities=[ProfilerActivity.CPU], profile_memory=True, record_shapes=True
    ) as profiler:
        work()
    events = profiler.profiler.kineto_results.events()  # type: ignore[union-attr]
    events.sort(key=lambda event: event.start_ns())
    flops = sum(map(_flops, events))
    if on_cuda:
        return torch.cuda.max_memory_allocated() - before, flops
    changes = (event.nbytes() for event in events if event.name() == "[memory]")
    return max(accumulate(changes, initial=0)), flops


_ATTENTION = {
    f"aten::_scaled_dot_product_{kind}"
    for kind in (
        "flash_attention_for_cpu",
        "flash_attention",
        "efficient_attention",
        "cudnn_attention",
    )
}


def _flops(event: Any) -> int:
    op = event.name()
    if op in ("aten::mm", "aten::bmm"):
        left, right, *_ = event.shapes()
        return 2 * math.prod(left) * right[-1]
    if op == "aten::addmm":
        _, left, right, *_ = event.shapes()
        return 2 * math.prod(left) * right[-1]
    if op in _ATTENTION:
        query, key, *_ = event.shapes()
        return 4 * math.prod(query) * key[-2]
    if op == "aten::convolution":
        image, weight, *_ = event.shapes()
        stride = event.concrete_inputs()[3]
        positions = math.prod(image[2:]) // math.prod(stride)
        return 2 * image[0] * positions * math.prod(weight)
    return 0

"""Measuring real peak memory, and the FLOPs of matmuls, attention and convolutions.

This watches the allocator and the executed ops and knows nothing of the partitioner,
so it can judge any plan.
"""

import gc
import math
import os
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch.profiler import profile, ProfilerActivity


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
    # An op that a compile traces with symbolic sizes has no shapes, and does no work.
    if not all(event.shapes()[:2]):
        return 0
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

"""Measuring time in the planner's unit: the FLOPs that a matmul would do meanwhile."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._mode_utils import no_dispatch


_REPEATS = 3


def flops_meanwhile(function: Callable[[], Any], device: torch.device) -> int:
    """Return a power of two, so that noise rarely changes a plan."""
    flops = _seconds(function, device) * _flops_per_second(device)
    return 2 ** round(math.log2(max(flops, 1)))


@functools.cache
def _flops_per_second(device: torch.device) -> float:
    size, dtype = (128, torch.float32) if device.type == "cpu" else (2048, torch.half)
    with no_dispatch(), torch._C._DisableAutocast():
        matrix = torch.zeros(size, size, dtype=dtype, device=device)
        return 2 * size**3 / _seconds(lambda: matrix @ matrix, device)


def _seconds(function: Callable[[], Any], device: torch.device) -> float:
    wait, least = torch.get_device_module(device).synchronize, math.inf
    for _ in range(_REPEATS):
        wait(device)
        start = time.perf_counter()
        function()
        wait(device)
        least = min(least, time.perf_counter() - start)
    return least

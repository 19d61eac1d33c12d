"""How quick a GPU's host and link are, in the FLOPs that a matmul does meanwhile."""

import math
from collections.abc import Callable

import torch

from .._graphs.costs.timing import overhead_time


# Where there is no room to measure: an H100, with a link of 25 GB/s.
USUAL_LINK_TIME = 27_000
# The planner's time for a launch is that of an op with its Python and its autograd.
_LAUNCHES_IN_AN_OP = 4
_SIDE, _LAUNCHES, _REPEATS = 4096, 32, 3
_FLOPS = 2 * _SIDE**3
_MATMULS = 2  # in each repeat, after one that warms up
# Measuring takes two matrices, and is left until this many times as much is free.
_BYTES, _SPARE = 2 * 2 * _SIDE**2, 2


class Rates:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._measured: tuple[float, float] | None = None

    def times(self, room: int, work: float, has_link: bool) -> tuple[float, float]:
        """Return that of the least op on the host, and of a byte over the link.

        They are measured only for a step whose ``work`` outweighs the test's.
        """
        on_gpu = self._device.type == "cuda"
        own_work = _REPEATS * (1 + _MATMULS) * _FLOPS
        is_worthwhile = room >= _SPARE * _BYTES and work >= own_work
        if self._measured is None and on_gpu and is_worthwhile:
            with (
                torch.cuda.device(self._device),
                torch.no_grad(),
                torch._C._DisableAutocast(),
            ):
                self._measured = self._measure(has_link)
        launch = overhead_time(1, 0, on_gpu) / _LAUNCHES_IN_AN_OP
        return self._measured or (launch, USUAL_LINK_TIME if has_link else math.inf)

    def _measure(self, has_link: bool) -> tuple[float, float]:
        matrix, product = torch.zeros(
            2, _SIDE, _SIDE, dtype=torch.half, device=self._device
        )
        rate = _FLOPS / _seconds(
            lambda: torch.mm(matrix, matrix, out=product), _MATMULS
        )
        number = product[0, 0]
        launch, link = rate * _seconds(lambda: number.add_(1), _LAUNCHES), math.inf
        if has_link:
            source = product[: _SIDE // 4]
            try:
                host = torch.empty_like(source, device="cpu", pin_memory=True)
            except RuntimeError:  # as under WSL, where the slabs are not pinned either
                host = torch.empty_like(source, device="cpu")
            link = rate * _seconds(lambda: host.copy_(source, True), 1) / source.nbytes
        return _rounded(launch), _rounded(link)


def _seconds(work: Callable[[], object], count: int) -> float:
    """Time it on the device's clock, which also runs while the device waits."""
    least = math.inf
    for _ in range(_REPEATS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        work()
        start.record()
        for _ in range(count):
            work()
        end.record()
        end.synchronize()
        least = min(least, start.elapsed_time(end) / 1000 / count)
    return max(least, 1e-9)


def _rounded(time: float) -> float:
    """Round up to an eighth of a doubling, so that noise rarely changes a schedule."""
    return 2 ** (math.ceil(8 * math.log2(time)) / 8) if time < math.inf else time

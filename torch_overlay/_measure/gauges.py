"""Reading a device's live tensor bytes, without disturbing anyone's statistics."""

import ctypes
import math
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch

from . import allocator
from .census import Census


_PROBE_BYTES = 2**14


class Counts(NamedTuple):
    """One GPU's tensor bytes."""

    current: int = 0
    peak: int = 0  # which the user may reset at any time
    allocated: int = 0  # ever
    freed: int = 0
    failures: int = 0  # allocations that ran out of memory


class GpuGauge:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        # An allocator that the user plugs in keeps no statistics.
        has_statistics = allocator.backend() in ("native", "cudaMallocAsync")
        self._is_counted = device.type == "cuda" and has_statistics
        self.is_blind, self._asleep = not self._is_counted, 0
        # A peak from before the first step, such as loading's, is not a step's.
        self.highest_read, self._stale_peak = 0, math.inf
        self._stale_peak = self.counts().peak

    def count(self) -> int:
        return self.counts().current

    estimate = count

    def distrust(self) -> None:
        """The allocator's count is always right."""

    def counts(self) -> Counts:
        if not (self._is_counted and torch.cuda.is_initialized()):
            return Counts()
        statistics = torch.cuda.memory_stats_as_nested_dict(self.device)
        sizes = map(statistics["allocated_bytes"]["all"].get, Counts._fields[:-1])
        current, peak, *flows = sizes
        levels = current - self._asleep, peak - self._asleep
        if levels[1] > self._stale_peak:
            self.highest_read = max(self.highest_read, levels[1])
        return Counts._make((*levels, *flows, statistics["num_ooms"]))

    def highest(self) -> int:
        """Return the allocator's highest peak since this was made, through resets."""
        self.counts()
        return self.highest_read

    def before_a_reset(self) -> None:
        self.counts()
        self._stale_peak = 0

    def leave_out_what_sleeps(self) -> None:
        self._asleep = allocator.asleep_bytes(self.device)

    def unusable(self) -> int:
        return allocator.unusable_bytes(self.device)


class CpuGauge:
    """PyTorch keeps no count on the CPU. The C library does, of more than tensors."""

    highest_read = 0

    def __init__(self, device: torch.device) -> None:
        self.device, self._heap_bytes = device, _heap_counter()
        self._other_bytes, self._is_calibrated = 0, False
        # Another C library, or a preloaded allocator, shows no tensors.
        before, probe = self._heap_bytes(), torch.UntypedStorage(_PROBE_BYTES)
        self.is_blind = self._heap_bytes() - before < probe.nbytes() // 2

    def estimate(self) -> int:
        """Return the last count, plus whatever the heap has grown by since."""
        return self._heap_bytes() - self._other_bytes

    def count(self) -> int:
        """If the estimate is not trusted, this takes a good part of a second."""
        if not self._is_calibrated:
            storages, borrowed = Census(self.device, collects=False).take_storages()
            self.calibrate(sum(storage.nbytes() for storage in storages) + borrowed)
        return self.estimate()

    def counts(self) -> Counts:
        return Counts()

    def highest(self) -> int:
        """Nothing shows a peak that was not measured."""
        return 0

    def distrust(self) -> None:
        """Call it when the heap has grown by other things, as it does in a compile."""
        self._is_calibrated = False

    def calibrate(self, tensor_bytes: int) -> None:
        self._other_bytes = self._heap_bytes() - tensor_bytes
        self._is_calibrated = True


Gauge = GpuGauge | CpuGauge


def gauge_for(device: torch.device) -> Gauge:
    return CpuGauge(device) if device.type == "cpu" else GpuGauge(device)


class _HeapInfo(ctypes.Structure):
    _fields_ = [
        ("before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("in_use", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    ]


def _heap_counter() -> Callable[[], int]:
    """Only glibc has one, from 2.33."""
    library = ctypes.CDLL(None) if sys.platform == "linux" else None
    if (read := getattr(library, "mallinfo2", None)) is None:
        return lambda: 0
    read.restype = _HeapInfo
    return lambda: (info := read()).mapped + info.in_use

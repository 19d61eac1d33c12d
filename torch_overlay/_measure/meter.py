"""Following a device's tensor bytes from one mark to the next.

Only a profiler is told of each allocation. The legacy one is used, with ops left out:
it belongs to one thread and its backwards, and starts neither Kineto nor CUPTI.
"""

import ctypes
import functools
import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch._C import _profiler

from .._runtime.callbacks import untraced
from .._runtime.engine import is_in_backward
from . import allocator
from .census import Census
from .gauges import Counts, CpuGauge, Gauge, GpuGauge


_MARK, _FREED = "torch_overlay: mark", "torch_overlay: freed "
_START = "torch_overlay: start"
_ERRORS = 2  # as a level of logging
# Listing the allocator's blocks takes milliseconds, so it waits for this much growth.
_GROWTH_BETWEEN_LISTINGS = 1.05


class Reading(NamedTuple):
    start: int
    peak: int  # until the next mark


def why_unmeasured(device: torch.device) -> str:
    """Say why no step on this device can be measured, if none can."""
    if device.type not in ("cpu", "cuda"):
        return f"steps on {device.type} are not measured"
    if device.type == "cuda" and (backend := allocator.backend()) != "native":
        return (
            f"the allocator {backend!r} does not report its allocations, as PyTorch's "
            "own does"
        )
    return ""


def can_start() -> bool:
    """A thread has one profiler at a time, and a backward undoes what it starts."""
    is_profiled = torch.autograd.profiler._is_profiler_enabled
    return not (is_profiled or torch.autograd._profiler_enabled() or is_in_backward())


def abandon() -> None:
    """Stop the profiler of a meter that is gone."""
    torch.autograd._enable_record_function(True)
    if _is_profiling():
        torch.autograd._disable_profiler_legacy()


class Meter:
    def __init__(self, census: Census, gauge: Gauge) -> None:
        self._gauge, self._thread = gauge, threading.current_thread()
        self._counts: list[Counts] = []
        # What the allocator had reserved and could not use, near the highest mark.
        self.unusable = self._listed_at = 0
        self._older: list[Any] = []
        storages, self._first = census.take_storages()
        if isinstance(gauge, CpuGauge):
            # The CPU's allocator reports a free only if it reported the allocation.
            for storage in storages:
                note = untraced(_note_freed, storage.nbytes())
                self._older.append(weakref.ref(storage, note))
                self._first += storage.nbytes()
        self._log_level = _set_log_level(_ERRORS if self._older else None)
        settings: Any = (
            _profiler.ProfilerState.CPU,
            False,  # shapes
            True,  # memory
            False,  # stacks
            False,  # FLOPs
            False,  # modules
            _profiler._ExperimentalConfig(),
        )
        config = _profiler.ProfilerConfig(*settings)
        torch.autograd._enable_profiler_legacy(config)
        _emit(_START)
        if isinstance(gauge, CpuGauge):  # the first event takes room for many
            gauge.calibrate(self._first)

    @property
    def can_stop(self) -> bool:
        is_own = threading.current_thread() is self._thread
        return is_own and _is_profiling() and not is_in_backward()

    @property
    def is_lost(self) -> bool:
        """Its profiler has ended with its thread."""
        return not self._thread.is_alive()

    def mark(self) -> bool:
        """Return False in a thread whose allocations are not followed."""
        if not _emit(_MARK):
            return False
        if isinstance(self._gauge, GpuGauge):
            self._counts.append(counts := self._gauge.counts())
            if counts.current > _GROWTH_BETWEEN_LISTINGS * self._listed_at:
                self.unusable, self._listed_at = self._gauge.unusable(), counts.current
        return True

    def stop(self) -> list[Reading]:
        """Return a reading for each mark."""
        self._older.clear()
        torch.autograd._enable_record_function(True)
        threads = torch.autograd._disable_profiler_legacy()
        _set_log_level(self._log_level)
        events: list[Any] = [event for thread in threads for event in thread]
        events.sort(key=events[0].cpu_elapsed_us)
        if isinstance(self._gauge, GpuGauge):
            counts = pairwise([*self._counts, self._gauge.counts()])
            intervals = _between_marks(_gpu_changes(events))[1:]
            return [_gpu_reading(each, *ends) for each, ends in zip(intervals, counts)]
        readings, level = [], self._first
        for changes in _between_marks(_cpu_changes(events)):
            readings.append(Reading(level, max(accumulate(changes, initial=level))))
            level += sum(changes)
        return readings[1:]


def _set_log_level(level: int | None) -> int | None:
    """The CPU's allocator logs a warning when a block from before a profiler is freed.

    Return the earlier level. Only c10's flag can change it once torch is imported.
    """
    if level is None or (flag := _log_flag()) is None:
        return None
    earlier, flag.value = flag.value, level
    return earlier


@functools.cache
def _log_flag() -> ctypes.c_int | None:
    try:
        library = ctypes.CDLL(torch._C.__file__)
        return ctypes.c_int.in_dll(library, "FLAGS_caffe2_log_level")
    except ValueError:
        return None


def _between_marks(changes: Iterator[int | None]) -> list[list[int]]:
    """The first list has what came before any mark."""
    intervals: list[list[int]] = [[]]
    for change in changes:
        if change is None:
            intervals.append([])
        else:
            intervals[-1].append(change)
    return intervals


def _gpu_reading(changes: list[int], before: Counts, after: Counts) -> Reading:
    """An event does not name its GPU. If some are another's, the peak is bounded."""
    allocated, freed = after.allocated - before.allocated, after.freed - before.freed
    gained = sum(change for change in changes if change > 0)
    was_reset = allocated < 0 or freed < 0
    if was_reset or (gained <= allocated and gained - sum(changes) <= freed):
        return Reading(before.current, max(accumulate(changes, initial=before.current)))
    bound = min(before.current + allocated, after.peak)
    return Reading(before.current, max(bound, before.current))


def _is_profiling() -> bool:
    return torch._C._autograd._profiler_type() == _profiler.ActiveProfilerType.LEGACY


def _emit(name: str) -> bool:
    if not _is_profiling():
        return False
    torch.autograd._enable_record_function(True)
    with _profiler._RecordFunctionFast(name):
        pass
    torch.autograd._enable_record_function(False)
    return True


def _note_freed(size: int, storage: object) -> None:
    _emit(f"{_FREED}{size}")


def _gpu_changes(events: list[Any]) -> Iterator[int | None]:
    """Yield each change in bytes, and None for a mark."""
    for event in events:
        yield None if event.name() == _MARK else event.cuda_memory_usage()


def _cpu_changes(events: list[Any]) -> Iterator[int | None]:
    live: Counter[int] = Counter()
    # An older block's free is reported too, if an earlier profiler saw it allocated.
    counted = 0
    for event in events:
        name, change = event.name(), event.cpu_memory_usage()
        if name == _MARK:
            counted = 0
            yield None
        elif name.startswith(_FREED):
            counted = -int(name.removeprefix(_FREED))
            yield counted
        elif change:
            if change > 0 or (change != counted and live[-change]):
                live[abs(change)] += 1 if change > 0 else -1
                yield change
            counted = 0

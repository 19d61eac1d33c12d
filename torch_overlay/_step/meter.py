"""Following a device's tensor bytes from one mark to the next.

Only a profiler is told of each allocation. The legacy one is used, with ops left out:
it belongs to one thread and its backwards, and starts neither Kineto nor CUPTI.
"""

import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch._C import _profiler

from .callbacks import untraced
from .census import Census
from .gauges import CpuGauge, Gauge
from .runs import is_in_backward


DEVICES = ("cpu", "cuda")

_MARK, _FREED = "torch_overlay: mark", "torch_overlay: freed "


class Reading(NamedTuple):
    start: int
    peak: int  # until the next mark


def can_start() -> bool:
    """A thread has one profiler at a time, and a backward undoes what it starts."""
    is_profiled = torch.autograd.profiler._is_profiler_enabled
    return not (is_profiled or torch.autograd._profiler_enabled() or is_in_backward())


class Meter:
    def __init__(self, census: Census, gauge: Gauge) -> None:
        self._gauge, self._thread = gauge, threading.get_ident()
        self._levels: list[int] = []
        self._older: list[Any] = []
        storages, self._first = census.take_storages()
        if isinstance(gauge, CpuGauge):
            # The CPU's allocator reports a free only if it reported the allocation.
            for storage in storages:
                note = untraced(_note_freed, storage.nbytes())
                self._older.append(weakref.ref(storage, note))
                self._first += storage.nbytes()
            gauge.calibrate(self._first)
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
        torch.autograd._enable_record_function(False)

    @property
    def can_stop(self) -> bool:
        return threading.get_ident() == self._thread and not is_in_backward()

    def mark(self) -> bool:
        """Return False in a thread whose allocations are not followed."""
        if not _emit(_MARK):
            return False
        if not isinstance(self._gauge, CpuGauge):
            self._levels.append(self._gauge.estimate())
        return True

    def stop(self) -> list[Reading]:
        """Return a reading for each mark."""
        self._older.clear()
        torch.autograd._enable_record_function(True)
        threads = torch.autograd._disable_profiler_legacy()
        events: list[Any] = [event for thread in threads for event in thread]
        events.sort(key=events[0].cpu_elapsed_us)
        is_cpu = isinstance(self._gauge, CpuGauge)
        readings: list[Reading] = []
        level = self._first
        for change in _cpu_changes(events) if is_cpu else _gpu_changes(events):
            if change is None:
                level = level if is_cpu else self._levels[len(readings)]
                readings.append(Reading(level, level))
            elif (level := level + change) > (readings[-1].peak if readings else level):
                readings[-1] = Reading(readings[-1].start, level)
        return readings


def _emit(name: str) -> bool:
    if torch._C._autograd._profiler_type() != _profiler.ActiveProfilerType.LEGACY:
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

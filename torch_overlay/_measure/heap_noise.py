"""Telling tensors from the rest of the CPU's heap, whose size is quick to read."""

import gc

import torch

from .gauges import CpuGauge


_LEAST_NOISE = 2**18  # bytes
# Other objects that are freed in a pass look like freed tensors. This many bytes stay
# free for that, or this many times the limit's slack if that is less.
_RESERVE, _MOST_RESERVE = 2**17, 4
_LEVELS_KEPT = 4
# What the objects of autograd's graph and of a tape take for each op: a little under
# what they do in a Llama, and the most.
_BYTES_OF_AN_OP, _MOST_BYTES_OF_AN_OP = 1536, 8192


class Heap:
    def __init__(self, gauge: CpuGauge, slack: int) -> None:
        self._gauge, self._slack = gauge, slack
        self.reserve = min(_RESERVE, _MOST_RESERVE * slack)
        self._levels: list[int] = []  # of the tensor bytes, as passes began
        self._ops = self._correction = self._margin = 0  # in this pass

    @property
    def noise(self) -> int:
        """About how much of the heap's growth is other objects, and not corrected."""
        return max(self._ops * _BYTES_OF_AN_OP + self._correction, 0)

    def note_ops(self, count: int) -> None:
        self._ops += count

    def has_moved(self) -> bool:
        """Counting too much only recomputes more, so more of that is tolerated."""
        now, most = self._gauge.estimate(), max(4 * self._slack, _LEAST_NOISE)
        return not any(-self._slack <= now - each <= most for each in self._levels)

    def settle(self, may_count: bool) -> None:
        """Counting tensors is slow. Without it, they are taken not to have shrunk."""
        if may_count:
            self._gauge.distrust()
            self.note_level()
        elif self._levels and self._gauge.count() < min(self._levels):
            self._gauge.calibrate(min(self._levels))

    def compiled(self, live: int) -> None:
        """``live`` is from before it. Some of its garbage is freed only later."""
        gc.collect()
        self._gauge.calibrate(live + _LEAST_NOISE)
        self._margin += _LEAST_NOISE

    def note_level(self) -> None:
        self._levels = [*self._levels, self._gauge.count()][-_LEVELS_KEPT:]

    def expect(self, live: int) -> bool:
        """Take a schedule's figure, and say if other objects explain the difference.

        The script's profiler takes as much of the heap as tensors do.
        """
        excess = self._gauge.count() - self._correction - live
        noise = _LEAST_NOISE + self._ops * _MOST_BYTES_OF_AN_OP
        is_noise = excess <= noise or torch.autograd.profiler._is_profiler_enabled
        self._correct(live if is_noise else live + excess)
        return is_noise

    def holds_at_most(self, live: int) -> int:
        """Return the bytes that other objects then take."""
        count = self._gauge.count()
        self._correct(min(live, count))
        return max(count - live, 0)

    def note_freed_objects(self, size: int) -> None:
        self._correct(self._gauge.count() + size)

    def _correct(self, live: int) -> None:
        """The heap holds all the tensors, so its own count is an upper bound."""
        count = self._gauge.count()
        change = min(live - count, -self._correction)
        self._correction += change
        self._gauge.calibrate(count + change)

    def end_pass(self) -> None:
        if added := self._correction + self._margin:
            self._gauge.calibrate(self._gauge.count() - added)
        self._ops = self._correction = self._margin = 0
        if self._levels and self._gauge.count() < 0:  # much else has been freed
            self._gauge.calibrate(min(self._levels))

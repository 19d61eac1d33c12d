"""Telling tensors from the rest of the CPU's heap, whose size is quick to read."""

import gc
from typing import Any

import torch

from .._schedule.needs import Needs, Sizes
from .gauges import CpuGauge


_LEAST_NOISE = 2**18  # bytes
# Other objects that are freed in a pass look like freed tensors. This many bytes stay
# free for that, or this many times the limit's slack if that is less.
_RESERVE, _MOST_RESERVE = 2**17, 4
_LEVELS_KEPT = 4
# With more steps, the objects of a graph and its tape blur the count of tensors.
_LONG_TAPE = 250
_BYTES_OF_A_STEP = 1536  # a little under what those objects take in a Llama
_MOST_BYTES_OF_A_STEP = 4096


class Heap:
    def __init__(self, gauge: CpuGauge, slack: int) -> None:
        self._gauge, self._slack = gauge, slack
        self.reserve = min(_RESERVE, _MOST_RESERVE * slack)
        self._has_long_tapes, self._steps, self._steps_in_part = False, 0, 0
        self._is_under_the_floor = self._was_under_the_floor = False
        self.left = Needs()  # by each part of a pass, beyond what calls hold
        self._levels: list[int] = []  # of the tensor bytes, as passes began
        # The one under way, with the bytes that calls did not hold as it began.
        self._part: tuple[Any, Sizes, int] | None = None
        self._correction = self._margin = self._before_dropping = 0

    @property
    def is_noisy(self) -> bool:
        """Under the floor, even a little noise would run whole blocks again."""
        return self._was_under_the_floor or self._is_swamped

    @property
    def _is_swamped(self) -> bool:
        """The script's profiler, or a long graph, takes as much of it as tensors do."""
        return self._has_long_tapes or torch.autograd.profiler._is_profiler_enabled

    @property
    def overcount(self) -> int:
        """Return about how much more is free than it seems."""
        return self.reserve + (0 if self.is_noisy else self._steps * _BYTES_OF_A_STEP)

    def note_tape(self, steps: int) -> None:
        self._has_long_tapes |= steps > _LONG_TAPE
        self._steps_in_part += steps
        self._steps += steps

    def note_freed_inputs(self, size: int) -> None:
        self._is_under_the_floor = True
        self._before_dropping -= size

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

    def end_part(self, following: Any, held: int) -> None:
        """A block leaves what it was measured to. Other code leaves no less."""
        if self._part is not None:
            part, sizes, others = self._part
            # Too little runs between two blocks to matter.
            is_short = part.phase == "between" and following.phase == "forward"
            if (
                left := self.left.of((part, following), sizes)
            ).is_close and not is_short:
                expected = others + left.bytes + held
                least = self._gauge.count()
                if part.phase != "between":
                    noise = self._steps_in_part * _MOST_BYTES_OF_A_STEP
                    least = 0 if self._is_swamped else least - noise
                self._correct(max(expected, least))
        self._before_dropping = self._gauge.count() - held

    def begin_part(self, part: Any, sizes: Sizes, held: int) -> None:
        self._correct(max(self._before_dropping + held, self._gauge.count()))
        self._part, self._steps_in_part = (part, sizes, self._gauge.count() - held), 0

    def holds_at_most(self, live: int) -> None:
        self._correct(min(live, self._gauge.count()))

    def _correct(self, live: int) -> None:
        """The heap holds all the tensors, so its own count is an upper bound."""
        count = self._gauge.count()
        change = min(live - count, -self._correction)
        self._correction += change
        self._gauge.calibrate(count + change)

    def end_pass(self) -> None:
        self._was_under_the_floor = self._is_under_the_floor
        if added := self._correction + self._margin:
            self._gauge.calibrate(self._gauge.count() - added)
        self._part, self._correction, self._margin, self._steps = None, 0, 0, 0

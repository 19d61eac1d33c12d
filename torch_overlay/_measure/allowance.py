"""The part of a limit that plans may use."""

from dataclasses import replace

import torch

from .._report.step import StepRecord


# The share of the limit that every pass keeps free.
SLACK = 1 / 256
# What each out-of-memory error takes off the limit, and the most that all do.
_RETREAT, _MOST_RETREAT = 1 / 16, 1 / 4
# Unusable reserved memory is rounded up to the first share of the limit, so that plans
# repeat between processes. It is capped at the second, since an allocator with room to
# spare fragments more than a full one.
UNUSABLE_GRAIN, _MOST_UNUSABLE = 1 / 128, 1 / 4


class Allowance:
    def __init__(self, device: torch.device, limit: int, is_share: bool) -> None:
        """A share of the device must hold paged state and the allocator's waste too."""
        self._device, self._limit, self._is_share = device, limit, is_share
        self.slack = int(limit * SLACK)
        self.set_aside = self.unusable = self._retreat = 0
        self.paged = self.for_paging = 0

    @property
    def usable(self) -> int:
        aside = self.set_aside + self.for_paging
        return self._limit - aside - self._retreat - self.slack

    def retreat(self) -> bool:
        """Aim lower after running out of memory. Return False if that is all used."""
        before, most = self._retreat, int(self._limit * _MOST_RETREAT)
        self._retreat = min(before + int(self._limit * _RETREAT), most)
        return self._retreat > before

    def note_waste(self, record: StepRecord) -> None:
        self.unusable = max(self.unusable, record.unusable)
        grain = max(int(self._limit * UNUSABLE_GRAIN), 1)
        wanted = record.unusable + -record.unusable % grain
        if self._is_share:
            most = int(self._limit * _MOST_UNUSABLE)
            self.set_aside = max(self.set_aside, min(wanted, most))

    def note_paged(self, size: int, record: StepRecord | None) -> None:
        """State that cannot stay whole all moves in each step, so it gets no room."""
        if size == self.paged:
            return
        least = 0 if record is None else record.resting + record.rest
        self.paged, self.for_paging = size, 0
        if self._is_share and least + size < self.usable:
            self.for_paging = size
            torch.cuda.empty_cache()  # cached blocks would keep its room

    def report(self, measured: StepRecord | None, highest: int) -> StepRecord | None:
        """``highest`` is the allocator's own peak, over unmeasured steps too."""
        if not (measured or highest):
            return None
        record = measured or StepRecord(str(self._device), self._limit, 0, 0, (), 0)
        return replace(
            record.raised_to(highest),
            unusable=self.unusable,
            set_aside=self.set_aside + self.for_paging,
            paged=self.paged,
        )

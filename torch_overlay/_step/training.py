"""All that is known of the training that runs under one set of options."""

from collections.abc import Callable
from types import CodeType
from typing import Any

import torch

from .._report import step as words
from .._report.step import StepRecord
from .capacity import limit_in_bytes
from .frames import Frame
from .repeats import RepeatCounter
from .watcher import Watcher


# A script may update some other model before its compiled one has run.
_UPDATES_BEFORE_A_WARNING = 3


class Training:
    def __init__(
        self,
        limit: int | str | None,
        warn: Callable[[str], None],
        compiles_regions: bool = False,
    ) -> None:
        """Without a limit, runs are only counted."""
        self._limit, self._warn = limit, warn
        self._compiles_regions = compiles_regions
        self.frames: dict[Any, Frame] = {}
        self.watchers: dict[torch.device, Watcher] = {}
        self._counter = RepeatCounter()
        self._earlier: list[StepRecord] = []
        self._has_compiled = False
        # The code for which a guard of ours has just found the wrong plan.
        self.refused: CodeType | None = None
        # Dynamo would swallow one from a guard, so it waits for the graph's call.
        self.interrupt: KeyboardInterrupt | None = None
        self._updates = 0

    def advisor(self, device: torch.device) -> Watcher | RepeatCounter:
        if self._limit is None:
            return self._counter
        if device not in self.watchers:
            limit = limit_in_bytes(self._limit, device)
            is_share = isinstance(self._limit, str)
            self.watchers[device] = Watcher(
                device, limit, is_share, self._compiles_regions
            )
        return self.watchers[device]

    def compiled(self) -> None:
        self._has_compiled, self.refused = True, None
        for watcher in self.watchers.values():
            watcher.compiled()

    def frames_of(self, code: CodeType) -> list[Frame]:
        return [frame for frame in self.frames.values() if frame.code is code]

    def extra_compiles(self, code: CodeType) -> int:
        """Return how often this code was compiled only to get another plan."""
        return sum(frame.further_compiles for frame in self.frames_of(code))

    def pin(self, frame: Frame, because: str) -> None:
        frame.is_pinned = True
        if isinstance(watcher := self.advisor(frame.device), Watcher):
            watcher.warnings.append(words.pinned(because))

    def optimizer_stepped(self, optimizer: torch.optim.Optimizer) -> None:
        self._updates += 1
        for watcher in self.watchers.values():
            watcher.optimizer_stepped(optimizer)
        if self._updates == _UPDATES_BEFORE_A_WARNING:
            self.warn_if_unused()
        self.send_warnings()

    def checkpoint_began(self, checkpoint: Any) -> None:
        for watcher in self.watchers.values():
            watcher.checkpoint_began(checkpoint)

    def stop_measuring(self, unless_under_way: bool = False) -> None:
        for watcher in self.watchers.values():
            watcher.stop_measuring(unless_under_way)

    def backward_ended(self, has_failed: bool) -> None:
        for watcher in self.watchers.values():
            if has_failed:
                watcher.abandon_measuring()
            else:
                watcher.backward_ended()

    def raise_interrupt(self) -> None:
        interrupt, self.interrupt = self.interrupt, None
        if interrupt is not None:
            for watcher in self.watchers.values():
                watcher.abandon_measuring()
            raise interrupt

    def forget_graphs(self) -> None:
        self.stop_measuring()
        self.send_warnings()
        self._earlier = self._records() or self._earlier
        self.frames, self.watchers, self._counter = {}, {}, RepeatCounter()

    def record(self) -> StepRecord | None:
        """Return the highest step, on the device that is nearest to its limit."""
        records = self._records() or self._earlier
        return max(records, key=lambda each: each.peak / each.limit, default=None)

    def warn_if_unused(self) -> None:
        if self._limit is not None and not self._has_compiled:
            is_searched = self._compiles_regions
            self._warn(words.NOTHING_FOUND if is_searched else words.NOTHING_COMPILED)

    def send_warnings(self) -> None:
        """They wait for this, since Dynamo would swallow one that a guard raised."""
        for watcher in self.watchers.values():
            while watcher.warnings:
                self._warn(watcher.warnings.pop(0))

    def _records(self) -> list[StepRecord]:
        return list(filter(None, (each.report() for each in self.watchers.values())))

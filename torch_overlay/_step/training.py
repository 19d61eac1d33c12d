"""All that is known of the training that runs under one set of options."""

from collections.abc import Callable

import torch

from .._options import Options
from .._report import step as words
from .._report.step import StepRecord
from .controller import Controller
from .device.capacity import limit_in_bytes
from .measure.monitor import Monitor
from .repeats import RepeatCounter


# A script may update some other model before its compiled one has run.
_UPDATES_BEFORE_A_WARNING = 3


class Training:
    def __init__(self, options: Options, warn: Callable[[str], None]) -> None:
        """Without ``memory_limit``, runs are only counted."""
        self.options, self._warn = options, warn
        self.monitors: list[Monitor] = []
        self._controllers: dict[torch.device, Controller] = {}
        self._counter = RepeatCounter()
        self._earlier: list[StepRecord] = []
        self._has_compiled, self._updates = False, 0

    def controller(self, device: torch.device) -> Controller:
        if device not in self._controllers:
            limit, has_regions = self.options.memory_limit, bool(self.options.compile)
            assert limit is not None
            size = limit_in_bytes(limit, device)
            monitor = Monitor(device, size, isinstance(limit, str), has_regions)
            self._controllers[device] = Controller(monitor, self.options.peak_limit)
            self.monitors.append(monitor)
        return self._controllers[device]

    def runner(self, device: torch.device) -> Controller | RepeatCounter:
        return self.controller(device) if self.options.memory_limit else self._counter

    def compiled(self) -> None:
        self._has_compiled = True

    def optimizer_stepped(self, optimizer: torch.optim.Optimizer) -> None:
        self._updates += 1
        for monitor in self.monitors:
            monitor.optimizer_stepped(optimizer)
        if self._updates == _UPDATES_BEFORE_A_WARNING:
            self.warn_if_unused()
        self.send_warnings()

    def stop_measuring(self, unless_under_way: bool = False) -> None:
        for monitor in self.monitors:
            monitor.stop(unless_under_way)

    def forget_graphs(self) -> None:
        self.stop_measuring()
        self.send_warnings()
        self._earlier = self._records() or self._earlier
        self.monitors, self._controllers, self._counter = [], {}, RepeatCounter()

    def record(self) -> StepRecord | None:
        """Return the highest step, on the device that is nearest to its limit."""
        records = self._records() or self._earlier
        return max(records, key=lambda each: each.peak / each.limit, default=None)

    def warn_if_unused(self) -> None:
        if self.options.memory_limit is not None and not self._has_compiled:
            is_searched = self.options.compile
            self._warn(words.NOTHING_FOUND if is_searched else words.NOTHING_COMPILED)

    def send_warnings(self) -> None:
        """Issue the queued warnings, where it is safe for a filter to raise."""
        for monitor in self.monitors:
            while monitor.warnings:
                self._warn(monitor.warnings.pop(0))

    def _records(self) -> list[StepRecord]:
        return list(filter(None, (each.report() for each in self.monitors)))

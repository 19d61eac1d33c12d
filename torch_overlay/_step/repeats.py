"""Counting runs, so that ``planner="peak"`` plans for all of them together."""

from collections.abc import Sequence
from typing import Any

from .._core.footprint import Values
from .._core.orders import Repeated
from .frames import Frame, Orders, Run, Site, Variant
from .runs import is_in_backward, Runs


class RepeatCounter:
    def __init__(self) -> None:
        self._runs = Runs()
        # A count takes effect between passes, since a checkpoint may rerun a forward.
        self._settled: dict[Frame, int] = {}
        self._in_pass: set[Frame] = set()
        self._most = 0

    def orders_for(self, frame: Frame, sizes: Values) -> Orders:
        if self._runs.pass_is_over and not is_in_backward():
            if self._runs.had_backward:
                for each in self._in_pass:
                    if self._most > self._count(each):
                        # With room to spare, so that a changing count compiles rarely.
                        is_first = each not in self._settled
                        self._settled[each] = self._most * (1 if is_first else 2)
            self._in_pass, self._most = set(), 0
            self._runs.begin_pass()
        return (Repeated(self._count(frame)),)

    def call(
        self, variant: Variant, piece: int, function: Any, args: Sequence[Any]
    ) -> Any:
        if is_in_backward():
            return function(*args)
        run = Run(Site(variant.frame, piece), variant.name, variant.sizes, 0)
        outputs, _ = self._runs.call(run, function, args)
        self._in_pass.add(variant.frame)
        self._most = max(self._most, len(self._runs))
        return outputs

    def _count(self, frame: Frame) -> int:
        if frame.is_pinned:
            return frame.expected_runs
        return self._settled.get(frame, frame.expected_runs)

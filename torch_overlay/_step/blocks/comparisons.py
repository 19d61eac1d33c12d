"""Comparing checksums as a backward ends, so that the device is waited for once."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..runs import is_in_backward


class Comparisons:
    def __init__(self) -> None:
        self._pending: list[tuple[Tensor, Tensor, Callable[[int], Exception]]] = []

    def add(
        self, before: Tensor, now: Tensor, error_at: Callable[[int], Exception]
    ) -> None:
        """``error_at`` makes the error for a place where the two differ."""
        self._pending.append((before, now, error_at))
        if is_in_backward():
            torch.autograd.Variable._execution_engine.queue_callback(self._compare)
        else:
            self._compare()

    def _compare(self) -> None:
        pending, self._pending = self._pending, []
        if not pending:
            return
        befores, nows, _ = zip(*pending)
        if not torch.equal(torch.cat(befores), torch.cat(nows)):
            for before, now, error_at in pending:
                for place in (before != now).nonzero().flatten().tolist():
                    raise error_at(place)

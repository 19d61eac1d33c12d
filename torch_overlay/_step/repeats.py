"""Counting calls, so that ``planner="peak"`` plans for all of them together."""

import weakref
from collections.abc import Sequence

import torch

from .._graphs.policy.requests import Repeated
from .._graphs.prediction.footprint import Values
from .._runtime.callbacks import untraced
from .._runtime.engine import is_in_backward, node_behind
from .traced import Arguments, CannotAdd, Traced


class _Waiting:
    """A call's node holds one, until its backward."""


class RepeatCounter:
    def __init__(self) -> None:
        self._waiting = weakref.WeakSet[_Waiting]()
        self._most, self._had_backward = 0, False
        # A count takes effect between passes, since a checkpoint may rerun a forward.
        self._in_pass: set[Traced] = set()
        self._due: dict[Traced, int] = {}

    def run(self, traced: Traced, values: Values, args: Arguments) -> Sequence[object]:
        if not is_in_backward():
            self._prepare(traced)
        plan = traced.plans[-1]
        if plan.accepts and not plan.accepts(args):
            plan = traced.plans[0]
        if is_in_backward():
            return plan.function(*args)
        traced.latest[values], earliest = plan, torch.autograd._get_sequence_nr()
        outputs = plan.function(*args)
        if (node := node_behind(outputs, earliest)) is not None:
            self._waiting.add(waiting := _Waiting())
            node.register_prehook(untraced(self._release, waiting))
        self._in_pass.add(traced)
        self._most = max(self._most, len(self._waiting))
        return outputs

    def _release(self, waiting: _Waiting, tangents: object) -> None:
        self._had_backward = True
        self._waiting.discard(waiting)

    def _prepare(self, traced: Traced) -> None:
        if self._had_backward:
            self._due |= dict.fromkeys(self._in_pass, self._most)
        if self._had_backward or not self._waiting:
            self._in_pass, self._most, self._had_backward = set(), 0, False
        count, request = self._due.pop(traced, 0), traced.requests[-1]
        assert isinstance(request, Repeated)
        if count > request.runs and not traced.is_pinned:
            # With room to spare, so that a changing count compiles rarely.
            traced.requests.append(Repeated(count * min(len(traced.requests), 2)))
            try:
                traced.plans.append(traced.compile(traced.requests[-1]))
            except CannotAdd:
                traced.is_pinned = True

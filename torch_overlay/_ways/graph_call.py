"""A call of a compiled plan. One of the script's own graphs drops nothing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _current_graph_task_id

from .._gradients.accumulator import Accumulator
from .._gradients.zeros import with_free_zeros
from .._measure import allocator
from .._measure.census import bytes_of
from .._runtime.callbacks import untraced
from .._runtime.engine import node_behind, retains_graph
from .._step.passes import Stage, Turn
from .._step.traced import Arguments, Compiled, Plan
from .kept_call import KeptCall


class GraphCall(KeptCall):
    plan: Plan
    minds_changes = False

    def run(
        self, compiled: Compiled, plan: Plan, args: Arguments, may_leave: bool
    ) -> Sequence[Any]:
        """What it saves goes through our hooks only if it ``may_leave`` the device."""
        turn = self._announce(compiled, plan)
        if not may_leave and self._may_run_bare():
            return plan.function(*args)
        earliest = torch.autograd._get_sequence_nr()
        if may_leave:
            self.open([each for each in args if isinstance(each, Tensor)])
        try:
            outputs = plan.function(*args)
        finally:
            self.close()
        if (node := node_behind(outputs, earliest)) is None:
            self.scheduler.after_forward(turn, None)
            return outputs
        node.register_prehook(untraced(self._before_backward))
        self._attach(node)
        width = plan.footprint.logits_width
        if width and not compiled.traced.logits_get_gradients:
            outputs = with_free_zeros(outputs, node, width, self._note_logits_gradient)
        self.scheduler.after_forward(turn, self)
        return outputs

    @property
    def most_held(self) -> int:
        usual = self.plan.footprint.held_by_default(self._compiled.values)
        return max(usual, super().most_held)

    @property
    def recomputed(self) -> float:
        profile = (footprint := self.plan.footprint).profile
        is_plain = footprint.is_default and not footprint.has_checkpoints
        own = 0 if is_plain else profile.time - profile.overhead
        return own / (profile.forward_time or 1) + bool(self.dropped)

    def costs(self) -> None:
        return None

    def backward_estimate(self) -> int:
        saved = self.held + self.dropped + self.away
        return self._peak("backward") - saved

    def _announce(self, compiled: Compiled, plan: Plan, copies: int = 0) -> Turn:
        """``copies`` are the bytes that the call makes of its inputs."""
        self._compiled, self.plan, values = compiled, plan, compiled.values
        self._held, kind = plan.footprint.surely_held(values), self.kind
        kind.time_per_element = plan.footprint.forward_time(values) / max(
            self.sizes[0], 1
        )
        estimate = self._peak("forward") + copies
        return self.scheduler.before_forward(kind, self.sizes, estimate, plan)

    def _may_run_bare(self) -> bool:
        """With ample memory, PyTorch's own plan needs nothing of us in its backward."""
        current, footprint = self.scheduler.current, self.plan.footprint
        if current is None or current.stage is not Stage.AMPLE or not self.plan.has_run:
            return False
        is_ours = footprint.accumulates_in_place or footprint.logits_width
        return footprint.is_default and not (is_ours or footprint.has_checkpoints)

    def _peak(self, phase: str) -> int:
        current = self.scheduler.current
        has_gradients = current is not None and current.opening.has_gradients
        is_new = self.plan.calls == 1 if phase == "forward" else not self.plan.has_run
        tuning = allocator.tuning_bytes(self.scheduler.device) if is_new else 0
        return self._compiled.peak(self.plan, phase, has_gradients) + tuning

    def _attach(self, node: Any) -> None:
        if self.plan.footprint.accumulates_in_place:
            Accumulator(node)
        node.register_hook(untraced(self._after_backward))

    def _note_tangents(self, tangents: Sequence[Tensor | None]) -> None:
        traced = self._compiled.traced
        traced.tangents = bytes_of(tangents, self.scheduler.device) / max(
            self.sizes[0], 1
        )
        traced.retains_graph |= retains_graph()

    def _before_backward(self, tangents: Sequence[Tensor | None]) -> None:
        self._note_tangents(tangents)
        self._task = _current_graph_task_id()
        self.begin_backward()

    def _after_backward(self, *_: Any) -> None:
        if not self.plan.has_run and self._compiled.traced.tuning:
            self.scheduler.agendas.forget()
        self.plan.has_run = True
        self.scheduler.after_backward(self)

    def _note_logits_gradient(self) -> None:
        self._compiled.traced.logits_get_gradients = True
        self.scheduler.watch.forget()

"""A graph that the script compiles, as one more kind of block."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn, Tensor

from .._graphs.policy.requests import Frugal, Request
from .._graphs.prediction.footprint import Values
from .._graphs.rewrites.seeds import HEAD_WIDENING
from .._measure import allocator
from .._measure.census import bytes_of
from .._report import step as words
from .._runtime.engine import is_in_backward
from .._state import state
from .._step.passes import Stage
from .._step.plan_picking import COPIES_TO_COME, pick
from .._step.traced import Arguments, Plan, Traced
from .._step.training import Training
from .._ways.graph_call import GraphCall
from .._ways.hook_stack import is_run_again, top_hooks
from .._ways.kind import Kind
from .blocks.eager import sizes_of


class ScriptGraph:
    def __init__(
        self,
        training: Training,
        kind: Kind,
        device: torch.device,
        inputs: Sequence[Any],
    ) -> None:
        self._training, self._kind, self._device = training, kind, device
        tensors = {n: t for n, t in enumerate(inputs) if isinstance(t, Tensor)}
        self._batch = [n for n, each in tensors.items() if not _is_a_weight(each)]
        self._batch = self._batch or list(tensors)[:1]
        # Logits are as wide as the long side of a head's weight.
        shapes = (t.shape for t in tensors.values() if _is_trained(t) and t.dim() == 2)
        static = (s for s in shapes if all(type(each) is int for each in s))
        self._classes = {max(s) for s in static if max(s) >= HEAD_WIDENING * min(s)}

    def first_request(self, trained: int) -> Request:
        """``trained`` are the bytes of one call's weights that get gradients."""
        if _is_checkpointed():
            return None
        watch, runs = self._training.scheduler(self._device).watch, self._kind.count
        watch.gauge.distrust()
        to_come = runs * trained * (COPIES_TO_COME if watch.lacks_state else 1)
        return Frugal.first(runs, watch.limit, watch.live() + to_come)

    def note_compile(self, why_pinned: str = "") -> None:
        watch = self._training.scheduler(self._device).watch
        watch.compiled(None)
        watch.gauge.distrust()
        if why_pinned:
            watch.warnings.append(words.pinned(why_pinned))

    def run(self, traced: Traced, values: Values, args: Arguments) -> Sequence[Any]:
        scheduler, kind = self._training.scheduler(self._device), self._kind
        if scheduler.on_gpu and allocator.is_capturing():
            scheduler.watch.stop()  # nothing runs, and its memory is a pool of its own
            return traced.latest.get(values, traced.plans[0]).function(*args)
        if _is_checkpointed():
            return self._for_checkpoints(traced).function(*args)
        sizes = sizes_of([args[each] for each in self._batch])  # type: ignore[misc]
        on_compile = None if is_in_backward() else self.note_compile
        try:
            compiled, plan = pick(
                scheduler, kind, traced, (values, sizes, args), on_compile
            )
            assert plan is not None
            kind.label = plan.name
            may_leave = scheduler.stash.tiers.exist and kind.count > 1
            may_leave &= scheduler.begin(kind, sizes).stage is not Stage.AMPLE
            may_leave &= torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]
            # Within a block, it must not also count as that call's.
            may_leave = (may_leave and not traced.is_pinned) or top_hooks() is not None
            outputs = GraphCall(scheduler, kind, sizes).run(
                compiled, plan, args, may_leave
            )
        except BaseException as error:
            scheduler.failed(error)
            raise
        if self._classes and scheduler.watch.is_measuring:
            self._note_logits(outputs)
        return outputs

    def _for_checkpoints(self, traced: Traced) -> Plan:
        if traced.for_checkpoints is None:
            if traced.plans[0].skips_inductor and not is_in_backward():
                traced.plans[0] = traced.compile(traced.plans[0].request)
            defaults = (
                p for p in traced.plans if p.footprint.is_default and not p.accepts
            )
            traced.for_checkpoints = next(defaults, traced.plans[0])
        return traced.for_checkpoints

    def _note_logits(self, outputs: Sequence[Any]) -> None:
        trained = [t for t in outputs if isinstance(t, Tensor) and t.requires_grad]
        wide = (t for t in trained if t.dim() > 1 and t.shape[-1] in self._classes)
        found = words.Logits(bytes_of(wide), any(not each.dim() for each in trained))
        self._training.logits = max(self._training.logits, found)


def _is_checkpointed() -> bool:
    """Say whether the script's own hooks, or its checkpoint, get what is saved."""
    run = state.run.get()
    while run is not None and run.checkpoint is None:
        run = run.outer
    top = top_hooks()
    is_foreign = top is not None and not hasattr(
        getattr(top.pack, "__self__", 0), "has_hooks"
    )
    return run is not None or is_foreign or is_run_again()


def _is_trained(given: Tensor) -> bool:
    return isinstance(given, nn.Parameter) or (given.requires_grad and given.is_leaf)


def _is_a_weight(given: Tensor) -> bool:
    """Dynamo marks a module's buffers, whose sizes say nothing of the batch."""
    return isinstance(given, nn.Parameter) or hasattr(
        given, "_dynamo_static_input_type"
    )

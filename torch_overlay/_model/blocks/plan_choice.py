"""One call of a block on its way through Dynamo, to one of its trace's plans."""

import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..._graphs.policy.requests import Frugal, Request
from ..._graphs.prediction.footprint import Values
from ..._measure import allocator
from ..._schedule.needs import Sizes
from ..._step.plan_picking import COPIES_TO_COME, pick
from ..._step.plan_requests import first_request
from ..._step.scheduler import Scheduler
from ..._step.traced import Traced
from ..._ways.compiled_call import CompiledCall
from ..._ways.kind import Kind
from ..._ways.late_uses import Outputs
from .eager import pass_of
from .first_pass import trained_bytes
from .last_resort import LastResort
from .refusals import NotCompiled


@dataclass(eq=False)
class TracedBlock:
    traced: Traced
    module: Callable[..., Any]  # Dynamo's graph
    outputs: Outputs
    sizes_of: Callable[[Sequence[Any]], Values]


class CompiledRun:
    """It is ``state.block`` meanwhile."""

    def __init__(
        self,
        scheduler: Scheduler,
        kind: Kind,
        sizes: Sizes,
        block: nn.Module,
        is_checkpointed: bool,
    ) -> None:
        self._scheduler, self._kind, self._sizes = scheduler, kind, sizes
        self._block, self.is_checkpointed = block, is_checkpointed
        self.fuses = False  # as Inductor does
        self.last_resort: LastResort | None = None
        self.may_compile, self.has_traced, self.compile_seconds = True, False, 0.0

    def begin(self) -> None:
        """Raise ``NotCompiled`` if it is too early for a first plan."""
        scheduler, kind = self._scheduler, self._kind
        current = pass_of(scheduler, kind, self._sizes, self._block)
        current.has_checkpoints |= self.is_checkpointed
        kind.is_too_large |= not kind.eager_backwards
        is_early = scheduler.awaits_state or not scheduler.knows(kind)
        if is_early and not (kind.compiled_calls or kind.is_too_large):
            raise NotCompiled(
                "its plan waits for a measured step, with the optimizer's state"
            )
        self._live = scheduler.watch.live_before_a_compile()
        self._since = time.monotonic()

    @property
    def shares_its_generator(self) -> bool:
        """A plan repeats its draws by setting the default generator back."""
        return self._scheduler.device.type == "cpu" and self._kind.met_other_threads

    @property
    def was_taped(self) -> bool:
        """True if a trial has watched a whole eager call of its kind."""
        return self._kind.reads_unsaved is not None

    @property
    def trained_bytes(self) -> int:
        return trained_bytes(self._block)

    def request(self, values: Values) -> Request:
        """Return that of a new trace's first plan."""
        scheduler, kind = self._scheduler, self._kind
        if not scheduler.awaits_state and (agenda := scheduler.eager_agenda(kind)):
            spare = allocator.tuning_bytes(scheduler.device)
            return first_request(agenda, kind, values, spare)
        taken = (
            scheduler.watch.live() + COPIES_TO_COME * kind.count * self.trained_bytes
        )
        return Frugal.first(kind.count, scheduler.watch.limit, taken)

    def note_compile(self, is_only_a_trace: bool = False) -> None:
        self.compile_seconds = time.monotonic() - self._since
        self._scheduler.watch.compiled(self._live, is_only_a_trace)

    def run(self, block: TracedBlock, args: Sequence[Any]) -> Sequence[Any]:
        if self.has_traced:
            self.note_compile()
        scheduler, kind = self._scheduler, self._kind
        given = block.sizes_of(args), self._sizes, args
        on_compile = self.note_compile if self.may_compile else None
        compiled, plan = pick(scheduler, kind, block.traced, given, on_compile)
        if plan is None:
            is_mixed = scheduler.runs_any_compiled(kind)
            raise NotCompiled("" if is_mixed else "eager calls suit the limit better")
        call = CompiledCall(scheduler, kind, self._sizes)
        call.block, call.trusts_inputs = weakref.ref(self._block), self.is_checkpointed
        return call.call(compiled, plan, block.module, block.outputs, args)

"""Running a block, or a function that the script checkpoints, as eager does."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import TracebackType
from typing import Any

import torch
from torch import nn, Tensor

from ..._schedule.needs import Sizes
from ..._state import state
from ..._step.calls import Hold
from ..._step.passes import Pass, Stage, Turn
from ..._step.scheduler import Scheduler
from ..._ways.changes import watch_if_needed
from ..._ways.hook_stack import Hooks, pop_those_of_calls, top_hooks
from ..._ways.kept_call import KeptCall
from ..._ways.kind import Kind
from ..._ways.retries import stop_retrying
from ..._ways.taped_call import TapedCall
from ..._ways.write_watch import stop_watching
from .first_pass import likely_need


class EagerRun:
    """A context around the script's code, which is ``state.run`` meanwhile.

    It is one call, or a row of them if the script checkpoints parts of a block.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        kind: Kind,
        given: Sequence[Tensor],
        module: nn.Module | None,
        checkpoint: Hooks | None = None,
    ) -> None:
        self._scheduler, self.kind, self._given = scheduler, kind, given
        self.module, self.checkpoint = module, checkpoint
        self.sizes = sizes_of(given)
        self.call: Any = None
        self.was_checkpointed = False  # by a checkpoint that is skipped
        self.is_trial = False  # of whether its kind can be compiled
        self.is_whole_model = False
        self.blocks: list[tuple[Kind, int, int]] = []  # each with its span of steps
        self._calls = 0
        self._first_node: int | None = None  # of the call that is open
        self._turn: Turn | None = None

    def __enter__(self) -> "EagerRun":
        self.outer: EagerRun | None = state.run.get()
        self._pass = pass_of(self._scheduler, self.kind, self.sizes, self.module)
        is_first = (
            self._scheduler.passes == 1 and not self._pass.forwards.run[self.kind]
        )
        if is_first and self.module is not None and not self.is_whole_model:
            self._scheduler.foresee(likely_need(self.module, self._given))
        self._announce()
        self._open()
        state.run.set(self)
        return self

    def __exit__(
        self, _: object, error: BaseException | None, __: TracebackType | None
    ) -> None:
        # After Ctrl-C, a checkpoint's generator may be closed much later.
        if state.run.get() is self:
            state.run.set(self.outer)
        self._given = ()
        if error is not None:
            self._close()
            self._scheduler.failed(error)
        elif self._turn is not None or self._has_begun:
            self._end()
        else:
            self._close()
        watch_if_needed()

    @property
    def steps(self) -> int:
        return len(self.call.tape.steps) if isinstance(self.call, TapedCall) else 0

    @property
    def is_on_top(self) -> bool:
        """False inside the script's own mode or hooks, which must be left first."""
        top, call = top_hooks(), self.call
        if isinstance(call, TapedCall) and call.tape.is_on and not call.tape.is_on_top:
            return False
        return top is None or getattr(top.pack, "__self__", top) is call

    @contextmanager
    def checkpointed(
        self, stock: AbstractContextManager[None], given: Any
    ) -> Iterator[None]:
        """Give a checkpoint within the block one call, and what follows another."""
        if self._has_begun:
            self._end()
        else:
            self._close()
        if self._turn is None:
            self._announce()
        own = self._given
        with stock:
            # A selective checkpoint has a mode of its own.
            if torch._C._len_torch_dispatch_stack():
                self.kind.leave_alone("it has a selective checkpoint")
            self.checkpoint, self._given = top_hooks(), given
            try:
                self._open()
                yield
                self.checkpoint, self._given = None, own
                self._end()
            except BaseException:
                self.checkpoint, self._given = None, own
                self._close()
                pop_those_of_calls()  # or the checkpoint would pop ours for its own
                raise
        self._open()  # it gets a turn only if it has a backward

    def before_a_module(self, is_head: bool) -> None:
        """Divide a model that has no blocks, since a backward remakes a call at once.

        The k-th call saves k tensors, so the peak grows as the depth's square root.
        """
        if self.call is None or self.checkpoint or not self.is_on_top:
            return
        if is_head:
            self._end()
            self._first_node = None
        elif (
            isinstance(self.call, TapedCall)
            and self.call.tensors_saved > self._calls + 1
        ):
            self._end()
            self._announce()
            self._open()

    def stop_taping(self, cause: str) -> None:
        if self.call is not None:
            self.call.stop_taping(cause)
        if self.outer is not None:
            self.outer.stop_taping(cause)

    def step_aside(self, cause: str) -> None:
        """Take our hooks and mode off, for code that refuses to run under them."""
        if self.call is not None and self.checkpoint is None and self.is_on_top:
            self.stop_taping(cause)
            self.call.remove_hooks()

    @property
    def _has_begun(self) -> bool:
        """Say whether autograd has recorded anything since the call was opened."""
        return self._first_node not in (None, torch.autograd._get_sequence_nr())

    def _announce(self) -> None:
        kind = self.kind
        self._turn = self._scheduler.before_forward(
            kind, self.sizes, kind.forward_estimate
        )
        self._latest = self._turn
        if (heap := self._scheduler.watch.heap) and kind.timing:
            heap.note_ops(kind.timing[0].ops)

    def _open(self) -> None:
        kind, checkpoint = self.kind, self.checkpoint
        self._first_node = torch.autograd._get_sequence_nr()
        is_checkpointed = self.was_checkpointed or checkpoint is not None
        self._pass.has_checkpoints |= is_checkpointed
        hold = self._scheduler.hold_for(self._latest, checkpoint is not None)
        # A whole model is divided by what its tape saves, in the same way in each pass.
        if self.is_trial or (self.is_whole_model and self._pass.stage > Stage.AMPLE):
            hold = Hold.TAPED
        is_left = kind.why_left_alone if checkpoint else hold is Hold.BARE
        if self.was_checkpointed:
            kind.has_checkpoints = False
        if is_left and checkpoint:
            self._pass.forwards.again[kind] += self.sizes[0]
        is_nested = self.outer is not None and self.outer.call is not None
        is_taped = hold is Hold.TAPED and not (is_nested or kind.why_not_replayed)
        # Without a tape, the copy within each cast would be reported.
        if (is_left or not is_taped) and not (kind.writes_to_inputs or is_nested):
            stop_watching()
        if is_left:
            return
        way = TapedCall if is_taped else KeptCall
        self.call = call = way(self._scheduler, kind, self.sizes, checkpoint)
        call.block = None if self.module is None else weakref.ref(self.module)
        call.trusts_inputs, call.is_trial = is_checkpointed, self.is_trial
        self._calls += 1
        call.is_nested = self.outer is not None
        if self._scheduler.watch.is_measuring:
            call.note_arguments(self._given)
        if checkpoint is not None:
            kind.has_checkpoints = True
            call.is_lean = self._latest.is_lean and not self.is_trial
        call.open(self._given)

    def _close(self) -> Any:
        """Return the call, if autograd holds anything of it."""
        call, self.call = self.call, None
        return call if call is not None and call.close() else None

    def _end(self) -> None:
        call = self._close()
        if self._turn is None:
            self._announce()
        self._turn = None
        self._scheduler.after_forward(self._latest, call)


def pass_of(
    scheduler: Scheduler, kind: Kind, sizes: Sizes, module: nn.Module | None
) -> Pass:
    """Note that a call comes, which may begin a pass."""
    stop_retrying()
    state.weights.note_training(module)
    return scheduler.begin(kind, sizes)


def tensors_among(*groups: Any) -> list[Tensor]:
    """A pytree would be slower, and would look into a script's own classes."""
    found: list[Tensor] = []
    for group in groups:
        for each in group:
            if isinstance(each, Tensor):
                found.append(each)
            elif type(each) in (tuple, list):
                found += tensors_among(each)
            elif type(each) is dict:
                found += tensors_among(each.values())
    return found


def sizes_of(tensors: Sequence[Tensor]) -> Sizes:
    """The shape is that of the activations, where they can be told from a mask."""
    counts = [
        (each.requires_grad, each.numel(), -place) for place, each in enumerate(tensors)
    ]
    if not counts:
        return (0,)
    main = tensors[-max(counts)[2]]
    return sum(count for _, count, _ in counts), *([] if main.is_nested else main.shape)

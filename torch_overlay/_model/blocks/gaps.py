"""Taping the code between blocks, in a pass that may need checkpoints to span them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..._state import state
from ..._step.training import Training
from ..._ways.gap_call import GapCall
from ..._ways.hook_stack import top_hooks
from ..._ways.kind import Kind


@dataclass(eq=False)
class Owner:
    """Stands for the forward of a module that calls blocks. No tape outlasts it."""

    training: Training
    kind: Kind
    forward: Callable[..., Any] | None  # what else stands for it

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        token = state.gaps.set(gaps := _Gaps(self))
        try:
            if self.forward is None:
                return module.forward(*args, **kwargs)
            return self.forward(module, *args, **kwargs)
        finally:
            gaps.close()
            state.gaps.reset(token)


class _Gaps:
    def __init__(self, owner: Owner) -> None:
        self._owner = owner
        self.call: GapCall | None = None

    def open(self) -> None:
        """Only on empty stacks, so that none of the script's contexts ends under it."""
        for scheduler in self._owner.training.schedulers.values():
            current = scheduler.current
            if current is None or current.is_over or not current.tapes_gaps:
                continue
            is_alone = not (torch._C._len_torch_dispatch_stack() or top_hooks())
            if is_alone and torch.is_grad_enabled() and state.run.get() is None:
                self.call = GapCall(scheduler, self._owner.kind, current.sizes)
                self.call.open()

    def close(self) -> None:
        if (call := self.call) is not None and call.step_out():
            self.call = None
            if not call.is_empty:
                call.close()
                call.scheduler.add(call)


def open_a_gap() -> None:
    if (gaps := state.gaps.get()) is not None and gaps.call is None:
        gaps.open()


def close_the_gap() -> None:
    if (gaps := state.gaps.get()) is not None:
        gaps.close()

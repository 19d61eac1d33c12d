"""Leaving nothing behind after an exception from a signal.

Ctrl-C may come within our own entering or leaving, which then stop halfway. So the
outermost of our frames looks at the thread's stacks themselves.
"""

from typing import Any

import torch

from ..._state import state
from ..._ways.changes import watch_if_needed
from ..._ways.hook_stack import pop_those_of_calls, top_hooks
from ..._ways.tape import Tape


def unwind(gaps: Any, error: BaseException) -> None:
    """``gaps`` is what ``state.gaps`` was in that frame."""
    _remove_our_modes()
    _remove_our_hooks()
    state.run.set(None)
    state.block.set(None)
    state.skips_a_checkpoint.set(False)
    state.gaps.set(gaps)
    if gaps is not None:
        gaps.call = None
    if state.regions is not None:
        for scheduler in list(state.regions.training.schedulers.values()):
            scheduler.failed(error)
    watch_if_needed()


def _remove_our_modes() -> None:
    depth = torch._C._len_torch_dispatch_stack()
    if not any(type(torch._C._get_dispatch_stack_at(n)) is Tape for n in range(depth)):
        return
    for mode in [torch._C._pop_torch_dispatch_stack(None) for _ in range(depth)][::-1]:
        if type(mode) is Tape:
            mode.abandon()
        else:
            torch._C._push_on_torch_dispatch_stack(mode)


def _remove_our_hooks() -> None:
    others = []
    pop_those_of_calls()
    while (top := top_hooks()) is not None:
        torch._C._autograd._pop_saved_tensors_default_hooks()
        others.append(top)
        pop_those_of_calls()
    for each in reversed(others):
        torch._C._autograd._push_saved_tensors_default_hooks(*each)

"""Leaving nothing behind after an exception from a signal.

Ctrl-C may come within our own entering or leaving, which then stop halfway. So the
outermost of our frames looks at the thread's stacks themselves.
"""

from typing import Any

from ..._state import state
from ..._ways.changes import watch_if_needed
from ..._ways.hook_stack import remove_hooks
from ..._ways.kept_call import KeptCall
from ..._ways.tape import remove_tapes


def unwind(gaps: Any, error: BaseException) -> None:
    """``gaps`` is what ``state.gaps`` was in that frame."""
    for tape in remove_tapes():
        tape.abandon()
    remove_hooks(lambda owner: isinstance(owner, KeptCall))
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

"""The script's code between two blocks, taped so that a span can cross it."""

from typing import Any

import torch

from .call_inputs import Input
from .hook_stack import remove_hooks
from .tape import remove_tapes
from .taped_call import TapedCall


class GapCall(TapedCall):
    """It keeps what it saves, and is replayed only for a later block's input."""

    is_between_blocks = True

    def step_out(self) -> bool:
        """Leave the stacks of modes and hooks, from under any of the script's.

        Return False while the script has taken our mode off, and will put it back.
        """
        if self.tape.is_on:
            depth = torch._C._len_torch_dispatch_stack()
            if (
                self.tape.depth
                or not depth
                or torch._C._get_dispatch_stack_at(0) is not self.tape
            ):
                return False
            remove_tapes()
            self.tape.stop()
        remove_hooks(lambda owner: owner is self)
        return True

    def needs(self, holder: Any) -> bool:
        return type(holder) is not Input

    def _keep_starts(self) -> None:
        self.tape.retained.clear()

    def _sort_out(self) -> None:
        self._droppable = set()
        if self.tape.has_collectives:
            self.forget_the_forward()

    def _prepare(self) -> bool:
        """The chain makes sure of the activations, which are too large to copy."""
        self._pinned = []
        with torch._C.DisableTorchFunction():
            for each in self.tape.inputs:
                is_whole = (
                    each.is_present and each.is_current and not each.is_activation
                )
                if is_whole and each.is_at_risk(self.sizes[0]):
                    each.keep_a_copy(self.scheduler.copies)
        return True

    def _trial_passes(self, value: Any, storage: Any) -> bool:
        """Each gap may run other code, so a trial of one would prove nothing."""
        return True

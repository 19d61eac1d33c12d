"""A call that is replayed, and what it does as its memory is about to change.

See NOTE [What a backward reads].
"""

import torch
from torch import Tensor, UntypedStorage

from .._runtime.checksums import span_of
from .call_inputs import Change, Input
from .proven_call import ProvenCall
from .saved import Saved
from .values import seen_as, Value


class TapedCall(ProvenCall):
    def before_a_change(self, storages: set[int], change: Change) -> None:
        read = [
            each
            for each in self.tape.inputs
            if each.is_present and id(each.storage()) in storages
        ]
        minding = [each for each in read if each.minds(change)]
        if self.trusts_inputs:
            if change.is_a_write or minding:
                self._leave_to_the_checkpoint()
            return
        for value in list(self._holders):
            if (storage := value.storage()) is not None and id(storage) in storages:
                self._keep_for_good(value)
                if change.is_a_write:  # a plan might make it again, without the change
                    self.kind.bar_compiling("the script changes a tensor that it saved")
        if self._rereads is not None and not change.is_a_write:
            self._rereads.add(each for each in read if each not in minding)
        if self._can_afford(minding):
            for each in minding:
                if each.is_current and not each.is_freed:
                    each.keep_a_copy(self.scheduler.copies)

    def before_a_swap(self, tensor: Tensor) -> None:
        super().before_a_swap(tensor)
        if not self._is_closed:
            return self.tape.before_a_swap(tensor)
        read = [each for each in self.tape.inputs if each.tensor is tensor]
        if read and self.trusts_inputs:
            self._leave_to_the_checkpoint()
        # Autograd may hold the old memory too, as it does a linear layer's.
        elif self._can_afford([each for each in read if not each.is_saved]):
            for each in read:
                each.pin()

    def begin_backward(self) -> None:
        if self.is_trial and self._rereads is not None:
            unsaved = (e for e in self.tape.inputs if e.is_weight and not e.is_copy)
            if any(e.was_written for e in unsaved) or self._rereads.have_changed():
                self.kind.bar_compiling(
                    "its weights or inputs change before the backward"
                )
        super().begin_backward()

    def _can_afford(self, inputs: list[Input]) -> bool:
        """Say whether to hold these as they are. Otherwise, restore what needs them."""
        self._copied += sum(span_of(e.tensor) * e.tensor.itemsize for e in inputs)
        if any(each.is_weight for each in inputs):
            self.kind.bar_compiling("its weights or inputs change before the backward")
        # A graph that was retained may never be used again, so it gets no more memory.
        if not inputs or self._copied <= (
            self.most_held if self._task < 0 else self.dropped
        ):
            return True
        self.restore()
        self.forget_the_forward()
        return False

    def _leave_to_the_checkpoint(self) -> None:
        """One that was skipped, for a compile, is made up for by a whole replay."""
        super()._leave_to_the_checkpoint()
        if self.checkpoint is None and self.trusts_inputs and self._is_closed:
            self.stop_remaking()
            self.bring_back()
            self._let_go_of(self._droppable)
            self._replay_time = self.timing().rerun
            self._follows_changes = True

    def _keep_for_good(self, value: Value) -> None:
        """The script holds a saved value, and its backward must see it change."""
        whole = torch.empty(0, dtype=torch.uint8, device=value.storage().device)  # type: ignore[union-attr]
        whole.set_(value.storage())  # type: ignore[arg-type]
        holders = [saved for known in self._holders[value] if (saved := known())]
        for saved in holders:
            if saved.tensor is None and (own := saved.scripts_own()) is not None:
                saved.tensor, saved.version = own.detach(), saved.original[1]
            elif saved.tensor is None:
                saved.tensor = seen_as(whole, saved.view)
                saved.version = saved.tensor._version
        if value in self._gone:
            self._gone.remove(value)
            self._note_dropped(-value.bytes)
        if self.tape.opaque or any(each.was_written for each in self.tape.inputs):
            self.restore()  # replays may have to start from it
            self.forget_the_forward()
        value.is_last = False
        self._droppable.discard(value)

    def _follow(self, saved: Saved, tensor: Tensor) -> None:
        if saved.view and type(value := saved.view[0]) is Value:
            holders = self._holders[value]
            holders[:] = [known for known in holders if known() is not saved]
        super()._follow(saved, tensor)

    def _storages_read(self) -> list[UntypedStorage]:
        values = [s for each in self._holders if (s := each.storage()) is not None]
        return super()._storages_read() + values

"""Making sure that a call's inputs are as they were, when its backward reads them."""

import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from torch import nn, Tensor
from torch.utils.weak import TensorWeakRef

from .._runtime.checksums import checksum
from .._state import state
from .call_inputs import Input
from .kind import Kind


# One call in so many has all of its inputs checked. A prime reaches each block in turn.
_CALLS_FOR_AN_AUDIT = 61


class Rereads:
    """Checksums of the inputs that may change unheard of, as a forward ends."""

    def __init__(self, call: Any, inputs: Sequence[Input]) -> None:
        self._scheduler = scheduler = call.scheduler
        self._sums: dict[Input, Tensor] = {}
        is_audited = call.is_trial or scheduler.passes <= 1
        if is_audited or not call.number % _CALLS_FOR_AN_AUDIT:
            self.add(inputs)
        else:
            self.add(e for e in inputs if e.is_present and _may_change_unheard(e))

    def add(self, inputs: Iterable[Input]) -> None:
        for each in inputs:
            is_here = each.is_present and each.tensor.device == self._scheduler.device
            if is_here and not (each.is_freed or each in self._sums):
                self._sums[each] = checksum(each.tensor)

    def have_changed(self) -> bool:
        """This waits for the device."""
        return not all(was.equal(checksum(e.tensor)) for e, was in self._at_risk())

    def check(self, read: Collection[Input] | None, kind: Kind, block: Any) -> None:
        """Have the backward raise if any that it reads has changed."""
        for each, before in self._at_risk():
            if read is None or each in read:
                tensor = each.tensor
                facts = kind, block, TensorWeakRef(tensor), tensor.shape
                error = functools.partial(_error_for, *facts)
                self._scheduler.guard.comparisons.add(before, checksum(tensor), error)

    def _at_risk(self) -> list[tuple[Input, Tensor]]:
        pairs = self._sums.items()
        return [(e, was) for e, was in pairs if not e.is_copy and e.tensor is not None]


def _may_change_unheard(given: Input) -> bool:
    return given.is_volatile or given.storage() in state.refilled


def changed_error(
    kind: Kind, block: Any, tensor: Tensor | None, shape: Any
) -> Exception:
    """``block`` is a weak reference to the module, or None."""
    module: nn.Module | None = block and block()
    named = [*module.named_parameters(), *module.named_buffers()] if module else []
    own = (tensor, None if tensor is None else tensor._base)
    names = (name for name, each in named if any(each is t for t in own))
    what = next(names, f"an input of shape {list(shape)}")
    return RuntimeError(
        f"torch_overlay: {what} of {kind.label} changed between the forward and the "
        "backward, through a pointer, another thread or compiled code. The backward "
        "needs it to recompute what memory_limit had no room for. The "
        "gradients of this backward are not valid. Change it after the backward, or "
        "raise memory_limit."
    )


def _error_for(kind: Kind, block: Any, tensor: Any, shape: Any) -> Exception:
    return changed_error(kind, block, tensor(), shape)

"""Making sure that a call's inputs are as they were, when its backward reads them."""

import functools
import weakref
from collections.abc import Collection, Sequence
from typing import Any

from torch import nn, Tensor

from .._step.blocks.scheduler import Scheduler
from .call_inputs import checksums, Input
from .kind import Kind


class Rereads:
    """Checksums of the inputs that are on the scheduler's device, as a forward ends."""

    def __init__(self, scheduler: Scheduler, inputs: Sequence[Input]) -> None:
        self._scheduler = scheduler
        self._inputs = [
            each
            for each in inputs
            if each.tensor.device == scheduler.device
            and not (each.is_copy or each.is_lost or each.is_freed)
        ]
        self._shapes = [each.tensor.shape for each in self._inputs]
        self._sums = (
            checksums([each.tensor for each in self._inputs]) if self._inputs else None
        )

    def have_changed(self) -> bool:
        """This waits for the device."""
        places = [n for n, each in enumerate(self._inputs) if not each.is_copy]
        return bool(places) and not self._sums_at(places).equal(self._now(places))

    def check(self, read: Collection[Input] | None, kind: Kind, block: Any) -> None:
        """Have the backward raise if any that it reads has changed."""
        places = [
            place
            for place, each in enumerate(self._inputs)
            if (read is None or each in read) and not each.is_copy
        ]
        if places:
            tensors = [weakref.ref(self._inputs[place].tensor) for place in places]
            shapes = [self._shapes[place] for place in places]
            error_for = functools.partial(_error_at, kind, block, tensors, shapes)
            pair = self._sums_at(places), self._now(places)
            self._scheduler.comparisons.add(*pair, error_for)

    def _sums_at(self, places: list[int]) -> Tensor:
        assert self._sums is not None
        return self._sums if len(places) == len(self._inputs) else self._sums[places]

    def _now(self, places: list[int]) -> Tensor:
        return checksums([self._inputs[place].tensor for place in places])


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
        "backward, which needs it to recompute what memory_limit had no room for. The "
        "gradients of this backward are not valid. Change it after the backward, or "
        "raise memory_limit."
    )


def _error_at(
    kind: Kind, block: Any, tensors: Any, shapes: Any, place: int
) -> Exception:
    return changed_error(kind, block, tensors[place](), shapes[place])

"""Keeping a weight's present values for logits that may be read much later.

Copy-on-write spares a copy of the weight in each step. It is used where its hazards are
known to be absent, and ends with the last logits, or before a write that it would miss.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ..._gradients.accumulator import may_add
from ..._gradients.streams import is_on_the_default_stream
from ..._state import state
from .list_writes import watch_list_writes


class Snapshots:
    """Those of one head."""

    def __init__(self, weight: Tensor | None, is_tied: bool) -> None:
        self._is_tied = is_tied
        self._storage = _storage_of(weight)
        self._sharers: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._is_shared = False

    def take(self, weight: Tensor, shares: bool) -> Tensor:
        """Autograd tracks the snapshot."""
        if shares and state.weights.active:
            state.weights.accesses.before_a_mark(weight.untyped_storage())
        copy = _Snapshot.apply(weight, self._is_tied, shares)
        if shares:
            self._sharers.add(copy.untyped_storage())
            self._is_shared = True
            if weight.is_cuda:
                watch_list_writes(end_sharing)
        return copy

    def part(self, storage: UntypedStorage | None = None) -> None:
        """End the sharing, unless ``storage`` is given and is not the weight's."""
        own = self._storage()
        if self._is_shared and (storage is None or storage is own):
            # The snapshots go first, so that the weight keeps its address.
            for each in (*self._sharers, own):
                if each is not None:
                    _own_its_memory(each)
            self._sharers, self._is_shared = weakref.WeakSet(), False

    def part_if_unused(self) -> None:
        if not self._sharers:
            self.part()

    def can_share(self, weight: Tensor) -> bool:
        storage = weight.untyped_storage()
        # Sharding that gathers it anew for each call frees it by record_stream(), which
        # ignores shared memory.
        if storage is not self._storage():
            self.part()
            self._storage = _storage_of(weight)
            return False
        # It takes a whole storage, which PyTorch's allocator must own.
        if not storage.resizable() or storage.nbytes() != weight.nbytes:
            return False
        if weight.is_cpu:
            return not storage.is_shared()
        # The copy is made on whichever device and stream are then current.
        is_current = weight.device.index == torch.cuda.current_device()
        return is_current and is_on_the_default_stream(weight)


def end_sharing(storage: UntypedStorage | None = None) -> None:
    """Do so for the head whose weight has this storage, or else for all."""
    for head in state.regions.heads if state.regions is not None else ():
        head.snapshots.part(storage)


def _storage_of(weight: Tensor | None) -> Callable[[], UntypedStorage | None]:
    is_plain = type(weight) in (Tensor, torch.nn.Parameter)
    return weakref.ref(weight.untyped_storage()) if is_plain else lambda: None  # type: ignore[union-attr]


def _own_its_memory(storage: UntypedStorage) -> None:
    """Asking for a pointer to write to makes the copy, if another still shares it."""
    with torch.cuda.device(storage.device if storage.device.type == "cuda" else -1):
        storage.data_ptr()


class _Snapshot(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, is_tied: bool, shares: bool) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.is_tied = is_tied
        return weight._lazy_clone() if shares else weight.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        """Add a tied head's gradient to ``grad`` now, so that it is held once."""
        receiver = ctx.next_functions[0][0]
        if gradient is None or not ctx.is_tied or not may_add(receiver, gradient):
            return gradient, None, None
        leaf = receiver.variable
        if leaf.grad is None and leaf.stride() == gradient.stride():
            leaf.grad = gradient
        else:
            receiver(gradient)
        return None, None, None

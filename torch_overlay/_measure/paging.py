"""An optimizer's paged state, which is on the GPU and outside PyTorch's allocator.

It is managed memory, which the driver moves to the host when anything else needs the
room. Without room of its own, it crosses the link in both directions in every step.
"""

import weakref
from collections import Counter

import torch


class PagedState:
    """bitsandbytes marks such optimizers and tensors, which PyTorch puts on the CPU."""

    def __init__(self) -> None:
        # Each optimizer's count of parameters with state, and its bytes on each GPU.
        self._known: weakref.WeakKeyDictionary[object, tuple[int, Counter[int]]]
        self._known = weakref.WeakKeyDictionary()

    def note_update(self, optimizer: torch.optim.Optimizer) -> None:
        is_known = self._known.get(optimizer, [0])[0] == len(optimizer.state)
        if is_known or not getattr(optimizer, "is_paged", False):
            return
        sizes = Counter[int]()
        for weight, own in optimizer.state.items():
            paged = (t for t in own.values() if getattr(t, "is_paged", False))
            sizes[weight.get_device()] += sum(each.nbytes for each in paged)
        self._known[optimizer] = len(optimizer.state), sizes

    def bytes_on(self, device: torch.device) -> int:
        return sum(sizes[device.index] for _, sizes in self._known.values())

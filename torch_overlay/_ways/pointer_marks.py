"""Noticing that a kernel outside the dispatcher has taken a pointer to write through.

A storage that is marked copy-on-write, and shared with nothing, loses that mark as soon
as any code asks for such a pointer. It costs no copy and no launch, and its address
stays. A marked storage cannot be resized and ignores ``record_stream``, so marks are
off during any op but the plainest, and end with the tape.
"""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch._C import _is_cow_tensor as has_a_mark  # type: ignore[attr-defined]

from .._runtime.callbacks import aside
from .values import Value


def mark(tensor: Tensor) -> bool:
    """Return False if its allocator allows none. Call it below autograd."""
    try:
        torch._lazy_clone(tensor)
    except RuntimeError:
        return False
    return True


def unmark(value: Value) -> None:
    if value.is_marked and (storage := value.storage()) is not None:
        storage.data_ptr()
    value.is_marked = False


def unmarked_by_others(values: Iterable[Value]) -> list[Value]:
    """End all marks, and return the values that had lost theirs."""
    probes: dict[torch.device, Tensor] = {}
    found = []
    with aside(), torch._C.DisableTorchFunction():
        for value in values:
            if value.is_marked and (storage := value.storage()) is not None:
                if (probe := probes.get(device := storage.device)) is None:
                    probe = torch.empty(0, dtype=torch.uint8, device=device)
                    probes[device] = probe
                if not has_a_mark(probe.set_(storage)):
                    found.append(value)
                unmark(value)
    return found

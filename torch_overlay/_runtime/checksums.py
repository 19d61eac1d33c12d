"""Noticing that a tensor's bits have changed, even by a write that moves no version."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._graphs.rewrites import arithmetic
from .engine import is_in_backward


# Words are added up by their place modulo this prime, so that moving them shows too.
_LANES = 127
MOST_BYTES = 2 * 8 * _LANES  # of one
_INTEGERS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


def checksum(tensor: Tensor) -> Tensor:
    """Return a few bytes. Sums of integers are exact in any order."""
    with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowAutograd():
        # What lies between a slice's elements may change.
        if (count := span_of(tensor)) > tensor.numel():
            tensor, count = tensor.contiguous(), tensor.numel()
        start, size = tensor.storage_offset() * tensor.itemsize, count * tensor.itemsize
        width = next(each for each in _INTEGERS if not (start | size) % each)
        words = torch.empty(0, dtype=_INTEGERS[width], device=tensor.device)
        words.set_(tensor.untyped_storage(), start // width, [size // width], [1])
        rows, rest = divmod(len(words), _LANES)
        if rows < 2:
            return words.clone().view(torch.uint8)
        # A sum in the words' own width makes no wider copy of them.
        sums = words[rest:].view(rows, _LANES).sum(0, dtype=words.dtype)
        sums[:rest] += words[:rest]
        return sums.view(torch.uint8)


def span_of(tensor: Tensor) -> int:
    """Return how many elements of its storage lie between its first and its last."""
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride()))


class Comparisons:
    """On a GPU it compares as a backward ends, so that it waits only once."""

    def __init__(self) -> None:
        self._pending: list[tuple[Tensor, Tensor, Callable[[], Exception]]] = []

    def add(self, before: Tensor, now: Tensor, error: Callable[[], Exception]) -> None:
        if before.shape != now.shape:
            raise error()
        self._pending.append((before, now, error))
        if is_in_backward() and arithmetic.of(now.device).is_gpu:
            torch.autograd.Variable._execution_engine.queue_callback(self.compare)
        else:
            self.compare()

    def compare(self) -> None:
        pending, self._pending = self._pending, []
        if not pending:
            return
        befores, nows, _ = zip(*pending)
        if not torch.equal(torch.cat(befores), torch.cat(nows)):
            raise next(e() for before, now, e in pending if not before.equal(now))

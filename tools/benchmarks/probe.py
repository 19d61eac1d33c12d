"""Comparing a step with eager's: its peak, what it recomputes, and its gradients.

Peak is the most bytes live during forward and backward, above what was live before.
Recomputation is the FLOPs beyond an eager step's, over the forward's.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import nn, Tensor
from torch_overlay._cli.probe import observe


class Step(NamedTuple):
    peak: int
    recomputed: float
    gradient_error: float


class Probe:
    """Compares steps with an eager step of ``model``, which returns a loss."""

    def __init__(self, model: nn.Module, batch: Sequence[Tensor]) -> None:
        self.model, self.batch = model, batch
        model.zero_grad()
        _, self.forward_flops = self._observe(lambda: model(*batch))
        _, self.eager_flops = self._observe(lambda: model(*batch).backward())
        self.expected = self._take_gradients()

    def measure(self, loss: Callable[..., Tensor]) -> Step:
        """Measure one step of ``loss``, after one to warm it up."""
        loss(*self.batch).backward()
        self.model.zero_grad()
        peak, flops = self._observe(lambda: loss(*self.batch).backward())
        error = (self._take_gradients() - self.expected).abs().max()
        recomputed = (flops - self.eager_flops) / max(self.forward_flops, 1)
        return Step(peak, recomputed, (error / self.expected.abs().max()).item())

    def _take_gradients(self) -> Tensor:
        gradients = [w.grad for w in self.model.parameters() if w.grad is not None]
        self.model.zero_grad()
        return torch.cat([gradient.flatten().cpu() for gradient in gradients])

    def _observe(self, work: Callable[[], object]) -> tuple[int, int]:
        return observe(work, self.batch[0].is_cuda)

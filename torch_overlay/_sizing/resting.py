"""What a model holds between steps, and during the optimizer's update."""

from collections import Counter
from typing import Any, NamedTuple

from torch import nn

from .explain.frontier import TracedWeight
from .explain.optimizers import optimizer_bytes, OptimizerBytes
from .quantized import weight_bytes


class Resting(NamedTuple):
    """One rank's bytes."""

    weights: int  # with the buffers
    trained: int  # of the weights, and so of their gradients
    state: int  # of the optimizer
    update: int  # the gradients, and the optimizer's temporaries

    @property
    def least(self) -> int:
        """No batch is small enough to need less."""
        return self.weights + self.state + self.update


def resting_of(
    models: list[nn.Module], optimizer: Any, ranks: int, on_gpu: bool
) -> Resting:
    """Only the first model is trained. Every rank has all of the buffers."""
    weights = {w: name for model in models for name, w in model.named_parameters()}
    buffers = {each for model in models for each in model.buffers()}
    trained = [each for each in models[0].parameters() if each.requires_grad]
    if not trained:
        raise ValueError("the model has no weight that requires a gradient")
    counts = Counter(
        TracedWeight(tuple(each.shape), str(each.dtype).removeprefix("torch."))
        for each in trained
    )
    state, update = _for_many(optimizer, counts, on_gpu)
    return Resting(
        sum(weight_bytes(n, w) for w, n in weights.items()) // ranks
        + sum(b.nbytes for b in buffers),
        sum(each.nbytes for each in trained) // ranks,
        state // ranks,
        update // ranks,
    )


def _for_many(
    optimizer: Any, counts: Counter[TracedWeight], on_gpu: bool
) -> OptimizerBytes:
    """Every weight of a shape after the second adds as much as the third does."""

    def with_thirds(of_count: int) -> OptimizerBytes:
        few = Counter({w: min(n, 2) + (n == of_count) for w, n in counts.items()})
        return optimizer_bytes(optimizer, list(few.elements()), on_gpu)

    state, update = base = with_thirds(0)
    for count in {each for each in counts.values() if each > 2}:
        more = with_thirds(count)
        state += (count - 2) * (more.state - base.state)
        update += (count - 2) * (more.update_peak - base.update_peak)
    return OptimizerBytes(state, update)

"""What runs on one tile of a head: its matmul, and the function of its logits."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._graphs.rewrites import arithmetic
from .expression import Source, TileProgram


def padding_for(source: Source) -> int:
    """It takes a copy of the weight, which only pays in half precision."""
    hidden = source.hidden
    is_worthwhile = arithmetic.of(hidden.device).is_gpu and hidden.itemsize == 2
    return arithmetic.padding(len(source.weight), hidden.dtype) if is_worthwhile else 0


class Weight:
    """A head's parameters, padded, and in the dtype that autocast gave its logits."""

    def __init__(self, source: Source) -> None:
        dtype, self.classes = source.hidden.dtype, len(source.weight)
        self.padding = padding_for(source)
        self.matrix = source.weight.to(dtype)
        self._bias = None if source.bias is None else source.bias.to(dtype)
        if self.padding:
            self.matrix = F.pad(self.matrix, (0, 0, 0, self.padding))
            if self._bias is not None:
                self._bias = F.pad(self._bias, (0, self.padding))

    def logits(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self.matrix, self._bias)


class LogitsFunction(NamedTuple):
    """Returns a tile's results, then the gradients of the trained products."""

    program: TileProgram
    trained: tuple[int, ...]
    classes: tuple[int, ...]  # of each product, without its padding

    def key(self) -> Any:
        return self.program.key(), self.trained, self.classes

    def __call__(self, *tiles: Tensor) -> list[Tensor]:
        if not self.trained:
            return self._results(*tiles)
        *inputs, seed = tiles
        for place in self.trained:
            inputs[place] = inputs[place].detach().requires_grad_()
        with torch.enable_grad():
            results = self._results(*inputs)
        first, wanted = results[0], [inputs[place] for place in self.trained]
        gradients = torch.autograd.grad(
            first, wanted, seed.view_as(first).to(first.dtype), materialize_grads=True
        )
        return [*(each.detach() for each in results), *gradients]

    def _results(self, *tiles: Tensor) -> list[Tensor]:
        pairs = zip(tiles, self.classes)
        logits = [t if t.shape[1] == count else t[:, :count] for t, count in pairs]
        return listed(self.program(*logits, *tiles[len(logits) :]))


def listed(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)

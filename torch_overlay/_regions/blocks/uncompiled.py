"""Running a kind of block eagerly, with as many runs checkpointed as the limit needs.

The step follows these runs as it does a compiled graph's. They have two plans: to save
everything, and to save nothing.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn, Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from ..._core.prediction.footprint import Values
from ..._step.graphs import Graph, Plan
from ..._step.training import Training
from .recomputed import Recomputer


# A half holds at most this many times what the run saves, until it is measured.
_PEAK_OVER_SAVED = 2
# About the FLOPs behind each saved byte, to weigh these runs against compiled ones.
_TIME_OF_A_BYTE = 100


class UncompiledKind:
    def __init__(self, name: str) -> None:
        self._name, self._recompute = name, Recomputer()
        self._graphs: dict[tuple[Any, int], Graph] = {}

    def __call__(
        self,
        training: Training,
        runs: int,
        block: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        inputs = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
        parameters = list(block.parameters())
        largest = max(inputs or parameters, key=Tensor.numel)
        sizes: Values = tuple(enumerate(max(size, 1) for size in largest.shape))
        controller = training.controller(largest.device)
        if (graph := self._graphs.get((controller, len(sizes)))) is None:
            graph = self._graph(largest.device, runs)
            self._graphs[controller, len(sizes)] = graph
            training.compiled()
        layout = None

        def run(plan: Any, *_: Tensor) -> list[Any]:
            nonlocal layout
            if plan.footprint.is_default:
                result = block.forward(*args, **kwargs)
            else:
                measured = plan.footprint.measured
                note = functools.partial(measured.__setitem__, sizes)
                is_new = not any(_growth(each, sizes) <= 1 for each in measured)
                result = self._recompute(block, args, kwargs, note if is_new else None)
            leaves, layout = tree_flatten(result)
            return _marked(leaves)

        given = [*inputs, *parameters]
        leaves = controller.run(
            graph, sizes, given, lambda p: functools.partial(run, p)
        )
        training.send_warnings()
        assert layout is not None
        return tree_unflatten(leaves, layout)

    def _graph(self, device: torch.device, runs: int) -> Graph:
        measured: dict[Values, int] = {}
        footprints: Any = _Footprint(measured, False), _Footprint(measured, True)
        plans = [Plan(self._name, None, each) for each in footprints]
        return Graph(device, self, runs, plans)


def _growth(old: Values, new: Values) -> float:
    """Return a bound on growth. Attention may grow with the square of a size."""
    ratios = [after / before for (_, before), (_, after) in zip(old, new)]
    return math.prod(ratios) * max([1, *ratios])


@dataclass
class _Footprint:
    """Answers as a graph's ``Footprint`` does, from the runs that were measured."""

    measured: dict[Values, int]
    is_default: bool
    has_checkpoints = accumulates_in_place = retains_graph = depends_on_data = False
    logits_width = 0

    def held(self, sizes: Values) -> int:
        return self.held_by_default(sizes) if self.is_default else 0

    def held_by_default(self, sizes: Values) -> int:
        bounds = (n * _growth(old, sizes) for old, n in self.measured.items())
        return math.ceil(min(bounds, default=0))

    def peak(self, phase: str, sizes: Values) -> int:
        return _PEAK_OVER_SAVED * self.held_by_default(sizes)

    def time(self, sizes: Values) -> float:
        return _TIME_OF_A_BYTE * self.held_by_default(sizes)

    def untiled(self, sizes: Values) -> int:
        return 0

    forward_time, outputs, surely_held = time, untiled, held

    def volume(self, sizes: Values) -> int:
        return math.prod(size for _, size in sizes)

    def growth(self, old: Values, new: Values) -> float:
        return _growth(old, new)


def _marked(leaves: Sequence[Any]) -> list[Any]:
    def is_trained(item: Any) -> bool:
        return isinstance(item, Tensor) and item.requires_grad

    marked = iter(_Mark.apply(*filter(is_trained, leaves)))
    return [next(marked) if is_trained(each) else each for each in leaves]


class _Mark(torch.autograd.Function):
    """Gives a run one node, at which its backward begins."""

    metadata: Any = None  # compiled nodes have this, and the step looks for it

    @staticmethod
    def forward(ctx: Any, *outputs: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        # Unlike views, these may be written to.
        return tuple(each.detach() for each in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        return gradients

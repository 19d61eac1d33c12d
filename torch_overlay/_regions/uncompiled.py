"""Running a kind of block eagerly, with as many runs checkpointed as the limit needs.

The step follows these runs as it does a compiled graph's. They have two plans: to save
everything, and to save nothing.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn, Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from .._core.footprint import Values
from .._core.orders import Share
from .._step.frames import DEFAULT, Frame, Orders, Variant
from .._step.training import Training
from .._step.watcher import Watcher
from .recomputed import Recomputer


# A run's forward holds at most this many times what it saves.
_FORWARD_PEAK = 2


class UncompiledKind:
    def __init__(self, name: str) -> None:
        self._name, self._recompute = name, Recomputer()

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
        watcher, key = (
            training.advisor(largest.device),
            (self, largest.device, len(sizes)),
        )
        assert isinstance(watcher, Watcher)
        if (frame := training.frames.get(key)) is None:
            frame = Frame(self.__call__.__code__, None, largest.device, runs)
            frame.footprints[0] = _Footprint({})  # type: ignore[assignment]
            frame.compiled_for[watcher.orders_for(frame, sizes)] += 1
            frame.owner = type(self._name, (), {})
            training.frames[key] = frame
            training.compiled()
        dropping: Any = frame.footprints[0]
        orders, saved = (
            watcher.orders_for(frame, sizes),
            dropping.held_by_default(sizes),
        )
        keeps = _keeps(orders, saved, watcher.runs_of(frame))
        variant = Variant(frame, self._name, orders, (), sizes, True)
        variant.footprints[0] = _Footprint(dropping.measured, keeps)  # type: ignore[assignment]
        layout = None

        def run(*_: Tensor) -> list[Any]:
            nonlocal layout
            if keeps:
                result = block.forward(*args, **kwargs)
            else:
                note = functools.partial(dropping.measured.__setitem__, sizes)
                is_new = not any(_growth(s, sizes) <= 1 for s in dropping.measured)
                result = self._recompute(block, args, kwargs, note if is_new else None)
            leaves, layout = tree_flatten(result)
            return _marked(leaves)

        leaves = watcher.call(variant, 0, run, [*inputs, *parameters])
        training.send_warnings()
        assert layout is not None
        return tree_unflatten(leaves, layout)


def _keeps(orders: Orders, saved: int, earlier_runs: int) -> bool:
    """The last runs keep their tensors, since the backward frees those first."""
    if not isinstance(share := orders[0], Share):
        return orders == DEFAULT
    between = next(room for room in share.rooms if room.phase == "between")
    own = [room.bytes for room in share.rooms if room.phase == "forward"]
    room = min([between.bytes, *(each - (_FORWARD_PEAK - 1) * saved for each in own)])
    return earlier_runs >= between.copies - room // max(saved, 1)


def _growth(old: Values, new: Values) -> float:
    """Attention may grow with the square of any one size."""
    ratios = [after / before for (_, before), (_, after) in zip(old, new)]
    return math.prod(ratios) * max([1, *ratios])


@dataclass
class _Footprint:
    """Answers as a graph's ``Footprint`` does, from the runs that were measured."""

    measured: dict[Values, int] = field(default_factory=dict)
    keeps: bool = False
    is_default = has_checkpoints = offers_gradients = False

    def held(self, sizes: Values) -> int:
        return self.held_by_default(sizes) if self.keeps else 0

    def held_by_default(self, sizes: Values) -> int:
        bounds = (n * _growth(old, sizes) for old, n in self.measured.items())
        return math.ceil(min(bounds, default=0))

    def untiled(self, sizes: Values) -> int:
        return 0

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

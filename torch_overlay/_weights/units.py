"""The modules whose weights are fetched together, and the order in which they run."""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from .._runtime.weak import SharedWeakSet


@dataclass(eq=False)
class Unit:
    """A block, or a module outside the blocks that has weights of its own."""

    module: weakref.ref[nn.Module]
    is_a_block: bool
    # In a forward. They begin as the model lists them, and then follow what is seen.
    before: "Unit | None" = None
    after: "Unit | None" = None
    # A loss may read a head's weight and never call it, so that follows the last block.
    head: "Unit | None" = None
    model: int = 0

    @property
    def is_the_head(self) -> bool:
        return self.before is not None and self.before.head is self

    @property
    def is_mostly_cast(self) -> bool:
        """True where autocast caches most of its weights, and so not for adapters."""
        sizes = [
            (e.requires_grad and e.dtype is torch.float32, e.numel())
            for e in self.weights()
        ]
        return 2 * sum(n for is_cast, n in sizes if is_cast) > sum(n for _, n in sizes)

    def weights(self) -> Iterator[nn.Parameter]:
        module = self.module()
        return iter(()) if module is None else module.parameters(self.is_a_block)


class Called:
    """The models that have been called, for as long as they live."""

    def __init__(self) -> None:
        self.models = SharedWeakSet[nn.Module]()
        self.units: dict[int, Unit] = {}  # by the id of their module
        self.with_gradients: set[int] = set()  # ids of the models that were called so
        self._owners = weakref.WeakValueDictionary[int, Unit]()  # by a weight's

    def add(
        self,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        is_head: Callable[[nn.Module], bool],
    ) -> None:
        self.models.add(model)
        (
            self.with_gradients.add
            if torch.is_grad_enabled()
            else self.with_gradients.discard
        )(id(model))
        for key, unit in _units_of(model, blocks, is_head).items():
            # The callback has no Python frame, so Dynamo cannot try to compile it.
            forget, module = functools.partial(self.units.pop, key), unit.module()
            unit.module = weakref.ref(module, forget)  # type: ignore[arg-type]
            self.units[key] = unit
            self._owners.update(dict.fromkeys(map(id, unit.weights()), unit))

    def owners_of(self, given: Iterable[object]) -> set[Unit]:
        weights = (each for each in given if isinstance(each, nn.Parameter))
        return set(filter(None, map(self._owners.get, map(id, weights))))

    def clear(self) -> None:
        self.models.clear()
        self.units.clear()


def _units_of(
    model: nn.Module, blocks: Sequence[nn.Module], is_head: Callable[[nn.Module], bool]
) -> dict[int, Unit]:
    """Return them by the id of their module. A lookup reads too little to need one."""
    own = set(map(id, blocks))
    inside = {id(each) for block in blocks for each in block.modules()} - own
    units: dict[int, Unit] = {}
    heads = []
    for module in (each for each in model.modules() if id(each) not in inside):
        is_a_block = id(module) in own
        has_weights = any(each is not None for each in module._parameters.values())
        if is_a_block or (has_weights and not isinstance(module, nn.Embedding)):
            unit = Unit(weakref.ref(module), is_a_block, model=id(model))
            if not is_a_block and is_head(module):
                heads.append((unit, [e for e in units.values() if e.is_a_block]))
            units[id(module)] = unit
    row = [each for each in units.values() if each.is_a_block]
    for earlier, later in itertools.pairwise(row):
        earlier.after, later.before = later, earlier
    for head, earlier_blocks in reversed(heads if row else []):
        last = (earlier_blocks or row)[-1]
        last.head, last.after, head.before = head, head, last
    return units

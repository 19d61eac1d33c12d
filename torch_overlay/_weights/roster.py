"""Which of one GPU's weights, gradients and state stay on it."""

import collections
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from .._runtime.weak import SharedWeakSet
from .._schedule.placement import Load, reserve_for, Role
from .movable import Movable, Place
from .residency import LEAST_BYTES, Residency
from .units import Called


# Until a pass has shown what it needs, the model has this share of the room.
_FIRST_SHARE = 1 / 4


class Entry(NamedTuple):
    load: Load
    movable: Movable | None  # None for a gradient, which comes and goes
    weight: Any = None  # then, its own


class Roster:
    """Call its methods while the residency is ``working``."""

    def __init__(self, residency: Residency, called: Called) -> None:
        self._residency, self._called = residency, called
        self.optimizers = SharedWeakSet[Optimizer]()  # that have stepped
        self._resting_gradients: set[int] = set()  # by the ids of their weights
        self.reserve = 0  # the bytes that it may take of the device, with the window
        self.looks_ahead = True  # False if there is no room for the next unit
        self.is_settled = False  # by a schedule's times, since anything was added

    def add(self, weight: Tensor) -> list[Movable]:
        """Return those that hold it, with the scales that bitsandbytes keeps aside."""
        residency = self._residency
        role = Role.TRAINED if weight.requires_grad else Role.FROZEN
        if found := residency.of(weight, role):
            scales = getattr(getattr(weight, "quant_state", None), "absmax", None)
            found += residency.of(scales, role)
        return found

    def gradient_of(self, weight: Tensor) -> list[Movable]:
        if not weight.is_leaf or (gradient := weight.grad) is None:
            return []
        return self._residency.of(gradient, Role.GRADIENT)

    def state_in(self, state: Any) -> list[Movable]:
        of = self._residency.of
        return [each for leaf in tree_leaves(state) for each in of(leaf, Role.STATE)]

    def leaving_gradients(self, weights: Iterable[Tensor] | None) -> Iterator[Movable]:
        for weight in self._weights() if weights is None else weights:
            found = self.gradient_of(weight)
            if id(weight) in self._resting_gradients and _is_unshared(weight.grad):
                yield from found

    def gradients_to_come(self) -> int:
        trained = self._trained()
        return sum(
            e.nbytes for e in self._weights() if id(e) in trained and e.grad is None
        )

    def is_all_in_training(self) -> bool:
        """Say whether each weight is of a model that is called with gradients."""
        own = {m for w in self._in_training() for m in self.add(w)}
        movables = list(self._residency.movables.values())
        return all(
            e in own or e.role not in (Role.FROZEN, Role.TRAINED) for e in movables
        )

    def entries(self) -> list[Entry]:
        """Return them in the order in which they leave."""
        places, trained = dict(self._places()), self._trained()
        self.state_in([list(each.state.values()) for each in self.optimizers])
        ranked: dict[Any, tuple[float, Entry]] = {}
        for weight in self._weights():
            unit, rank = places.get(id(weight), (-1, 0))
            for each in self.add(weight):
                if unit >= 0 or each not in ranked:
                    ranked[each] = rank, Entry(Load(each.role, each.bytes, unit), each)
            if (
                weight.requires_grad
                and id(weight) in trained
                and weight.nbytes >= LEAST_BYTES
            ):
                self.gradient_of(weight)
                load = Load(Role.GRADIENT, weight.nbytes, unit)
                ranked[id(weight)] = rank, Entry(load, None, weight)
        for each in list(self._residency.movables.values()):
            if each not in ranked and each.role is not Role.GRADIENT:
                ranked[each] = 0, Entry(Load(each.role, each.bytes), each)
        order = sorted(ranked.values(), key=lambda each: (each[1].load.role, each[0]))
        return [entry for _, entry in order]

    def arrange(self, entries: list[Entry], count: int) -> None:
        """Have the first ``count`` rest, and the others stay."""
        residency = self._residency
        self._resting_gradients = {
            id(e.weight) for e in entries[:count] if not e.movable
        }
        residency.send_off(self._movables_of(entries[:count]))
        for each in self._movables_of(entries[count:]):
            residency.bring_back(each)
        residency.drop_spare_homes()
        self._note_reserve(entries)

    def make_room(self) -> None:
        """Keep little, since nothing is known yet of what else needs the device."""
        self.is_settled, entries = False, self.entries()
        staying = sum(e.load.bytes for e in entries if not self._rests(e))
        self._shrink(entries, staying - _FIRST_SHARE * self._residency.room())

    def free(self, wanted: int) -> int:
        """Return the bytes that have left the device."""
        residency, entries = self._residency, self.entries()
        before = residency.on_device
        self._shrink(entries, wanted, counts_absent=False)
        return before - residency.on_device

    def shrink(self, wanted: int) -> int:
        """Return the bytes by which the reserve has fallen."""
        before = self.reserve
        self._shrink(entries := self.entries(), wanted)
        if self.reserve >= before:
            self.looks_ahead = False
            self._note_reserve(entries)
        return max(before - self.reserve, 0)

    def refresh(self) -> None:
        self._note_reserve(self.entries())

    def resting_bytes(self) -> collections.Counter[Role]:
        found = collections.Counter[Role]()
        for each in list(self._residency.movables.values()):
            if each.home is not None and each.role is not Role.GRADIENT:
                found[each.role] += each.bytes
        weights = (e for e in self._weights() if id(e) in self._resting_gradients)
        found[Role.GRADIENT] = sum(each.nbytes for each in weights)
        return found

    def _weights(self) -> list[Tensor]:
        """We keep no weak reference to one, which ``swap_tensors`` would refuse."""
        found = {id(w): w for model in self._called.models for w in model.parameters()}
        return [each for each in found.values() if self.add(each)]

    def _in_training(self) -> Iterator[Tensor]:
        models = (
            e for e in self._called.models if id(e) in self._called.with_gradients
        )
        return (each for model in models for each in model.parameters())

    def _trained(self) -> set[int]:
        """Return the ids of those that get gradients, which a teacher's do not."""
        groups = [group for each in self.optimizers for group in each.param_groups]
        stepped = (each for group in groups for each in group["params"])
        likely = stepped if groups else self._in_training()
        likely_ids = {id(each) for each in likely if each.requires_grad}
        found = likely_ids | self._resting_gradients
        return found | {
            id(e) for e in self._weights() if e.is_leaf and e.grad is not None
        }

    def _places(self) -> Iterator[tuple[int, tuple[int, float]]]:
        """Yield each weight's id, with its unit's number and its depth among its like.

        By that depth each unit gives up a like share, so that its copies hide.
        """
        for number, unit in enumerate(list(self._called.units.values())):
            own = [each for each in unit.weights() if self.add(each)]
            for is_trained in (False, True):
                alike = [each for each in own if each.requires_grad is is_trained]
                ends = list(itertools.accumulate(each.nbytes for each in alike))
                for each, end in zip(alike, ends):
                    yield id(each), (number, (end - each.nbytes / 2) / ends[-1])

    def _shrink(
        self, entries: list[Entry], wanted: float, counts_absent: bool = True
    ) -> None:
        for entry in (each for each in entries if not self._rests(each)):
            if wanted <= 0:
                break
            freed = self._residency.send_off(self._movables_of([entry]))
            if entry.movable is None and (freed or counts_absent):
                self._resting_gradients.add(id(entry.weight))
                freed = entry.load.bytes
            wanted -= freed
        self._note_reserve(entries)

    def _note_reserve(self, entries: list[Entry]) -> None:
        loads: dict[bool, list[Load]] = {True: [], False: []}
        for each in entries:
            loads[self._rests(each)].append(each.load)
        self.reserve = reserve_for(loads[True], loads[False], self.looks_ahead)

    def _rests(self, entry: Entry) -> bool:
        if entry.movable is None:
            return id(entry.weight) in self._resting_gradients
        return entry.movable.place is not Place.DEVICE

    def _movables_of(self, entries: Iterable[Entry]) -> Iterator[Movable]:
        for each in entries:
            if each.movable is not None:
                yield each.movable
            elif _is_unshared(each.weight.grad):
                yield from self.gradient_of(each.weight)


def _is_unshared(gradient: Tensor | None) -> bool:
    """A collective may be at work on one that something else holds, as DDP's bucket."""
    if type(gradient) is not torch.Tensor:
        return False
    return gradient._base is None and gradient._use_count() <= 2  # type: ignore[attr-defined]

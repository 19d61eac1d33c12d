"""The weights of all GPUs: noting each as it comes, and each call that reads some."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn, Tensor, UntypedStorage

from .._measure.census import parts_of
from .._report import host_use as words
from .._runtime.callbacks import untraced
from .._runtime.engine import is_in_backward
from .._schedule.placement import Role
from .accesses import Accesses
from .residency import LEAST_BYTES, Residency
from .streamer import Streamer
from .units import Called, Unit


_SHARDERS = ("torch.distributed.fsdp", "torch.distributed.tensor", "deepspeed")


class Weights:
    def __init__(
        self,
        fixed: Container[object],
        aliases: Mapping[int, Tensor],
        warn: Callable[[str], None],
    ) -> None:
        """A write through one of the ``aliases`` moves no weight's version."""
        self._fixed, self._aliases, self._warn = fixed, aliases, warn
        self.limit: int | str | None = None  # None while nothing may move
        self.streamers: dict[torch.device, Streamer] = {}
        self.accesses = Accesses(self.streamers)
        self._called = Called()
        self.units = self._called.units
        self.active: list[Streamer] = []  # those that are on
        self.depth = 0  # of the units that are being called
        # A compiled graph would read in place, or several threads train. So only the
        # card's own size makes anything move.
        self.moves_reluctantly = False
        self.has_inference = False  # a block has run without gradients
        self._is_closed = False

    @property
    def is_in_use(self) -> bool:
        return bool(self.streamers) and self.limit is not None

    def begin(self, limit: int | str | None) -> None:
        """Go on under this limit, or else bring back what fits."""
        self.limit, self._is_closed, self.moves_reluctantly = limit, False, False
        self.has_inference = False
        for each in list(self.streamers.values()):
            with (residency := each.residency).working():
                residency.is_closed = False
                if limit is not None:
                    each.restart(limit)
                    continue
                each.bring_back_if_it_fits()
                residency.is_closed = True
                if residency.is_on:
                    self._warn(words.left_on_the_host(residency.pinned))
        self._called.clear()
        self.refresh()

    def refresh(self) -> None:
        """Call it after anything that may have turned one on or off."""
        found = list(self.streamers.values()) if self.limit is not None else []
        self.active = [each for each in found if each.residency.is_on]

    def streamer(self, device: torch.device) -> Streamer | None:
        if self.limit is None or device.type != "cuda":
            return None
        if device not in self.streamers:
            residency = Residency(device, self._fixed, self._warn)
            residency.configure(self.limit)
            residency.is_closed = self._is_closed
            self.streamers[device] = Streamer(residency, self._called)
        return self.streamers[device]

    def note_weight(self, weight: Tensor) -> None:
        """It is new, or has new memory."""
        with torch._C.DisableTorchFunction():
            if _is_sharded(weight):
                return self.leave_to_others()
            parts = parts_of(weight, None) if torch.cuda.is_initialized() else ()
            is_large = any(e.is_cuda and e.nbytes >= LEAST_BYTES for e in parts)
            streamer = self.streamer(weight.device) if is_large else None
        return self._note(streamer, lambda own: own.roster.add(weight))

    def note_loose(self, found: Tensor | UntypedStorage) -> None:
        """It may become a weight or an optimizer's state."""

        def add(streamer: Streamer) -> None:
            note: Any = streamer.residency.of if is_tensor else streamer.residency.add
            note(found, Role.LOOSE)

        is_tensor = isinstance(found, Tensor)
        with torch._C.DisableTorchFunction():
            streamer = self.streamer(found.device)
        self._note(streamer, add)

    def meet(
        self,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        is_head: Callable[..., bool],
    ) -> None:
        if self.limit is None:
            return
        if any(map(_is_sharded, (*model.modules(), *model.parameters()))):
            return self.leave_to_others()
        self._called.add(model, blocks, is_head)
        for each in model.parameters():
            self.note_weight(each)
        for streamer in list(self.streamers.values()):
            with streamer.residency.working():
                streamer.before_a_first_call()
        self.refresh()
        return None

    def note_training(self, module: nn.Module | None) -> None:
        """Its model may first have been called without gradients."""
        if (unit := self.units.get(id(module))) is not None:
            self._called.with_gradients.add(unit.model)

    def leave_to_others(self) -> None:
        """Sharding, a CUDA graph or another allocator goes by addresses from now on."""
        self._is_closed = True
        for each in list(self.streamers.values()):
            with each.residency.working():
                each.bring_back_if_it_fits()
                each.residency.is_closed = True
        self.refresh()

    def call(self, unit: Unit, run: Callable[[], Any]) -> Any:
        self._enter(unit, is_in_backward())
        first_node = torch.autograd._get_sequence_nr()
        self.depth += 1
        try:
            result = run()
        finally:
            self.depth -= 1
        # Autocast would keep a copy of every trained weight until it ends.
        if self.active and torch.is_autocast_enabled("cuda") and unit.is_mostly_cast:
            torch.clear_autocast_cache()
        hook = untraced(self._on_a_gradient, unit.module)
        with torch._C.DisableTorchFunction():
            for node in _nodes_of(result):
                if node._sequence_nr() >= first_node:
                    node.register_prehook(hook)
        if unit.head is not None and not is_in_backward():
            self._enter(unit.head, False)
        return result

    def around_a_graph(self, graph: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        """Fetch for one that the script compiles, if it lies within a unit."""
        weights = (e for e in inputs if isinstance(e, nn.Parameter) and e.is_cuda)
        if self.depth or all(e.numel() * e.itemsize < LEAST_BYTES for e in weights):
            return graph
        is_a_units = len(self._called.owners_of(inputs)) == 1
        self.moves_reluctantly |= not is_a_units

        @functools.wraps(graph)
        def call(*args: Any) -> Any:
            if self.active and not is_a_units and any(map(self._rests, args)):
                self._warn(words.READ_IN_PLACE)
            elif self.active and not self.depth:
                for unit in self._called.owners_of(args):
                    return self.call(unit, lambda: graph(*args))
            return graph(*args)

        return call

    def before_a_backward(self, module: nn.Module | None) -> None:
        """Its forward left no hook if it came before anything rested."""
        if (unit := self.units.get(id(module))) is not None:
            self._enter(unit, True)

    def backward_ended(self) -> None:
        for each in self.active:
            with each.residency.working():
                each.backward_ended()

    def close(self) -> None:
        for each in self.active:
            with each.residency.working():
                each.close()

    def fetching(
        self, storages: Sequence[UntypedStorage | None]
    ) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        for each in self.active:
            stack.enter_context(each.fetching(storages))
        return stack

    def record(self) -> words.HostUse | None:
        return next(filter(None, (each.record() for each in self.active)), None)

    def _rests(self, given: Any) -> bool:
        is_plain = type(given) is nn.Parameter
        return is_plain and self.accesses.is_resting(given.untyped_storage())

    def _note(self, streamer: Streamer | None, add: Callable[[Streamer], Any]) -> None:
        if streamer is not None and not torch.cuda.is_current_stream_capturing():
            with streamer.residency.working():
                add(streamer)
                streamer.note_growth()
            self.refresh()

    def _enter(self, unit: Unit, is_backward: bool) -> None:
        has_grad = torch.is_grad_enabled()
        for each in self.active:
            with each.residency.working():
                for alias in list(self._aliases.values()):
                    self.accesses.note_alias(alias.untyped_storage())
                if each.is_loading:
                    each.finish_loading()
                    self.refresh()
                if each.residency.is_on:
                    each.enter(unit, is_backward, has_grad)

    def _on_a_gradient(self, module: weakref.ref[nn.Module], _: Any) -> None:
        self.before_a_backward(module())


def _is_sharded(found: object) -> bool:
    homes = (each.__module__ for each in type(found).__mro__)
    return any(each.startswith(_SHARDERS) for each in homes) or "ds_id" in vars(found)


def _nodes_of(result: Any) -> Iterable[Any]:
    if isinstance(result, Tensor):
        return filter(None, [result.grad_fn])
    items = result.values() if isinstance(result, dict) else result
    is_a_row = isinstance(result, dict | tuple | list)
    return {node for each in items for node in _nodes_of(each)} if is_a_row else ()

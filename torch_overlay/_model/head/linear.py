"""Running a wide linear layer with its result deferred."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn, Tensor

from ..._graphs.rewrites.seeds import HEAD_ROWS
from ..._graphs.rewrites.tile_kernels import CompiledTile, TileFunction
from ..._state import state
from ..._step.scheduler import Scheduler
from ..._ways.hook_stack import is_in_a_checkpoint
from ..blocks.gaps import close_the_gap
from .deferred import deferred_linear
from .expression import Source
from .recipes import make_values
from .snapshots import Snapshots


# What a loss and its backward hold at once: four copies in fp32. Tiles gain nothing
# while the second number of times that is free.
_BYTES_OF_A_LOGIT, _SPARE = 16, 2
# A tile takes this share of the most room that was seen, and leaves the rest to blocks.
TILE_SHARE = 1 / 3
# For fewer logits than this, compiling takes longer than it could save.
FEWEST_TO_COMPILE = 2**24
# A number that changes at every step, such as a temperature, must not compile for ever.
_MOST_COMPILES = 8


class Head:
    def __init__(
        self,
        snapshots: Snapshots,
        compiles: bool,
        scheduler: Callable[[torch.device], Scheduler],
    ) -> None:
        self.snapshots, self._compiles, self.scheduler = snapshots, compiles, scheduler
        self.sources: weakref.WeakSet[Source] = weakref.WeakSet()
        self.tile_rows: int | None = None
        self.read_by = ""
        # False for a parameter that only has a head's shape, until it is used as one
        self.is_certain = True
        self._most_room, self._has_seen_an_update = 0, False
        self._compiled: dict[Any, CompiledTile] = {}

    def deferred(self, hidden: Any, weight: Tensor, bias: Any = None) -> Tensor | None:
        """Return None for a call that is not worth it, or that PyTorch refuses."""
        close_the_gap()
        # A checkpoint must save the same tensors when it runs again.
        if getattr(state.run.get(), "call", None) or is_in_a_checkpoint():
            return None
        if (dtype := _dtype_of_result(hidden, weight, bias)) is None:
            return None
        self.is_certain, scheduler = True, self.scheduler(weight.device)
        # A write ends the sharing, and leaves earlier logits with a copy of their own.
        if not torch._C._is_cow_tensor(weight):  # type: ignore[attr-defined]
            self._settle(self.sources)
        logits = hidden.numel() // weight.shape[1] * len(weight)
        shares, size = self.snapshots.can_share(weight), _BYTES_OF_A_LOGIT * logits
        if _SPARE * size <= scheduler.free() or (not shares and size < weight.nbytes):
            self.before_whole_logits(weight.device, logits)
            return None
        return deferred_linear(self, hidden.to(dtype), weight, bias, shares)

    def before_whole_logits(self, device: torch.device, count: int) -> None:
        need, is_trained = _BYTES_OF_A_LOGIT * count, torch.is_grad_enabled()
        self.scheduler(device).before_head("whole logits", need, is_trained)

    def before_tiles(self, device: torch.device, need: int, is_trained: bool) -> None:
        self.scheduler(device).before_head("tiles", need, is_trained)

    def before_an_update(self) -> None:
        """Logits that are still alive keep the old weight, or their values if smaller.

        The weight itself must stay where it is, since CUDA graphs keep its address.
        """
        if not self._has_seen_an_update:
            # The optimizer's state is about to take some of that room.
            self._has_seen_an_update, self._most_room = True, 0
        self._settle(each for each in self.sources if each.weight_is_trained)
        if any(each.living and each.weight_is_trained for each in self.sources):
            self.snapshots.part()
        self.snapshots.part_if_unused()

    def _settle(self, outdated: Iterable[Source]) -> None:
        """Make the values of logits that would hold more by staying deferred."""
        for source in list(outdated):
            if source.living:
                kept = {each.memory: each.wide.meta for each in source.living}
                size = sum(each.untyped_storage().nbytes() for each in kept.values())
                if size < source.hidden.nbytes + source.weight.nbytes:
                    make_values([source], "logits that outlived an update")

    def room_for_a_tile(self, device: torch.device, set_aside: int) -> int:
        """Return a tile's bytes, kept steady since blocks are planned around them."""
        room = self.scheduler(device).room() - set_aside
        self._most_room = max(self._most_room, room)
        return min(int(TILE_SHARE * self._most_room), room)

    def tile_function(
        self, function: Any, is_tiled: Sequence[bool], logits: int
    ) -> tuple[TileFunction, bool]:
        """Return the function to run on each tile, and whether it is compiled."""
        key = function.key(), tuple(is_tiled)
        is_worthwhile = logits >= FEWEST_TO_COMPILE and function.trained
        if self._compiles and is_worthwhile and len(self._compiled) < _MOST_COMPILES:
            self._compiled.setdefault(key, CompiledTile(function, is_tiled))
        return self._compiled.get(key, function), key in self._compiled


def _dtype_of_result(hidden: Any, weight: Tensor, bias: Any) -> torch.dtype | None:
    tensors = [each for each in (hidden, weight, bias) if each is not None]
    if hidden is None or not all(
        type(each) in (Tensor, nn.Parameter)
        and each.device == weight.device
        and each.is_floating_point()
        and each.layout == torch.strided
        and not each.is_nested
        for each in tensors
    ):
        return None
    kind, width = weight.device.type, weight.shape[1]
    if kind not in ("cpu", "cuda") or hidden.shape[-1:] != (width,):
        return None
    if bias is not None and bias.shape != weight.shape[:1]:
        return None
    if hidden.numel() < HEAD_ROWS * width:
        return None
    dtypes = {each.dtype for each in tensors}
    if torch.is_autocast_enabled(kind) and torch.float64 not in dtypes:
        return torch.get_autocast_dtype(kind)
    return weight.dtype if len(dtypes) == 1 else None

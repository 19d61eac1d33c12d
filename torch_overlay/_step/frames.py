"""Dynamo's graphs, their compiles and their runs."""

from collections import Counter
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

import torch

from .._core.footprint import Footprint, Values
from .._core.orders import Order
from .accumulator import Accumulator


# One for each piece of a graph. The last also serves any further pieces.
Orders = tuple[Order, ...]
DEFAULT: Orders = (None,)


@dataclass(eq=False)
class Frame:
    """One graph as Dynamo traced it. DDP compiles it in several pieces."""

    code: CodeType
    owner: type | None  # of the module that ran it; several may share the code
    device: torch.device
    expected_runs: int
    is_pinned: bool = False  # it may not be compiled again
    is_closed: bool = False  # Dynamo has given up compiling its code
    logits_get_gradients: bool = False  # once seen of those returned beside its loss
    # Of its first plan, by piece. Pieces that cannot be modelled have none.
    footprints: dict[int, Footprint] = field(default_factory=dict)
    # A share that turned out to allow the default plan spares compiling that again.
    default_orders: Orders = DEFAULT
    compiled_for: Counter[Orders] = field(default_factory=Counter)

    @property
    def keeps_first_plan(self) -> bool:
        return self.is_pinned or all(f.is_default for f in self.footprints.values())

    @property
    def further_compiles(self) -> int:
        return sum(list(self.compiled_for.values())[1:])

    def growth(self, old: Values, new: Values) -> float:
        return max((f.growth(old, new) for f in self.footprints.values()), default=1)

    def volume(self, sizes: Values) -> int:
        return sum(footprint.volume(sizes) for footprint in self.footprints.values())


class Site(NamedTuple):
    frame: Frame
    piece: int

    @property
    def footprint(self) -> Footprint:
        return self.frame.footprints[self.piece]

    @property
    def is_first(self) -> bool:
        return self.piece == next(iter(self.frame.footprints))


@dataclass(eq=False)
class Run:
    """One call of a site."""

    site: Site
    name: str
    sizes: Values
    held: int  # bytes, by its plan
    offers_gradients: bool = False
    accumulator: Accumulator | None = None
    # Tells apart the user's checkpoints, which drop what is saved and rebuild it later.
    checkpoint: int | None = None
    logits_width: int = 0  # of the outputs whose gradient may be a zero without memory


@dataclass(eq=False)
class Variant:
    """One compile of a frame."""

    frame: Frame
    name: str
    orders: Orders
    symbols: tuple[Any, ...]
    sizes: Values  # of the call that is under way
    is_training: bool
    is_replayed: bool = False  # by CUDA graphs
    footprints: dict[int, Footprint] = field(default_factory=dict)
    pieces: int = 0  # that have been compiled

    @property
    def next_order(self) -> Order:
        return self.orders[min(self.pieces, len(self.orders) - 1)]

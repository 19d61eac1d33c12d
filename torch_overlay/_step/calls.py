"""What the scheduler knows of a call, in whichever way it runs."""

import enum
from collections.abc import Collection, Hashable, Iterator
from typing import NamedTuple, Protocol

from torch import Tensor

from .._offload.stored import Holder, Origin, Stored
from .._schedule.needs import Sizes
from .._schedule.options import Costs
from .._schedule.terms import Option


class Hold(enum.Enum):
    """How an eager forward runs, which decides what can later be freed of it."""

    BARE = "as the script wrote it, so nothing can"
    HOOKED = "under our hooks, so it can be offloaded, or left to its checkpoint"
    TAPED = "on a tape too, so it can be replayed"


class Kind(Hashable, Protocol):
    """The calls that run one code on the same shapes of weights."""

    label: str
    count: int  # of its blocks in a model
    has_checkpoints: bool  # of the script's, which we take over
    lean_estimate: int  # what a forward needs beyond all that it saves
    why_not_replayed: str
    most_dropped: int
    time_per_element: float  # of a forward, for each that it is given


class Offer(NamedTuple):
    """The next thing that a call can drop."""

    bytes: int
    time: float  # that it adds to the backward


class Call(Protocol):
    number: int  # calls count up, as they begin
    sizes: Sizes
    slot: int  # its place in its pass
    is_proven: bool  # dropping it takes no trial replay, which needs room itself
    is_between_blocks: bool
    is_handed_over: bool  # to the script's checkpoint
    rounds_by_thread: bool  # so a trial replay must come before the backward
    minds_changes: bool  # its backward may read more than stock autograd's would
    dropped: int  # the bytes that its backward makes again
    away: int  # the bytes that it made, which are off the device
    had_a_backward: bool
    noise: int  # the bytes of its tape's objects, on the CPU's heap
    stored: list[Stored] | None  # None until the stash learns of it

    @property
    def kind(self) -> Kind: ...

    @property
    def plan(self) -> object:
        """Its compiled one, or None."""

    @property
    def held(self) -> int:
        """The bytes that it made, and keeps on the device for its backward."""

    @property
    def most_held(self) -> int:
        """The bytes that it would hold if it recomputed nothing."""

    @property
    def recomputed(self) -> float:
        """The share of its forward that its backward runs again."""

    def costs(self) -> Costs | None:
        """Return None if it is compiled."""

    def backward_estimate(self) -> int:
        """Return what it needs beyond its saved tensors."""

    def prove(self) -> None:
        """Run the trial replay."""

    def follow(self, option: Option) -> None:
        """Drop what the option does."""

    def offer(self) -> Offer | None: ...

    def drop(self) -> None:
        """Drop what it offers."""

    def readable(self) -> Collection[int]:
        """Return the ids of the storages that its backward may depend on."""

    def may_read(self, storages: set[int]) -> bool: ...

    def holders(self) -> Iterator[tuple[Holder, bool, Origin | None]]:
        """Yield each holder whose tensor may leave, if it is an input, and whose."""

    def token_for(self, tensor: Tensor) -> object:
        """Return what stands for the tensor if the call made it, as it is, or None."""

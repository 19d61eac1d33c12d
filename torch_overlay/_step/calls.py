"""What the scheduler knows of a call, in whichever way it runs."""

import enum
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor, UntypedStorage

from .._offload.stored import Owner, Stored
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


class Call(Owner, Protocol):
    number: int  # calls count up, as they begin
    sizes: Sizes
    slot: int  # its place in its pass
    is_proven: bool  # dropping it takes no trial replay, which needs room itself
    is_handed_over: bool  # to the script's checkpoint
    rounds_by_thread: bool  # so a trial replay must come before the backward
    minds_changes: bool  # its backward may read more than stock autograd's would
    dropped: int  # the bytes that its backward makes again
    away: int  # the bytes that it made, which are off the device
    had_a_backward: bool
    noise: int  # the bytes of its tape's objects, on the CPU's heap
    may_be_run_again: bool  # for a span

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

    def token_for(self, tensor: Tensor) -> object:
        """Return what stands for the tensor if the call made it, as it is, or None."""

    @property
    def rereads_its_own(self) -> bool:
        """Say whether running it again starts from what it saved."""

    def can_remake(self, token: object, storage: UntypedStorage) -> bool: ...

    def remake(self, tokens: Sequence[object]) -> list[Tensor]: ...

    def forget_the_forward(self) -> None:
        """Let go of what only a second run would read."""

    def note_dependent(self, stored: Stored, is_dependent: bool = True) -> None:
        """A result of it has been dropped, or is back."""

    def keep_alive(self, maker: "Call") -> None: ...

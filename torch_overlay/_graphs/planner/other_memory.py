"""What the rest of a training step holds while one graph runs."""

from typing import Literal, NamedTuple


Phase = Literal["forward", "between", "backward"]


class Phases(NamedTuple):
    """One run's own bytes."""

    forward: int  # at its fullest
    held: int  # for the backward, once the forward has returned
    backward: int  # at its fullest, with what was held

    @property
    def peak(self) -> int:
        return max(self.forward, self.backward)


class Load(NamedTuple):
    """Bytes that lie on top of a run's own, throughout one phase.

    Between the halves a run has none of its own, and is one of the copies.
    """

    phase: Phase
    copies: float  # runs of the same graph, each holding what the plan saves
    bytes: int

    def on_top(self, held: int) -> int:
        return self.bytes + int(self.copies * held)

    def total(self, own: Phases) -> int:
        running = {"forward": own.forward, "between": 0, "backward": own.backward}
        return running[self.phase] + self.on_top(own.held)


class OtherMemory(NamedTuple):
    """The default is a graph that runs alone."""

    loads: tuple[Load, ...] = ()
    drops_outputs: bool = False  # the caller lets go of them before the backward
    retains_graph: bool = False  # the backward frees nothing that was saved

    def peak(self, own: Phases) -> int:
        return max((load.total(own) for load in self.loads), default=own.peak)

"""What is known of the calls that run one code on the same shapes of weights."""

import weakref
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .._measure.census import parts_of
from .._schedule.options import Timing
from .generators import other_threads_may_draw
from .ladders import Ladder
from .library_ops import KnownOps
from .op_facts import OpFacts


@dataclass(eq=False)
class Kind:
    label: str
    count: int = 1  # of its blocks in a model
    has_checkpoints: bool = False  # around its latest call
    is_a_graph: bool = False  # that the script compiles
    # The script's checkpoint stays as it is, since ranks must agree or a hook needs it.
    why_left_alone: str = ""
    why_unlimited: str = ""  # of calls that the scheduler never heard of
    why_not_replayed: str = ""  # so its calls are not taped
    why_not_compiled: str = ""
    runs_once: str = ""  # in its latest taped call, so that the result was kept
    ops: KnownOps = field(default_factory=KnownOps)
    proven: set[OpFacts] = field(default_factory=set)  # by a trial replay
    remakes_alike: bool | None = None  # a replay of its results, in a trial
    ladders: dict[tuple[int, ...], Ladder] = field(default_factory=dict)
    timing: tuple[Timing, int] | None = None  # of a taped call, given so many elements
    time_per_element: float = 0
    eager_backwards: int = 0
    compiled_calls: int = 0
    late_uses: int = 0  # backwards of compiled calls that ran eagerly
    forward_estimate: int = 0  # from its latest call
    lean_estimate: int = 0
    least_need: int = 0  # of its latest eager call, if nothing else were held
    # As it was found, before compiles started threads of their own.
    met_other_threads: bool = field(default_factory=other_threads_may_draw)
    is_too_large: bool = False  # for a first pass of eager calls
    # Inputs that the script is free to write to. None until a call is taped.
    reads_unsaved: bool | None = None
    # The most that one call saved, and the most that one dropped.
    most_saved: int = 0
    most_dropped: int = 0
    writes_to_inputs: bool = False
    # Of each checkpointed module: the storages and ids of its weights and buffers.
    _weights: Any = field(default_factory=weakref.WeakKeyDictionary)

    def note_checkpointed(self, block: Any) -> None:
        """``block`` is a weak reference to a module, or None."""
        if (module := block and block()) is not None and module not in self._weights:
            tensors = *module.parameters(), *module.buffers()
            storages = (p.untyped_storage() for t in tensors for p in parts_of(t, None))
            known = {id(each): weakref.ref(each) for each in storages}
            self._weights[module] = known, set(map(id, tensors))

    def has_weights_in(self, storages: set[int], block: Any = None) -> bool:
        """Say whether that checkpointed module, or any, has one of these storages."""
        own = (
            [self._weights.get(module)]
            if (module := block and block()) is not None
            else []
        )
        for known, _ in filter(None, own if block else list(self._weights.values())):
            if any(known[each]() is not None for each in storages & known.keys()):
                return True
        return False

    def storages_of(self, block: Any) -> Collection[int]:
        """Return the ids of that checkpointed module's."""
        module = block and block()
        return self._weights[module][0] if module in self._weights else ()

    def forget_the_owners_of(self, weight: Tensor) -> None:
        for module, (_, tensors) in list(self._weights.items()):
            if id(weight) in tensors:
                del self._weights[module]

    def owns(self, weight: Tensor, block: Any) -> bool:
        module = block and block()
        return module in self._weights and id(weight) in self._weights[module][1]

    def bar_compiling(self, cause: str) -> None:
        self.why_not_compiled = self.why_not_compiled or cause

    def bar_replays(self, cause: str) -> None:
        self.why_not_replayed = self.why_not_replayed or cause
        self.bar_compiling(cause)

    def leave_alone(self, cause: str) -> None:
        self.why_left_alone = self.why_left_alone or cause
        self.bar_compiling(cause)

"""Which runs of compiled graphs hold tensors for a backward."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._dynamo.eval_frame import skip_code

from .._gradients.accumulator import Accumulator
from .._gradients.zeros import with_free_zeros
from .._runtime.engine import node_behind, retains_graph
from .graphs import Graph, Run, Slot


class Runs:
    """A pass is some forwards and the backwards that follow them."""

    def __init__(self) -> None:
        # The reference is to the run's autograd node, and frees the slot as that dies.
        self._holding: dict[Slot, tuple[Run, weakref.ref[Any]]] = {}
        self._lowest_free: dict[Graph, int] = {}
        self._has_run = self.had_backward = False
        self._checkpoint: Callable[[], Any] | None = None
        self._checkpoints = 0
        self.logits_got_gradients = False  # for the first time, in this pass

    def __len__(self) -> int:
        return len(self._holding)

    @property
    def holding(self) -> list[Run]:
        return [run for run, _ in list(self._holding.values())]

    @property
    def pass_is_over(self) -> bool:
        return self._has_run and (self.had_backward or not self._holding)

    def begin_pass(self) -> None:
        self._has_run = self.had_backward = self.logits_got_gradients = False
        self._lowest_free.clear()

    def begin_checkpoint(self, checkpoint: Any) -> None:
        self._checkpoint = weakref.ref(checkpoint)
        self._checkpoints += 1

    def slot_for(self, graph: Graph) -> Slot:
        index = 0 if self.had_backward else self._lowest_free.get(graph, 0)
        while (graph, index) in self._holding:
            index += 1
        self._lowest_free[graph] = index
        return graph, index

    def call(
        self, run: Run, function: Callable[..., Any], args: Sequence[Any]
    ) -> tuple[Any, Any]:
        """Return the outputs, and the autograd node that holds what was saved."""
        earliest = torch.autograd._get_sequence_nr()
        dropped = self._checkpoint and self._dropped_tensors()
        self._has_run = True
        outputs = function(*args)
        if dropped is not None and self._dropped_tensors() > dropped:
            run.checkpoint = self._checkpoints
        if (node := node_behind(outputs, earliest)) is None:
            return outputs, None
        slot, footprint = run.slot, run.plan.footprint
        self._holding[slot] = run, weakref.ref(node, partial(self._holding.pop, slot))
        node.register_prehook(partial(self._release, run))
        if footprint.accumulates_in_place:
            run.accumulator = Accumulator(node)
        if footprint.logits_width and not slot[0].logits_get_gradients:
            note = partial(self._note_gradient, slot[0])
            outputs = with_free_zeros(outputs, node, footprint.logits_width, note)
        return outputs, node

    def _note_gradient(self, graph: Graph) -> None:
        graph.logits_get_gradients = self.logits_got_gradients = True

    def _dropped_tensors(self) -> int:
        return len(getattr(self._checkpoint and self._checkpoint(), "weak_holders", ()))

    def _release(self, run: Run, tangents: Any) -> None:
        self.had_backward = True
        if not retains_graph() and self._holding.get(run.slot, (None,))[0] is run:
            del self._holding[run.slot]


# A backward may run within a function that the script compiles.
skip_code(Runs._release.__code__)

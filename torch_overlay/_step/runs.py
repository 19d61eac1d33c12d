"""Which runs of compiled graphs hold tensors for a backward."""

import functools
import weakref
from collections import Counter
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .accumulator import Accumulator
from .callbacks import untraced
from .frames import Frame, Run
from .observation import Observation
from .zeros import with_free_zeros


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def retains_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


class Runs:
    """A pass is some forwards and the backwards that follow them."""

    def __init__(self) -> None:
        self._holding: MutableMapping[Any, Run] = weakref.WeakKeyDictionary()
        self._has_run = self.had_backward = False
        self._checkpoint: Callable[[], Any] = lambda: None
        self.checkpoints = 0
        self.surprised_plans = False  # in this pass, with a gradient for some logits
        # Never below the true counts, which take longer to find.
        self._counts: Counter[Frame] = Counter()

    def __len__(self) -> int:
        return len(self._holding)

    @property
    def holding(self) -> list[Run]:
        return list(self._holding.values())

    @property
    def pass_is_over(self) -> bool:
        return self._has_run and (self.had_backward or not self._holding)

    def begin_pass(self) -> None:
        self._has_run = self.had_backward = self.surprised_plans = False
        self._recount()

    def begin_checkpoint(self, checkpoint: Any) -> None:
        self._checkpoint = weakref.ref(checkpoint)
        self.checkpoints += 1

    def first_allowing(
        self, frame: Frame, candidates: Sequence[Observation]
    ) -> Observation | None:
        """Return the first pass that had as many runs, with one more of this frame."""
        for is_exact in (False, True):
            if is_exact:
                self._recount()
            counts = self._counts.copy()
            counts[frame] += 1
            for candidate in candidates:
                if candidate.allows(counts):
                    return candidate
        return None

    def goes_on_below(self, frame: Frame, most: int) -> bool:
        """A quick answer for repeated blocks, which errs towards False."""
        is_open = bool(self._holding) and not self.had_backward
        return is_open and self._counts[frame] < most

    def call(
        self, run: Run, function: Callable[..., Any], args: Sequence[Any]
    ) -> tuple[Any, Any]:
        """Return the outputs, and the autograd node that holds what was saved."""
        earliest, dropped = torch.autograd._get_sequence_nr(), self._dropped_tensors()
        outputs = function(*args)
        if self._dropped_tensors() > dropped:
            run.held, run.checkpoint = 0, self.checkpoints
        self._has_run = True
        if (node := _node_behind(outputs, earliest)) is not None:
            self._holding[node] = run
            self._counts[run.site.frame] += run.site.is_first
            node.register_prehook(untraced(self._release, weakref.ref(node)))
            if run.offers_gradients:
                run.accumulator = Accumulator(node)
            if run.logits_width and not run.site.frame.logits_get_gradients:
                note = functools.partial(self._note_gradient, run.site.frame)
                outputs = with_free_zeros(outputs, node, run.logits_width, note)
        return outputs, node

    def _note_gradient(self, frame: Frame) -> None:
        frame.logits_get_gradients = self.surprised_plans = True

    def _dropped_tensors(self) -> int:
        return len(getattr(self._checkpoint(), "weak_holders", ()))

    def _release(self, node: weakref.ref[Any], tangents: Any) -> None:
        self.had_backward = True
        if not retains_graph():
            self._holding.pop(node(), None)

    def _recount(self) -> None:
        self._counts = Counter(r.site.frame for r in self.holding if r.site.is_first)


def _node_behind(outputs: Sequence[Any], earliest: int) -> Any:
    """An output that is a view has nodes of its own in front of the graph's."""
    pending = [each.grad_fn for each in outputs if isinstance(each, Tensor)]
    for node in pending:
        if node is None or node._sequence_nr() < earliest:
            continue
        if hasattr(getattr(node, "_forward_cls", None), "metadata"):
            return node
        pending += (earlier for earlier, _ in node.next_functions)
    return None

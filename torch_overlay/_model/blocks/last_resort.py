"""Without ``compile``, a kind is traced for the passes that only tiles can fit.

Tiles round differently and rerun matmuls. So a bound only sets off the trace, and what
an eager call of that trace would take decides.
"""

from collections.abc import Sequence
from typing import Any

from torch import fx, nn, Tensor

from ..._schedule.spans import fewest_snapshots, MOST_SWEEPS
from ..._step.passes import Stage
from ..._step.scheduler import Scheduler
from ..._ways.kind import Kind
from .eager import pass_of, sizes_of
from .eager_peak import eager_peak
from .first_pass import FEWEST_STREAMS, need_bound, stream_among, trained_bytes
from .refusals import CannotCompile, NotCompiled


# A plan must take less than this share of an eager call's peak.
_WORTHWHILE = 0.9


class LastResort:
    def __init__(self, kind: Kind) -> None:
        self._kind = kind
        self._is_due = self.was_due = False  # in the latest pass, and in any
        self._streams: float | None = None  # an eager call's peak, over its input
        self._room = self._stream = self._need = 0  # bytes

    def is_due(
        self, scheduler: Scheduler, block: nn.Module, given: Sequence[Tensor]
    ) -> bool:
        """The kind's first call in a pass decides for all."""
        if (current := scheduler.current) is None or current.is_over:
            current = pass_of(scheduler, self._kind, sizes_of(given), block)
        if current.stage is Stage.AMPLE:
            return False
        if current.forwards.run[self._kind]:
            return self._is_due
        self._is_due = False
        if (stream := stream_among(given)) is None or not stream.nbytes:
            return False
        if self._streams is None:
            self._streams = need_bound(block, stream) / stream.nbytes
        self._stream, self._need = stream.nbytes, int(self._streams * stream.nbytes)
        # The scheduler's room would count what an eager schedule takes over the limit.
        watch = scheduler.watch
        room = (
            watch.usable - watch.live() + scheduler.holdings.held * (not watch.is_blind)
        )
        # Most passes are settled here, without a walk over the block's weights.
        if 2 * self._need > room:
            self._room = self._room_of_a_call(scheduler, block, room)
            self._is_due = FEWEST_STREAMS * self._stream < self._room < self._need
            self.was_due |= self._is_due
        return self._is_due

    def confirm(self, module: fx.GraphModule, inputs: Sequence[Any]) -> None:
        """Raise ``NotCompiled`` if eager calls fit after all."""
        try:
            self._need = eager_peak(module, inputs)
        except Exception as error:  # any library's op may lack a fake kernel
            raise CannotCompile("its sizes cannot be foreseen") from error
        self._streams = self._need / self._stream
        self._is_due = self._need > self._room
        if not self._is_due:
            raise NotCompiled("")

    def check(self, peak: int) -> None:
        if peak > max(self._room, _WORTHWHILE * self._need):
            raise CannotCompile("tiles would not lower its peak")

    def _room_of_a_call(self, scheduler: Scheduler, block: nn.Module, room: int) -> int:
        """Where inputs or the model can rest elsewhere, that comes first."""
        count = self._kind.count
        unit = 0 if scheduler.stash.tiers.exist else self._stream
        # The first backward is beside the spans' snapshots. The last is beside one of
        # them, and the other blocks' gradients. Each has its own input too.
        first = min(fewest_snapshots(count - 1, MOST_SWEEPS) + 1, count) * unit
        if (placing := scheduler.guard.placing) is not None and placing.can_move:
            own = sum(each.nbytes for each in block.parameters())
            return room - first + max(placing.movable - 2 * own, 0)
        others = 0 if scheduler.watch.has_gradients() else count - 1
        return room - max(first, min(2, count) * unit + others * trained_bytes(block))

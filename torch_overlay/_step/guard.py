"""Freeing memory when a pass has no schedule, or departs from it.

Before a part of a pass, the guard reads the device's live bytes, adds what that part
needs, and frees any excess. It drops saved tensors first, the cheapest for their size.
Blocks' inputs go only if the limit itself would be passed, and not for its slack.
Weights go last.
"""

import functools
import math
import threading
from collections.abc import Iterable

from .._measure.watch import Watch
from .._offload.courier import Courier
from .._offload.stash import bytes_to_bring_back, Stash
from .._offload.stored import Stored
from .._runtime.callbacks import aside
from .._runtime.checksums import Comparisons
from .._schedule.needs import Part
from .._schedule.spans import FEW_SWEEPS, MOST_SWEEPS
from .calls import Call
from .chain import Chain
from .holdings import Holdings
from .passes import Pass, Stage
from .placing import Placing


# Before a part that was never measured, as many bytes stay free as could be dropped. A
# script that checkpoints may need all of its room, as for a loss that we cannot see.
# So it holds nothing, unless this many times all that it saves is free.
_SPARE_WITH_CHECKPOINTS = 15


class Guard:
    def __init__(self, watch: Watch, holdings: Holdings, stash: Stash) -> None:
        self._watch, self._holdings, self._stash = watch, holdings, stash
        self.chain, self.courier = Chain(stash, self._note_rerun), Courier(stash)
        self.comparisons, self.lock = Comparisons(), threading.RLock()
        self.current: Pass | None = None
        self.placing: Placing | None = None

    def free(self) -> int:
        """Return the room that is left now."""
        watch, current = self._watch, self.current
        free = watch.usable - watch.live() - watch.is_blind * self._holdings.held
        if current is None or current.agenda is None:
            return free
        is_noisy = watch.heap is not None and current.stage is Stage.PLANNED
        return free + current.agenda.excess + (watch.heap.noise if is_noisy else 0)  # type: ignore[union-attr]

    def is_too_tight(self, need: int) -> bool:
        """Say whether a checkpointed call of an unknown pass will keep nothing."""
        return self.free() < _SPARE_WITH_CHECKPOINTS * (self._holdings.most + need) / 2

    def make_room(self, need: int, firm: int | None = None) -> int:
        """Free ``need`` bytes, and return the room. Inputs go only for ``firm``."""
        with self.lock:
            while True:
                free = self.free()
                if (wanted := max(need - free, self._caution(free))) <= 0:
                    return free
                if not (freed := self._free_saved(wanted, need > free)):
                    level = self._watch.level()
                    freed = self._free_inputs(need if firm is None else firm, free)
                    self._watch.note_growth(level, -freed)
                if not (
                    freed := freed
                    or self._free_weights(need if firm is None else firm, free)
                ):
                    return free
                self._watch.note_drop(freed)

    def make_room_for(self, running: Call, need: int) -> int:
        """A backward gets back what was away, and the next one's is fetched ahead."""
        assert self.current is not None
        stored = running.stored or ()
        if any(each.is_gone for each in stored):
            need = max(need, self.current.forward_need)
        away = bytes_to_bring_back(running)
        free = self.make_room(need + away)
        if any(each.is_away for each in stored):
            self.bring_back(stored, free - away - need)
            free = self.free()
        agenda = self.current.agenda
        if not self._stash.has_away or (agenda and not agenda.fetches_ahead):
            return free
        with aside():
            return free - self._stash.fetch_ahead(self._holdings.newest(1), free - need)

    def drop_all(self) -> int:
        """The device itself has run out."""
        with self.lock:
            if self.current is not None:
                self.current.move_to(Stage.UNKNOWN)
            return self._free_saved(math.inf, True)

    def bring_back(self, stored: Iterable[Stored], spare: int = 0) -> None:
        """Do it now, whatever the limit."""
        if away := [each for each in stored if each.is_away]:
            with self.lock, aside():
                self.chain.bring_back(away, spare, self.comparisons)

    def finish_copies(self) -> int:
        """Return the bytes that have left, of those that a schedule offloads."""
        return self._note_offloaded(self.courier.finish())

    def begin_copies(self) -> None:
        self._note_offloaded(self.courier.begin())

    def _caution(self, free: int) -> int:
        """Return the bytes to drop, since nothing is known of what comes."""
        current, held = self.current, self._holdings.held
        if current is None or current.stage is not Stage.UNKNOWN:
            return 0
        if current.has_checkpoints:
            return held if free < _SPARE_WITH_CHECKPOINTS * self._holdings.most else 0
        return (held - free + 1) // 2

    def _free_saved(self, wanted: float, is_short: bool) -> int:
        stash, current = self._stash, self.current
        freed = self.finish_copies() if is_short else 0
        with aside():
            if not freed and current is not None and current.tapes_gaps:
                stash.learn_of(self._holdings.calls)
                freed = self.chain.drop_unneeded()
            freed = freed or self._holdings.drop(wanted)
            return freed or (stash.undo_fetches(wanted) if is_short else 0)

    def _free_inputs(self, need: int, free: int) -> int:
        """Go under the floor of checkpointing each block."""
        watch, current, stash = self._watch, self.current, self._stash
        if current is None or need <= (free := free + watch.for_paging):
            return 0
        agenda = current.agenda if current.stage is Stage.PLANNED else None
        sweeps = agenda.sweeps if agenda else 0
        if not (sweeps or current.is_under_the_floor) and need <= free + watch.doubt:
            return 0
        if agenda and not sweeps and watch.heap is not None:
            return 0  # the CPU's heap is no better guide than the schedule
        # A limit that the weights alone pass cannot be helped by a slower step.
        if not sweeps and current.opening.start < watch.usable + watch.for_paging:
            sweeps = FEW_SWEEPS if agenda else MOST_SWEEPS
        if not (sweeps or stash.tiers.exist):
            return 0
        current.is_under_the_floor = True
        current.tapes_gaps |= sweeps > 0
        calls, wanted = self._holdings.calls, need - free
        with aside():
            stash.learn_of(calls)
            snapshots = self.chain.snapshots(calls, free - self._most_needed(need))
            span = functools.partial(
                self.chain.drop, calls, current.calls_to_come, snapshots, wanted=wanted
            )
            # A copy to the host is quicker than a forward, and one to a file is not.
            is_first = agenda.sweeps if agenda else not stash.tiers.has_the_host
            freed = span(min(sweeps, FEW_SWEEPS)) if sweeps and is_first else 0
            if not freed and stash.tiers.exist:
                freed = self._note_offloaded(stash.offload(wanted, not current.is_over))
            return freed or (span(sweeps) if sweeps else 0)

    def _free_weights(self, need: int, free: int) -> int:
        """Return 1 if any have left. A measured pass leaves their bytes out anyway."""
        wanted = need - free - self._watch.for_paging
        is_short = wanted > self._watch.doubt
        return int(is_short and self.placing is not None and self.placing.free(wanted))

    def _most_needed(self, need: int) -> int:
        """Spans are laid out for a block's backward, which needs the most."""
        for call in self._holdings.newest(1)[-1:]:
            seen = self._watch.needs.of(Part("backward", call.kind), call.sizes).bytes
            rise = call.backward_estimate() if call.plan or not seen else seen
            need = max(need, rise + call.dropped)
        return need

    def _note_offloaded(self, size: int) -> int:
        if self.current is not None:
            self.current.offloaded += size
        return size

    def _note_rerun(self, call: Call) -> None:
        if self.current is not None and not call.is_between_blocks:
            self.current.reruns += 1
            self.current.forwards.again[call.kind] += call.sizes[0]

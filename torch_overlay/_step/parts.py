"""Entering each part of a pass: finding what it needs, and telling the guard so."""

from typing import cast

from .._measure.marks import FREEING, Mark
from .._measure.watch import Watch
from .._offload.stash import Stash
from .._schedule.needs import Part, Sizes
from .calls import Call
from .guard import Guard
from .holdings import Holdings
from .passes import Pass, Stage
from .traced import Plan


# Until a plan is measured, the guard allows for this share more than its prediction.
_UNMEASURED_PLAN = 1 / 4


class Parts:
    def __init__(
        self, watch: Watch, holdings: Holdings, stash: Stash, guard: Guard, on_gpu: bool
    ) -> None:
        self._watch, self._holdings, self._stash = watch, holdings, stash
        self._guard, self._on_gpu = guard, on_gpu

    def enter(
        self,
        part: Part,
        sizes: Sizes,
        estimate: int = 0,
        slot: int = -1,
        running: Call | None = None,
        least: int = 0,
        begins_copies: bool = True,
        firm: int | None = None,
        is_known: bool = False,
    ) -> None:
        """Make room for a part: ``least``, and ``estimate`` until it is measured."""
        if (current := self._guard.current) is None or current.stage is Stage.AMPLE:
            return
        watch, guard = self._watch, self._guard
        need = watch.needs.of(part, sizes)
        watch.note_use(need)
        if part.plan is not None:
            rise = estimate + watch.needs.excess(part, sizes)
            is_new = watch.is_measuring or not cast(Plan, part.plan).has_run
            if self._on_gpu and is_new and not need.is_bound:
                rise += int(_UNMEASURED_PLAN * estimate)
        else:
            rise = need.bytes if need.is_bound else max(need.bytes, estimate)
            current.move_to(
                Stage.PLANNED if need.is_bound or is_known else Stage.UNKNOWN
            )
        rise = max(rise + (running.dropped if running else 0), least)
        if part.phase == "forward":
            current.forward_need = rise
        if watch.is_measuring:
            self.mark(FREEING, sizes)
        if begins_copies:
            guard.begin_copies()
        if slot >= 0 and watch.heap is not None:
            self._correct_the_heap(current, part.phase, slot, running)
        # A trial replay needs room itself, so it comes before memory is short.
        call = self._holdings.unproven
        if call and (call.rounds_by_thread or guard.free() < 2 * max(rise, estimate)):
            self._holdings.drop(0)
        if running is not None:
            free = guard.make_room_for(running, rise)
        else:
            # A head's estimate is generous, so it is no reason to go under the floor.
            free = guard.make_room(
                rise, need.bytes if least and need.is_close else firm
            )
        if watch.is_measuring:
            self.mark(part, sizes, slot, running, estimate)
        else:
            watch.expect(part, sizes, watch.usable - free, rise)

    def mark(
        self,
        part: Part,
        sizes: Sizes,
        slot: int = -1,
        running: Call | None = None,
        estimate: int = 0,
    ) -> None:
        assert (current := self._guard.current) is not None
        holdings, newest = self._holdings, self._holdings.newest(1)[-1:]
        own = [
            c
            for c in newest
            if c.number >= current.first_number and not c.is_between_blocks
        ]
        is_a_block = running is not None and not running.is_between_blocks
        self._watch.mark(
            Mark(
                part,
                sizes,
                slot,
                latest=own[0].slot if own else -1,
                held=holdings.held + self._stash.offset(),
                missing=holdings.most - holdings.held,
                own=running.held if running and is_a_block else 0,
                own_missing=running.dropped if running else 0,
                predicted=estimate if part.plan else 0,
                uses=holdings.uses,
            )
        )

    def _correct_the_heap(
        self, current: Pass, phase: str, slot: int, running: Call | None
    ) -> None:
        """A schedule knows the CPU's tensors better than its heap shows them."""
        agenda, heap = current.agenda, self._watch.heap
        is_counted = current.stage is Stage.PLANNED and not current.has_bare_calls
        if heap and agenda and is_counted:
            demand = agenda.menus.outline.demands[slot]
            level = current.opening.start - current.opening.held + self._holdings.held
            level += demand.forward if phase == "forward" else demand.backward
            level += self._stash.offset() + (running.held if running else 0)
            if not heap.expect(level):
                current.move_to(Stage.DEPARTED)

    def surplus_before_backward(self, current: Pass) -> int:
        """Return how many more bytes the code after the blocks has left than it did."""
        if not (self._on_gpu and current.has_checkpoints and self._holdings.held):
            return 0
        opening, needs = current.opening, self._watch.needs
        level = self._watch.live() - self._holdings.held - self._stash.offset()
        left, part = level - opening.start + opening.held, Part("left", opening.key)
        surplus = left - needs.bound(part, opening.sizes) - self._watch.slack
        if self._watch.is_measuring:
            needs.learn(part, opening.sizes, left)
        return int(max(surplus, 0))

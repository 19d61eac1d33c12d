"""Keeping one device under the limit, by freeing saved tensors as late as is safe.

A call keeps all that it saves. Before each part of a pass, the scheduler reads the
device's live bytes, adds what that part is known to need, and frees any excess.
"""

import itertools
import threading
import weakref
from collections import deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._graphs.rewrites import arithmetic
from .._measure.watch import Holding, Part, Watch
from .._offload.stash import bytes_to_bring_back
from .._offload.stored import Origin, Stored
from .._offload.tiers import Tiers
from .._runtime.checksums import Comparisons
from .._runtime.engine import is_in_backward
from .._schedule.needs import Sizes
from .holdings import Call, Holdings, Lack, Tally
from .rooms import Fit


# Before a part that was never measured, this many bytes stay free for each that could
# be dropped. A script that checkpoints may need all of its room, as for a loss that we
# cannot see, so unless the second number is free it holds nothing.
_CAUTION, _CAUTION_WITH_CHECKPOINTS = 1, 15
# Memory is ample if this many passes would fit at once, with nothing dropped.
_AMPLE = 2
# If this many would, only the calls in the upper half of the room are taped.
_ENOUGH = 1.125
# Sizes that depend on data, such as an expert's, vary from pass to pass.
_VARIATION = 1 / 32
_DOUBT = 1.1  # of an estimate
# A pass that has had to drop blocks' inputs aims this much lower, until it is measured.
_DOUBT_UNDER_THE_FLOOR = 1 / 4
# The share of a need that is surely real, by whether it was measured.
_LEAST_NEED = {True: 15 / 16, False: 1 / 2}
# For this many passes after one that did, the code between blocks is taped too.
_PASSES_OF_TAPED_GAPS = 64
_MAKERS_KEPT = 4
# After a pass that recomputed this share, a like one drops all without choosing. One in
# the second number of passes chooses anyway.
_NEARLY_ALL, _PASSES_FOR_A_CHOICE = 0.97, 16


@dataclass
class _Pass:
    """Some forwards, and the backwards that follow them."""

    first: tuple[Hashable, Sizes]  # its first call's kind and sizes
    sizes: Sizes  # of its latest call
    start: int  # the live bytes
    # Up to these live bytes, a call may keep what it saves with no way to drop it.
    untaped_until: float = 0
    is_ample: bool = False  # so its parts are not looked at either
    caution: int = _CAUTION
    is_known: bool = True  # all its parts so far were measured
    is_over: bool = False  # so the next forward begins another
    is_near_the_floor: bool = False  # so the code between blocks is taped
    is_under_the_floor: bool = False  # it has had to drop blocks' inputs
    repeats_the_last: bool = False  # which had to drop all, and no more
    calls: int = 0  # so far
    expected_calls: int = 0
    forward_need: int = 0  # of its latest block
    sure_free: int = 0  # a lower bound, from the latest reading
    loss: str = ""  # how the head ran
    decided: dict[Any, Any] = field(default_factory=dict)  # for the ways' own use


class Scheduler:
    def __init__(self, watch: Watch, offload: bool | str | None) -> None:
        self.watch, self.device = watch, watch.device
        self.on_gpu = arithmetic.of(watch.device).is_gpu
        self.passes = 0
        self.asks_for_activations = False  # the latest backward, for their gradients
        self.current: _Pass | None = None
        self.copies: Any = weakref.WeakValueDictionary()  # of inputs
        self.numbers = itertools.count()  # of calls
        tiers = Tiers(self.device, offload, watch.warnings)
        self.holdings = Holdings(tiers, watch.limit, watch.slack)
        self.holdings.on_empty = self._note_no_backward
        self.tally: Tally | None = None  # of the latest pass that had a backward
        self.lock = threading.RLock()
        # The latest calls, by weak references.
        self._makers: deque[Any] = deque(maxlen=_MAKERS_KEPT)
        self._gap: Call | None = None  # nothing else holds it until the next block
        self._tapes_gaps_until = 0
        self._has_forwards_in_backwards = False

    @property
    def calls(self) -> list[Call]:
        return self.holdings.calls

    @property
    def comparisons(self) -> Comparisons:
        return self.holdings.comparisons

    @property
    def drops_all(self) -> bool:
        """Say whether a call should drop all that it can, as soon as it ends."""
        current = self.current
        if current is None or not current.repeats_the_last:
            return False
        return current.calls <= current.expected_calls and current.is_known

    def begin(self, kind: Any, sizes: Sizes) -> _Pass:
        """Note that a call comes, and return its pass."""
        if self.current is None or self.current.is_over:
            self._begin_pass(kind, sizes)
        current = self.current
        assert current is not None
        current.sizes = sizes
        current.expected_calls = max(current.expected_calls, kind.count)
        if current.untaped_until:
            need = self.watch.needs.bound(Part("forward", kind), sizes)
            if self.watch.live() + need > current.untaped_until:
                current.untaped_until, current.is_ample = 0, False
        return current

    def note_checkpoint(self) -> None:
        if self.current is not None:
            self.current.caution = _CAUTION_WITH_CHECKPOINTS

    def fit(self, kind: Hashable) -> Fit | None:
        """Return the room that this pass has for the kind's compiled calls."""
        current = self.current
        assert current is not None
        free = self.watch.usable - current.start
        free -= free % max(self.watch.slack, 1)
        return self.watch.rooms.fit(kind, *current.first, free)

    def origin_of(self, tensor: Tensor) -> Origin | None:
        for known in self._makers:
            if (maker := known()) and (token := maker.token_for(tensor)) is not None:
                return Origin(known, token)
        return None

    def before_forward(self, kind: Any, way: Any, sizes: Sizes, estimate: int) -> None:
        self._enter(Part("forward", kind, way), sizes, estimate)

    def after_forward(self, kind: Any, sizes: Sizes, call: Call | None) -> None:
        if call is not None:
            self.add(call)
        if call is not None and (current := self.current) and not current.is_ample:
            current.calls += 1
            tally = self.holdings.tally
            tally.forward += call.most_held
            tally.recomputed += call.most_held if call.dropped and not call.held else 0
            if current.calls == 1 or not current.is_known:
                current.is_near_the_floor |= self._foresees_spans(current)
        self._enter(Part("between", kind), sizes)

    def add(self, call: Call) -> None:
        self.holdings.add(call)
        self._makers.appendleft(weakref.ref(call))
        self._gap = call if call.is_between_blocks else None

    def before_backward(self, call: Call) -> None:
        way, estimate = call.way, call.backward_estimate()
        with self.lock:
            self.holdings.remove(call)
            self.holdings.stash.running = weakref.ref(call)
            if self.current is None:
                self.current = _Pass(
                    (call.kind, call.sizes), call.sizes, self.watch.live()
                )
            self.current.is_over, self.tally = True, self.holdings.tally
            # A replay may hold as much as the forward did.
            forward = self.watch.needs.of(Part("forward", call.kind, way), call.sizes)
            least = forward.bytes - call.held - call.away if call.dropped else 0
            part = Part("backward", call.kind, way, torch.is_grad_enabled())
            self._enter(part, call.sizes, estimate, call, least)
            self.watch.workspace_to_come = 0
            for each in call.stored or ():
                if not each.is_away:  # its backward may write to it
                    each.discard_the_copy()
                    each.checksum = None

    def bring_back(self, stored: Iterable[Stored]) -> None:
        """Do it now, whatever the limit."""
        if away := [each for each in stored if each.is_away]:
            with self.lock:
                self.holdings.bring_back(away, 0)

    def before_head(self, how: str, estimate: int, is_trained: bool) -> None:
        if self.current is None or (self.current.is_over and not is_in_backward()):
            if not is_trained:
                self.make_room(estimate)
                return
            self._begin_pass(how, (estimate,))
        assert self.current is not None
        self.current.loss = how
        part = Part("between", how, None, is_in_backward())
        self._enter(part, self.current.sizes, least=estimate)

    def backward_begins(self, creates_graph: bool) -> None:
        self._gap = None
        if (current := self.current) is None:
            return
        # A meter cannot start within a backward, so it takes in all of it.
        if self._has_forwards_in_backwards and current.is_over and not self.holdings:
            self.watch.begin_pass(*current.first, is_a_guess=True)
        current.is_over = True
        part = Part("between", "backward", current.loss, creates_graph)
        self._enter(part, current.sizes)

    def backward_ended(self, error: BaseException | None) -> None:
        if error is not None:
            self.failed(error)
        elif not self.holdings:
            self.watch.backward_ended()

    def failed(self, error: BaseException | None) -> None:
        """Note that the pass was cut short."""
        if self.current is not None:
            self.current.is_over = True
        self.holdings.comparisons, self._gap = Comparisons(), None
        self.watch.failed(error)

    def make_room(self, need: int, caution: int = 0, firm: int | None = None) -> int:
        """Free ``need`` bytes, and ``caution`` times what is held. Return the room.

        Blocks give up their inputs only for the ``firm`` part of the need.
        """
        firm = need if firm is None else firm
        with self.lock:
            is_forward = self.current is not None and not self.current.is_over
            while True:
                free = self.free()
                wanted = need - free
                if caution:
                    held = self.holdings.held
                    excess = -((free - caution * held) // (1 + caution))
                    is_all = excess > 0 and caution == _CAUTION_WITH_CHECKPOINTS
                    wanted = max(wanted, held if is_all else excess)
                freed = (
                    self.holdings.free(wanted, free, is_forward) if wanted > 0 else 0
                )
                if not (freed := freed or self._free_inputs(firm, free, is_forward)):
                    return free
                self.watch.note_drop(freed)
                # It is read again if it can help: the script may hold what was dropped.
                if not self.holdings.has_offers and self._is_enough(firm, free + freed):
                    return free + freed

    @property
    def is_wary(self) -> bool:
        current = self.current
        return not (current is None or current.is_known or current.is_over)

    def be_cautious(self, need: int) -> None:
        """Call it wherever an unknown pass may have grown."""
        if self.current is not None and not self.current.is_known:
            self.make_room(need, self.current.caution)

    def free(self) -> int:
        unseen = self.holdings.held if self.watch.is_blind else 0
        return self.watch.usable - self.watch.live() - unseen

    def room(self) -> int:
        """Return the bytes that would be free if each block kept only its inputs."""
        return max(self.free() + self.holdings.held, 0)

    def _begin_pass(self, kind: Hashable, sizes: Sizes) -> None:
        self.passes += 1
        self._has_forwards_in_backwards |= is_in_backward()
        watch, earlier, tally = self.watch, self.current, self.holdings.tally
        self.holdings.begin_pass()
        watch.end_pass()
        whole = watch.needs.bound(Part("pass", kind), sizes)

        def fit(passes: float) -> bool:
            is_settled = not (watch.is_due or watch.is_measuring)
            return is_settled and watch.live() + passes * whole <= watch.usable

        if not (is_ample := fit(_AMPLE)):
            watch.begin_pass(kind, sizes)
        start = watch.live()
        half = (start + watch.usable) / 2 if is_ample or fit(_ENOUGH) else 0
        self.current = _Pass((kind, sizes), sizes, start, half, is_ample)
        if earlier is not None:
            self.current.expected_calls = earlier.calls
            self.current.repeats_the_last = (
                tally.recomputed > _NEARLY_ALL * tally.forward
                and not (tally.offloaded or earlier.is_under_the_floor)
                and earlier.first == (kind, sizes)
                and abs(start - earlier.start) <= 4 * watch.slack
                and not watch.is_measuring
                and self.passes % _PASSES_FOR_A_CHOICE > 0
            )

    def _enter(
        self,
        part: Part,
        sizes: Sizes,
        estimate: int = 0,
        running: Call | None = None,
        least: int = 0,
    ) -> None:
        if (current := self.current) is None or current.is_ample:
            return
        watch, holdings = self.watch, self.holdings
        heap = watch.heap if watch.heap is not None and watch.heap.is_noisy else None
        if heap is not None:
            heap.end_part(part, holdings.held + (running.held if running else 0))
        need = watch.needs.of(part, sizes)
        # A compiled plan's estimate is a simulation of its kernels.
        is_known = need.is_bound or (part.phase != "between" and part.way is not None)
        current.is_known &= is_known
        watch.note_use(need)
        rise = need.bytes if need.is_bound else max(need.bytes, int(estimate * _DOUBT))
        rise = max(rise + (running.dropped if running else 0), least)
        if part.phase == "forward":
            current.forward_need = rise
        is_proven = holdings.is_proven
        # Reading the live bytes is slow, and may have nothing to tell.
        if current.is_known and is_proven and not (heap or watch.is_measuring):
            is_spent = need.is_close and not current.is_under_the_floor
            is_spent &= not holdings.has_offers and bool(running or self.drops_all)
            # The next block's forward reads them anyway.
            is_brief = (
                part.phase == "between" and current.calls < current.expected_calls
            )
            if is_spent or (is_brief and not least and rise <= current.sure_free):
                current.sure_free = 0
                return
        if watch.is_measuring:
            watch.mark(Part("between", "dropping"), sizes, *self._holdings(running))
        # A trial replay needs room itself, so it comes before memory is short.
        if not is_proven and (
            self.free() < 2 * max(rise, estimate) or holdings.newest_rounds_by_thread
        ):
            holdings.list_all()
        caution = 0 if current.is_known and is_proven else current.caution
        wanted = rise + int(rise * _VARIATION)
        if running is not None and running.stored is not None:
            free = self._make_room_for(running, wanted, caution)
        elif running is None and need.is_close and least > need.bytes:
            # A head's estimate is generous, so it is no reason to go under the floor.
            free = self.make_room(wanted, caution, firm=need.bytes)
        else:
            free = self.make_room(wanted, caution)
        current.sure_free = max(free - rise, 0)
        if heap is not None:
            heap.begin_part(
                part, sizes, holdings.held + (running.held if running else 0)
            )
        if watch.is_measuring:
            watch.mark(part, sizes, *self._holdings(running))
        else:
            watch.expect(part, sizes, watch.usable - free, rise)

    def _make_room_for(self, running: Call, need: int, caution: int) -> int:
        """A backward gets back what was away, and the next one's is fetched ahead."""
        assert self.current is not None and running.stored is not None
        if any(each.is_gone for each in running.stored):
            need = max(need, self.current.forward_need)
        away = bytes_to_bring_back(running)
        free = self.make_room(need + away, caution)
        if any(each.is_away for each in running.stored):
            self.holdings.bring_back(running.stored, free - away - self._wary(need))
            free = self.free()
        return free - self.holdings.fetch_ahead(free - self._wary(need))

    def _free_inputs(self, need: int, free: int, is_forward: bool) -> int:
        # Paging an optimizer's state costs less than going under the floor would.
        free += self.watch.for_paging
        if (current := self.current) is None or self._is_enough(need, free):
            return 0
        # A limit that the weights alone pass cannot be helped by a slower step.
        may_span = current.start < self.watch.usable + self.watch.for_paging
        may_span &= self._lack(need, free).least <= 2 * self._input_bytes(
            len(self.holdings)
        )
        if not (may_span or self.holdings.stash.tiers.exist):
            return 0
        current.is_under_the_floor = True
        if may_span and current.is_known:
            self._tapes_gaps_until = self.passes + _PASSES_OF_TAPED_GAPS
        current.is_near_the_floor |= may_span
        to_come = max(current.expected_calls - current.calls, 0) if is_forward else 0
        lack = self._lack(need, free)
        freed = self.holdings.free_inputs(lack, to_come, may_span, is_forward)
        if freed and self.watch.heap is not None:
            self.watch.heap.note_freed_inputs(freed)
        return freed

    def _lack(self, need: int, free: int) -> Lack:
        most, is_measured = need, False
        for call in self.calls[-1:]:
            seen = self.watch.needs.of(
                Part("backward", call.kind, call.way), call.sizes
            )
            most = max(need, (seen.bytes or call.backward_estimate()) + call.dropped)
            is_measured = seen.is_close
        doubt = self._wary(most) - int(most * _LEAST_NEED[is_measured])
        return Lack(self._wary(need) - free, free - self._wary(most), doubt)

    def _is_enough(self, need: int, free: int) -> bool:
        """The margins alone are no reason to go under the floor."""
        if self.current is not None and self.current.is_under_the_floor:
            return self._wary(need) <= free
        noise = 0 if self.watch.heap is None else self.watch.heap.overcount
        return need / (1 + _VARIATION) <= free + self.watch.slack + noise

    def _wary(self, need: int) -> int:
        current = self.current
        is_doubted = current and current.is_under_the_floor and not current.is_known
        return need + int(need * _DOUBT_UNDER_THE_FLOOR) if is_doubted else need

    def _foresees_spans(self, current: _Pass) -> bool:
        if current.start >= self.watch.usable:
            return False
        to_come = max(current.expected_calls - current.calls, 0)
        inputs = self._input_bytes(to_come)
        need = current.forward_need * (1 if current.is_known else 2)
        return self.passes < self._tapes_gaps_until or self.room() < inputs + need

    def _input_bytes(self, calls: int) -> int:
        """Return a rough bound, for inputs in fp32."""
        assert self.current is not None
        return calls * max(self.current.sizes[0], self.current.first[1][0]) * 4

    def _holdings(self, running: Call | None) -> tuple[list[Holding], Holding | None]:
        def holding(call: Call) -> Holding:
            gone = sum(each.bytes for each in call.stored or () if each.is_gone)
            facts = (
                call.held,
                call.dropped,
                call.most_held,
                gone,
                call.is_between_blocks,
            )
            return Holding(call.kind, call.run, *facts)

        return list(map(holding, self.calls)), holding(running) if running else None

    def _note_no_backward(self) -> None:
        """The graph was freed, as in an evaluation without ``no_grad()``."""
        if self.current and not self.current.is_over:
            self.failed(None)

"""Following one device's passes: giving each call its way, and keeping the limit.

A pass that is like a measured one gets a schedule before its first call. ``guard``
serves all others, and checks this one at each part.
"""

import itertools
import weakref
from collections import deque
from collections.abc import Hashable

import torch
from torch import Tensor

from .._graphs.rewrites import arithmetic
from .._measure.marks import FREEING
from .._measure.rates import Rates
from .._measure.watch import Watch
from .._offload.stash import Stash
from .._offload.stored import Origin
from .._offload.tiers import Tiers
from .._runtime.callbacks import aside
from .._runtime.checksums import Comparisons
from .._runtime.collector import Collector
from .._runtime.engine import is_in_backward
from .._schedule.demands import Demand
from .._schedule.needs import LEAN, Part, Sizes
from .._schedule.options import NOTHING
from .._schedule.terms import Choice, Machine, Way
from .agenda import Agenda, Agendas, Opening
from .calls import Call, Hold, Kind
from .guard import Guard
from .holdings import Holdings
from .parts import Parts
from .passes import Pass, Stage, Turn
from .traced import Compiled


# Memory is ample if this many passes would fit at once, with nothing dropped.
_AMPLE = 2
# Until a backward is measured, it is taken to need this many of its largest tensor.
GRADIENT_COPIES = 4
# Gradients are accumulated for at most this many passes, before the state is made.
_MOST_PASSES_WITHOUT_AN_UPDATE = 256
_MAKERS_KEPT = 4


class Scheduler:
    def __init__(self, watch: Watch, offload: bool | str | None) -> None:
        self.watch, self.device = watch, watch.device
        self.on_gpu = arithmetic.of(watch.device).is_gpu
        self.passes, self.numbers = 0, itertools.count()  # of calls
        self.asks_for_activations = False  # the latest backward, for their gradients
        self.finished: Pass | None = None  # the latest that had a backward
        # Of inputs, which calls share.
        self.copies = weakref.WeakValueDictionary[Hashable, Tensor]()
        self.holdings = Holdings(self._note_no_backward)
        self.stash = Stash(Tiers(self.device, offload, watch.warnings), watch.limit)
        self.guard = Guard(watch, self.holdings, self.stash)
        self._parts = Parts(watch, self.holdings, self.stash, self.guard, self.on_gpu)
        self.agendas = Agendas(watch, self._machine)
        self.collector, self._rates = Collector(), Rates(self.device)
        self.free, self.lock = self.guard.free, self.guard.lock
        self._makers = deque[weakref.ref[Call]](maxlen=_MAKERS_KEPT)
        self._gap: Call | None = None  # nothing else holds it until the next block
        self._has_forwards_in_backwards = False
        # A loss took more than was measured, so the next may too.
        self._is_shaken = False

    @property
    def current(self) -> Pass | None:
        return self.guard.current

    @property
    def is_wary(self) -> bool:
        """True during a forward that is like no measured one."""
        current = self.guard.current
        return (
            current is not None
            and current.stage is Stage.UNKNOWN
            and not current.is_over
        )

    @property
    def awaits_state(self) -> bool:
        return self.watch.awaits_state and self.passes < _MOST_PASSES_WITHOUT_AN_UPDATE

    @property
    def is_in_the_way(self) -> bool:
        """True after the last block, while we hold what the script would have freed."""
        current = self.guard.current
        if current is None or current.is_over or current.calls_to_come:
            return False
        return self.on_gpu and current.has_checkpoints and self.holdings.held > 0

    def get_out_of_the_way(self) -> int:
        """Free all that can be, since the device has run out. Return the bytes."""
        self.watch.make_due()
        self._is_shaken = True
        return self.guard.drop_all()

    def room(self) -> int:
        """Return the bytes that would be free if each block kept only its inputs."""
        return max(self.free() + self.holdings.held, 0)

    def begin(self, kind: Kind, sizes: Sizes) -> Pass:
        """Note that a call comes, and return its pass."""
        if (current := self.guard.current) is None or current.is_over:
            current = self._begin_pass(kind, sizes)
        current.sizes = sizes
        current.expected_calls = max(current.expected_calls, kind.count)
        return current

    def choose(self, kind: Kind, call: Compiled | None = None) -> Choice | None:
        """Return the way of the call that comes next, if the pass has a schedule."""
        assert (current := self.guard.current) is not None
        slot, opening, agenda = len(current.turns), current.opening, current.agenda
        if agenda is None and not (current.stage is Stage.AMPLE and call is None):
            with aside():
                agenda = current.agenda = self.agendas.first(
                    opening, None if slot else call
                )
                if agenda and not slot and self._sends_the_model_off(current, agenda):
                    agenda = current.agenda = None
        choice = None
        if agenda is not None and agenda.kind_at(slot) is kind:
            agenda = current.agenda = self.agendas.revised(agenda, opening, slot, call)
            current.tapes_gaps |= agenda.sweeps > 0
            choice = agenda.schedule.choices[slot]
        elif current.stage is not Stage.AMPLE:
            current.move_to(Stage.DEPARTED)
        if call is not None:
            self.agendas.note(opening, slot, call)
        return choice

    def knows(self, kind: Kind) -> bool:
        """Say whether a measured pass that began as this one did had such a call."""
        assert (current := self.guard.current) is not None
        near = current.opening.outlines_in(self.watch.outlines)
        return any(d.kind is kind for each in near if each for d in each.demands)

    def eager_agenda(self, kind: Kind) -> Agenda | None:
        """Return this pass's schedule, were the kind that comes next to be eager."""
        assert (current := self.guard.current) is not None
        if not self.knows(kind):
            return None
        with aside():
            agenda = current.agenda or self.agendas.first(current.opening, None)
        if agenda is None or agenda.kind_at(slot := len(current.turns)) is not kind:
            return agenda
        return self.agendas.revised(agenda, current.opening, slot, None)

    def runs_any_compiled(self, kind: Kind) -> bool:
        agenda = self.current and self.current.agenda
        ways = (
            enumerate(c.option.way for c in agenda.schedule.choices) if agenda else ()
        )
        return any(w is Way.COMPILED and agenda.kind_at(n) is kind for n, w in ways)  # type: ignore[union-attr]

    def before_forward(
        self, kind: Kind, sizes: Sizes, estimate: int, plan: Hashable = None
    ) -> Turn:
        """A compiled call's choice is made already, and ``estimate`` is its plan's."""
        assert (current := self.guard.current) is not None
        slot, agenda = len(current.turns), current.agenda
        if plan is None:
            choice = self.choose(kind)
        elif agenda is not None and agenda.kind_at(slot) is kind:
            choice = agenda.schedule.choices[slot]
        else:
            choice = None
        current.turns.append(turn := Turn(kind, sizes, slot, choice))
        current.forwards.run[kind] += sizes[0]
        part = Part(
            "forward", kind, plan, plan is not None and current.opening.has_gradients
        )
        needs = self.watch.needs
        if current.stage is Stage.AMPLE:
            need = needs.bound(part, sizes) if plan is None else estimate
            if not self._is_in_the_lower_half(current, need):
                current.move_to(Stage.DEPARTED)
        if plan is None and kind.has_checkpoints and current.stage is not Stage.AMPLE:
            estimate = max(estimate, needs.of(part, sizes).bytes)
            turn.is_lean = (
                choice.option.dropped == 1
                if choice
                else self.guard.is_too_tight(estimate)
            )
        if turn.is_lean:
            part = part._replace(variant=LEAN)
            # Until it is measured, inputs leave only for what it surely needs.
            if not needs.of(part, sizes).is_bound:
                self._parts.enter(
                    part, sizes, estimate, slot, firm=kind.lean_estimate, is_known=True
                )
                return turn
        self._parts.enter(part, sizes, estimate, slot)
        return turn

    def hold_for(self, turn: Turn, has_checkpoint: bool) -> Hold:
        """Return how an eager call must run, for its choice and for the guard."""
        assert (current := self.guard.current) is not None
        hooked = Hold.HOOKED if has_checkpoint else Hold.BARE
        if current.stage is Stage.AMPLE:
            return hooked
        self.collector.hold_off()
        agenda, option = current.agenda, turn.choice and turn.choice.option
        is_planned = current.stage is not Stage.UNKNOWN and not self.watch.is_measuring
        if is_planned and agenda and option and not agenda.sweeps:
            if option.way is Way.CHECKPOINT and has_checkpoint:
                return Hold.HOOKED
            if option.way is Way.KEEP and (option.link_bytes or has_checkpoint):
                return Hold.HOOKED
            # A pass may yet depart, so half of the room holds only what can be freed.
            if agenda.keeps_all and self._is_in_the_lower_half(current, option.forward):
                current.has_bare_calls = True
                return Hold.BARE
            if option.way is Way.KEEP and self.stash.tiers.has_the_host:
                return Hold.HOOKED
        return Hold.TAPED

    def after_forward(self, turn: Turn, call: Call | None) -> None:
        if (current := self.guard.current) is None:
            return
        if call is not None:
            call.slot = turn.slot
            self.add(call)
            current.calls += 1
        if current.stage is Stage.AMPLE:
            return
        if self.watch.is_measuring:
            self._parts.mark(FREEING, turn.sizes)
            turn.costs = NOTHING if call is None else call.costs()
        self.guard.finish_copies()
        if call is not None and turn.choice is not None:
            self._follow(current, call, turn.choice)
        if current.stage > Stage.PLANNED and not current.tapes_gaps:
            current.tapes_gaps = self._foresees_spans(current)
        # The next block's forward reads the live bytes anyway.
        is_brief = current.stage is Stage.PLANNED and current.calls_to_come > 0
        if self.watch.is_measuring or not is_brief:
            self._parts.enter(
                Part("between", turn.kind), turn.sizes, begins_copies=False
            )

    def add(self, call: Call) -> None:
        self.holdings.add(call)
        self._makers.appendleft(weakref.ref(call))
        self._gap = call if call.is_between_blocks else None

    def origin_of(self, tensor: Tensor) -> Origin | None:
        for known in self._makers:
            if (maker := known()) and (token := maker.token_for(tensor)) is not None:
                return Origin(weakref.ref(maker), token)
        return None

    def before_head(self, how: str, estimate: int, is_trained: bool) -> None:
        if (current := self.current) is None or (
            current.is_over and not is_in_backward()
        ):
            if not is_trained:
                self.guard.make_room(estimate)
                return
            current = self._begin_pass(how, (estimate,))
        current.loss, part = how, Part("between", how, None, is_in_backward())
        # Tiles may have grown since they were measured, and whole logits have not.
        is_sure = how != "tiles" and self.watch.needs.of(part, current.sizes).is_close
        self._parts.enter(part, current.sizes, least=0 if is_sure else estimate)

    def foresee(self, need: int) -> None:
        """Weights leave if this guess at a first call passes the card."""
        if self.guard.placing is not None and (wanted := need - self.room()) > 0:
            with self.lock:
                self.guard.placing.free(wanted)

    def be_cautious(self, need: int) -> None:
        """Make room for it, if the pass is like no measured one."""
        if self.current is not None and self.current.stage is Stage.UNKNOWN:
            self.guard.make_room(need)

    def backward_begins(self, creates_graph: bool) -> None:
        self._gap = None
        if (current := self.current) is None:
            return
        # A meter cannot start within a backward, so it takes in all of it.
        if self._has_forwards_in_backwards and current.is_over and not self.holdings:
            self.watch.begin_pass(current.opening, False, is_a_guess=True)
        surplus = 0 if current.is_over else self._parts.surplus_before_backward(current)
        if not current.is_over:  # its calls may all be bare, and so report no backward
            self.finished = current
        current.is_over = True
        self.guard.courier.cancel()
        self.guard.finish_copies()
        part = Part("between", "backward", None, (current.loss, creates_graph))
        if surplus:  # the loss has a new term, whose backward no pass has shown
            current.move_to(Stage.DEPARTED)
            surplus = (
                GRADIENT_COPIES * surplus
                + self.watch.needs.of(part, current.sizes).bytes
            )
        self._parts.enter(part, current.sizes, least=surplus)
        if surplus and not self.watch.is_measuring:
            self.watch.make_due()
            self._is_shaken = True

    def before_backward(self, call: Call) -> None:
        with self.lock:
            self.holdings.remove(call)
            self.stash.running = weakref.ref(call)
            if (current := self.current) is None:
                opening = Opening(call.kind, False, call.sizes, self.watch.live(), 0)
                current = self.guard.current = Pass(
                    opening, Stage.UNKNOWN, call.sizes, 0
                )
            current.is_over, self.finished = True, current
            variant = (
                current.opening.has_gradients if call.plan else torch.is_grad_enabled()
            )
            part, least = Part("backward", call.kind, call.plan, variant), 0
            # A second run holds what the forward did. So may a replay, until measured.
            is_known = (
                call.kind in self.watch.needs.replayed and not call.is_handed_over
            )
            if call.dropped and not (call.plan or is_known):
                least = self.watch.needs.of(
                    Part("forward", call.kind), call.sizes
                ).bytes
                least -= call.held + call.away
            is_own = call.number >= current.first_number and not call.is_between_blocks
            slot = call.slot if is_own else -1
            self._parts.enter(
                part, call.sizes, call.backward_estimate(), slot, call, least
            )
            self.watch.workspace_to_come = 0
            if call.noise and self.watch.heap is not None:
                self.watch.heap.note_freed_objects(call.noise)
            if not call.is_between_blocks:
                current.forwards.again[call.kind] += call.recomputed * call.sizes[0]  # type: ignore[assignment]
            for each in call.stored or ():
                if not each.is_away:  # its backward may write to it
                    each.discard_the_copy()
                    each.checksum = None

    def after_backward(self, call: Call) -> None:
        """A compiled call's backward has an end that can be seen."""
        if self.watch.is_measuring or self.holdings.has_offers:
            self._parts.enter(Part("between", call.kind, None, "after"), call.sizes)

    def backward_ended(self, error: BaseException | None) -> None:
        if error is not None:
            return self.failed(error)
        self.collector.resume()
        if not self.holdings or (
            self.current and not self._has_own_calls(self.current)
        ):
            self.watch.backward_ended()

    def failed(self, error: BaseException | None) -> None:
        """Note that the pass was cut short."""
        if self.current is not None:
            self.current.is_over = True
        self.guard.comparisons, self._gap = Comparisons(), None
        self.guard.courier.cancel()
        self.collector.resume()
        self.watch.failed(error)

    def _begin_pass(self, kind: Hashable, sizes: Sizes) -> Pass:
        self.passes += 1
        self._has_forwards_in_backwards |= is_in_backward()
        watch, earlier = self.watch, self.current
        self.holdings.begin_pass()
        watch.end_pass()
        if (placing := self.guard.placing) is not None:
            placing.begin_pass(watch.has_outlines)
            watch.follow_the_model()
        has_worked = earlier is not None and earlier.has_worked
        if (
            earlier is not None
            and has_worked
            and self._was_unlike_its_schedule(earlier)
        ):
            watch.make_due()
        overlaps = any(each.had_a_backward for each in self.holdings.newest(1))
        opening = Opening(
            kind, watch.has_gradients(), sizes, 0, self.holdings.held, overlaps
        )
        if placing is not None:
            placing.revise(opening, self.agendas)
        # The step of an optimizer that the script compiles shows only by this.
        if watch.awaits_state and self.finished and not opening.has_gradients:
            watch.optimizer_stepped()
        whole = _AMPLE * watch.needs.bound(Part("pass", opening.key), sizes)
        is_settled = not (watch.is_due(opening) or watch.is_measuring)
        if not (is_ample := is_settled and watch.live() + whole <= watch.usable):
            watch.begin_pass(opening, has_worked)
        stage = Stage.AMPLE if is_ample else Stage.PLANNED
        if self._is_shaken:
            stage, self._is_shaken = Stage.UNKNOWN, False
        opening = opening._replace(start=watch.live())
        current = Pass(opening, stage, sizes, earlier.calls if earlier else 0)
        current.first_number = next(self.numbers)
        self.guard.current = current
        watch.calls = lambda: [Demand(t.kind, t.sizes, t.costs) for t in current.turns]
        return current

    def _sends_the_model_off(self, current: Pass, agenda: Agenda) -> bool:
        placing = self.guard.placing
        if placing is None or not placing.turns_on_for(agenda, current.opening):
            return False
        self.watch.follow_the_model()
        current.opening = current.opening._replace(start=self.watch.live())
        return True

    def _was_unlike_its_schedule(self, earlier: Pass) -> bool:
        if (agenda := earlier.agenda) is None or earlier is not self.finished:
            return False
        outline = agenda.menus.outline
        has_shrunk = earlier.opening.start + self.watch.doubt < outline.start
        has_shrunk &= earlier.opening.sizes == outline.sizes
        is_shorter = len(earlier.turns) < len(outline.demands)
        return earlier.stage is Stage.DEPARTED or is_shorter or has_shrunk

    def _follow(self, current: Pass, call: Call, choice: Choice) -> None:
        option = choice.option
        if option.way is Way.CHECKPOINT and current.tapes_gaps:
            option = option._replace(way=Way.REPLAY)  # a span needs its tape
        if option.dropped:
            with self.lock, aside():
                call.follow(option)
            if option.way is Way.REPLAY and call.kind.why_not_replayed:
                self.agendas.forget()
        if option.link_bytes:
            self.guard.courier.order(call, option.link_bytes, choice.is_hidden)

    def _is_in_the_lower_half(self, current: Pass, need: float) -> bool:
        return (
            2 * (self.watch.live() + need) <= current.opening.start + self.watch.usable
        )

    def _foresees_spans(self, current: Pass) -> bool:
        if current.opening.start >= self.watch.usable or self.stash.tiers.has_the_host:
            return False
        # A rough bound, for inputs in fp32 and a backward of twice the forward's need.
        inputs = (
            4 * current.calls_to_come * max(current.sizes[0], current.opening.sizes[0])
        )
        return self.room() < inputs + 2 * current.forward_need

    def _has_own_calls(self, current: Pass) -> bool:
        return any(c.number >= current.first_number for c in self.holdings.newest(1))

    def _machine(self, work: float) -> Machine:
        tiers, room = self.stash.tiers, self.free()
        launch_time, link_time = self._rates.times(room, work, tiers.has_the_host)
        if tiers.exist and not tiers.has_the_host:
            link_time = tiers.time_per_byte(room) / 2
        facts = self.on_gpu, tiers.hide_copies, tiers.room, self.stash.least
        placing = self.guard.placing
        return Machine(
            launch_time, link_time, *facts, placing.fetched if placing else 0
        )

    def _note_no_backward(self) -> None:
        """The graph was freed, as in an evaluation without ``no_grad()``."""
        if self.current and not self.current.is_over:
            self.failed(None)

"""An eager call whose saved tensors can be dropped one by one, and replayed."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._schedule.options import Costs, NOTHING, Timing
from .._schedule.terms import Option, Way
from .._step.calls import Offer
from .._step.scheduler import GRADIENT_COPIES
from .call_inputs import Input, is_weight
from .kept_call import KeptCall
from .ladders import Ladder, ladder_of
from .ledger import is_plain, NotDense
from .op_facts import rounds_by_thread
from .replaying import rebuildable, Replay
from .rereads import changed_error, Rereads
from .saved import Saved
from .tape import Tape
from .values import seen_as, Value, View
from .verdicts import GATHERED, judge


# A replay is as low as a checkpoint if it must keep no more than this share.
_NEGLIGIBLE = 1 / 256
# In an unknown pass, the limit is checked each time that a call saves this share of it.
_CHECKED_SHARE = 1 / 32
_MOST_LADDERS = 256


class DroppingCall(KeptCall):
    _follows_changes = False  # of its inputs, as a checkpoint's second run would

    def open(self, given: Sequence[Tensor] = ()) -> None:
        self.tape: Any = Tape(self.kind.ops, self.sizes[0])
        self.tape.arguments = set(map(id, given))
        self.tape.is_checkpointed = self.trusts_inputs
        self._copied = 0  # bytes of inputs, since the script changed them
        self._holders: dict[Value, list[weakref.ref[Saved]]] = {}
        self._droppable: set[Value] = set()
        self._gone: set[Value] = set()
        # Copies of what autograd holds, of the values that replays start from.
        self._pinned: list[Saved] | None = None
        self._starts: list[Saved] = []  # that only replays need
        self._rereads: Rereads | None = None
        self._held = self._checked = 0
        self._highest = 0  # of its forward with temporaries, at those checks
        self._rung, self._replay_time = 0, 0.0  # how many are dropped, and at what cost
        self._own_ladder: Ladder | None = None
        self._interval = int(self.scheduler.watch.limit * _CHECKED_SHARE)
        super().open()
        watch = self.scheduler.watch
        self._level = None if watch.heap is None else watch.live()
        self.tape.start()

    def pack(self, tensor: Tensor) -> Saved:
        saved, tape = KeptCall.pack(self, tensor), self.tape
        if not (tape.is_on and (type(tensor) is Tensor or is_plain(tensor))):
            return saved
        try:
            saved.view = view = tape.view_of(tensor, False)
        except NotDense:
            return saved
        if type(source := view[0]) is Input:
            source.is_saved = True
        elif (holders := self._holders.get(source)) is not None:
            holders.append(self._saved[-1])
        else:
            self._holders[source] = [self._saved[-1]]
            self._held += source.bytes
            if self._held > self._checked + self._interval:
                self._checked = self._held
                if self._held < self.scheduler.watch.limit:  # so there are few counts
                    self._highest = max(self._highest, tape.most_bytes())
                self.scheduler.be_cautious(
                    0 if self.is_lean else GRADIENT_COPIES * source.bytes
                )
        if self.is_lean and type(source) is Value and source.step is not None:
            self._let_go_of([source])
        return saved

    @property
    def tensors_saved(self) -> float:
        """In copies of the largest."""
        return self.held / max((each.bytes for each in self._holders), default=1)

    @property
    def is_empty(self) -> bool:
        return not (self._saved or self.tape.values)

    def stop_taping(self, cause: str) -> None:
        if self.tape.is_on and self.tape.is_on_top:
            self.tape.stop()
            self.kind.bar_replays(cause)

    def close(self) -> bool:
        tape, kind = self.tape, self.kind
        tape.stop()
        self.remove_hooks()
        if self.is_empty and not (tape.writes_to_inputs or tape.has_collectives):
            return False
        with torch._C.DisableTorchFunction():
            for each in tape.inputs:
                each.let_go_of_the_graph()
                if not (each.is_weight or each.is_copy or each.was_written):
                    self._note_origin(each, each.tensor)
            self._note_originals()
            names = (each.facts.name for each in tape.steps)
            self.rounds_by_thread = rounds_by_thread(self.scheduler.device, names)
            self.may_be_run_again = not self.rounds_by_thread
            # Its second run may stop before such a write, and so save other values.
            if self.checkpoint and any(each.was_written for each in self._holders):
                kind.leave_alone("it writes to a tensor that it has saved")
            elif not self.trusts_inputs:
                self._follow_writes()
            self._keep_starts()
            judge(kind, tape, self.is_trial, self.checkpoint is not None)
            if kind.timing is None and not self.is_between_blocks:
                self._ladder()
            if self._gone:
                self._settle_early_drops()
            else:
                self._sort_out()
        if (heap := self.scheduler.watch.heap) and self._level is not None:
            self.noise = heap.holds_at_most(self._level + tape.most_bytes())
        self._largest = max((each.bytes for each in self._holders), default=0)
        kind.lean_estimate = GRADIENT_COPIES * self._largest
        kind.least_need = max(
            self.most_held + kind.lean_estimate - self._largest, self._highest
        )
        # The next call may save more, as one whose input has a gradient does.
        kind.forward_estimate = kind.least_need + self._largest
        if self._droppable:
            self.is_proven = kind.proven.issuperset(s.facts for s in tape.steps)
            # A checkpoint would read the changed inputs too.
            if self.is_trial or not self.trusts_inputs:
                self._rereads = Rereads(self, tape.inputs)
        return super().close()

    @property
    def recomputed(self) -> float:
        if self.is_handed_over or not self._gone:
            return self.is_handed_over
        return self._replay_time / (self._ladder().timing.rerun or 1)

    def timing(self) -> Timing:
        return self._ladder().timing if self.tape.steps else super().timing()

    def costs(self) -> Costs | None:
        if not (costs := super().costs()) or costs is NOTHING or not self._droppable:
            return costs
        sizes = tuple(v.bytes for v in self._holders if v not in self._droppable)
        rungs = self._ladder().rungs
        return costs._replace(
            sizes=sizes, inputs=tuple(self.activations.values()), rungs=rungs
        )

    def follow(self, option: Option) -> None:
        """Drop the rungs that come nearest to the option's share."""
        if option.way is Way.CHECKPOINT and self.checkpoint is not None:
            return self.hand_over()
        self.prove()
        while self._droppable and self._pinned is None:
            self._prepare()
        if not self._droppable:
            return self.hand_over()
        left, count = option.dropped * self.most_held, 0
        for rung in self._ladder().rungs:
            count += option.dropped == 1 or 2 * left >= sum(rung.sizes)
            left -= sum(rung.sizes)
        self._step_down(count - self._rung)

    def offer(self) -> Offer | None:
        if not self._droppable:
            return super().offer()
        if rungs := self._ladder().rungs[self._rung :]:
            return Offer(sum(rungs[0].sizes), rungs[0].time)
        if not self._is_above_its_checkpoint:
            return None
        return Offer(self.held, max(self.timing().rerun - self._replay_time, 0))

    def drop(self) -> None:
        if not self._droppable:
            self.hand_over()
        elif self._rung == len(self._ladder().rungs):
            if self._is_above_its_checkpoint:
                self.hand_over()
        elif self._pinned is not None or self._prepare():
            self._step_down(1)

    def hand_over(self) -> None:
        if self.dependents and self.checkpoint is not None:
            self.stop_remaking()  # while it still has what that starts from
        super().hand_over()
        if self.is_handed_over and self._is_closed:
            self.forget_the_forward()

    def holders(self) -> Iterator[tuple[Any, bool, Any]]:
        """A trial replay and the copies of inputs need all to be on the device."""
        self.prove()
        while self.tape.steps and self._pinned is None:
            self._prepare()
        return super().holders()

    def restore(self) -> None:
        if self._gone and not self._is_closed:  # a backward within its forward
            return self.hand_over()
        if self.stored:
            self.bring_back()
        if not self._gone:
            return
        with torch._C.DisableTorchFunction():
            wanted = {each for each in self._gone if self._holder_of(each)}
            replay = self._replay(wanted, self._kept())
            for each in replay.inputs if self._follows_changes else ():
                each.follow()
            changed = [e for e in replay.inputs if not e.is_current or e.is_freed]
            if changed or not replay.is_possible:
                return self._give_up(changed)
            if self._rereads is not None and not self.trusts_inputs:
                self._rereads.check(replay.inputs, self.kind, self.block)
        replay.run(self._put_back)
        self._note_dropped(-self.dropped)
        self._gone, self._rung, self._replay_time = set(), 0, 0

    def _replay(self, wanted: set[Value], kept: dict[Value, Tensor]) -> Replay:
        return Replay(wanted, kept, self.tape.settings)

    @property
    def _is_above_its_checkpoint(self) -> bool:
        """Say whether handing over would free what replays cannot."""
        if self.checkpoint is None or self.is_handed_over or self.dependents:
            return False
        current, kept = self.scheduler.current, self.held
        # A span needs the tape, and frees an input.
        if current is not None and current.tapes_gaps and kept < self._input_bytes():
            return False
        return kept > _NEGLIGIBLE * self.most_held

    def _unseen_bytes(self) -> int:
        """Return those of saved tensors that are not dense, which ``held`` lacks."""
        unseen = (s.tensor for s in self._living() if s.view is None)
        own = (t for t in unseen if t is not None and not is_weight(t))
        return sum(each.numel() * each.itemsize for each in own)

    def _input_bytes(self) -> int:
        return sum(each.bytes for each in self.tape.inputs if each.is_activation)

    def _follow_writes(self) -> None:
        """A backward reads a storage's last contents, if the version has not moved.

        A cell's gates are parts of one storage, each with a version of its own.
        """
        for value in [each for each in self._holders if each.was_written]:
            holders = [saved for known in self._holders[value] if (saved := known())]
            if not holders or not all(
                s.tensor is not None and s.is_current for s in holders
            ):
                continue
            last = self.tape.value_in(holders[0].tensor)
            if last is None or last.step is None or not last.is_whole:
                continue
            self._held -= value.bytes - last.bytes * (last not in self._holders)
            self._holders.setdefault(last, []).extend(self._holders.pop(value))
            for saved in holders:
                saved.view = last, *saved.view[1:]

    def _keep_starts(self) -> None:
        """Keep results that cannot be made again, as far as that frees more."""
        tape, current = self.tape, self.scheduler.current
        retained, tape.retained = tape.retained, {}
        unsaved = [v for v in retained if v.is_last and v not in self._holders]
        if not unsaved:
            return
        unsaved.sort(key=lambda each: each.bytes)
        held = [each for each in self._holders if each.is_last]

        def gain(count: int) -> int:
            found = rebuildable([*held, *unsaved[:count]], tape.steps, set())
            spans = count == len(unsaved) and current is not None and current.tapes_gaps
            freed = sum(each.bytes for each in found) + spans * self._input_bytes()
            return freed - sum(each.bytes for each in unsaved[:count])

        ends = {each.bytes: place + 1 for place, each in enumerate(unsaved)}
        for value in unsaved[: max([0, *ends.values()], key=gain)]:
            tensor = retained[value].detach()
            layout = (
                tensor.dtype,
                tensor.shape,
                tensor.stride(),
                tensor.storage_offset(),
            )
            self._starts.append(start := _own_holder(tensor, (value, *layout)))
            self._holders[value] = [weakref.ref(start)]
            self._held = self.held + value.bytes

    def _sort_out(self) -> None:
        """Find what can be dropped."""
        tape, kind = self.tape, self.kind
        lost = {each for each in tape.inputs if each.was_written}
        # Otherwise a replay starts from saved values, which may since have been freed.
        is_simple = not (
            lost or tape.opaque or kind.why_not_replayed or kind.why_left_alone
        )
        if is_simple and self._droppable:
            return
        held = [
            each for each in self._holders if each.is_last and self._holder_of(each)
        ]
        is_whole = not (tape.opaque or lost)
        found = set(held) if is_whole else rebuildable(held, tape.steps, lost)
        if found != self._droppable:
            self._droppable, self._own_ladder, self._rung = found, None, 0
        if self.checkpoint and self._unseen_bytes() > _NEGLIGIBLE * self.most_held:
            kind.bar_replays("it saves tensors that are not dense")
        # Replays hold the call's inputs, where autograd may have held none of them.
        price = sum(e.bytes for e in tape.inputs if e.is_activation and not e.is_saved)
        gain = sum(each.bytes for each in self._droppable)
        if kind.why_not_replayed or gain <= (0 if self.checkpoint else price):
            self.forget_the_forward()
        if kind.why_left_alone:
            self.hand_over()

    def _let_go_of(self, values: Iterable[Value]) -> None:
        """One that has been offloaded since it was offered is left so."""
        size, gone = 0, self._gone
        for value in values:
            for known in self._holders[value]:
                if (saved := known()) is not None and saved.tensor is not None:
                    saved.holder, saved.tensor = saved.tensor.device, None
                    size += 0 if value in gone else value.bytes
                    gone.add(value)
        self._note_dropped(size)

    def _become_lean(self) -> None:
        """Its kind's first call keeps what it saves, for a trial replay."""
        self.is_lean = bool(self.kind.proven)

    def _settle_early_drops(self) -> None:
        """The checkpoint takes over, unless a proven replay makes all that is gone."""
        gone = {each for each in self._gone if self._holder_of(each)}
        is_proven = self.kind.proven.issuperset(s.facts for s in self.tape.steps)
        if is_proven and not self.is_handed_over:
            while not self._prepare():
                pass
        if is_proven and gone <= self._droppable and not self.is_handed_over:
            return self._step_down(len(self._ladder().rungs))
        if not is_proven:
            self.kind.proven.clear()  # so the next call keeps its values, for a trial
        self.hand_over()
        self.forget_the_forward()

    def _step_down(self, count: int) -> None:
        values = list(self._holders)
        for rung in self._ladder().rungs[self._rung : self._rung + max(count, 0)]:
            self._rung, self._replay_time = (
                self._rung + 1,
                self._replay_time + rung.time,
            )
            self._let_go_of(
                self._droppable.intersection(values[n] for n in rung.places)
            )

    def _ladder(self) -> Ladder:
        """Calls with equal counts and bytes are taken to be alike."""
        if self._own_ladder is not None:
            return self._own_ladder
        kind, tape, saved = self.kind, self.tape, list(self._holders)
        key = len(tape.steps), len(saved), len(self._droppable), self.most_held
        if (ladder := kind.ladders.get(key)) is None:
            if len(kind.ladders) > _MOST_LADDERS:
                kind.ladders.clear()
            facts = saved, self._droppable, self.scheduler.on_gpu
            ladder = kind.ladders[key] = ladder_of(
                tape.steps, tape.values.values(), *facts
            )
            kind.timing = ladder.timing, self.sizes[0]
            kind.time_per_element = ladder.timing.time / max(self.sizes[0], 1)
        self._own_ladder = ladder
        return ladder

    def _prepare(self) -> bool:
        """Secure what a replay starts from. Return False if the offers have changed."""
        before = self._droppable
        with torch._C.DisableTorchFunction():
            if self.checkpoint is not None and any(
                e.was_swapped for e in self.tape.inputs
            ):
                self.kind.leave_alone(GATHERED)
            self._sort_out()
            if self._droppable != before:
                return False
            kept = self._kept() if len(before) < len(self._holders) else ()
            self._pinned = [self._pin(each) for each in kept if each not in before]
            if not self.trusts_inputs:
                for each in self.tape.inputs:
                    is_whole = each.is_present and each.is_current and not each.is_freed
                    if is_whole and each.is_at_risk(self.sizes[0]):
                        each.keep_a_copy(self.scheduler.copies)
        return True

    def _pin(self, value: Value) -> Saved:
        """Autograd may free its own before a replay needs it."""
        own = self._holder_of(value)
        assert own is not None
        pin = _own_holder(own.tensor, own.view)
        pin.version = own.version
        self._holders[value].append(weakref.ref(pin))
        return pin

    def _inputs_held(self) -> Iterable[Input]:
        return self.tape.inputs

    def _all_saved(self) -> list[Saved]:
        """It leaves out weights' views, which are no longer known as such."""
        found = (*self._living(), *self._starts, *(self._pinned or ()))
        sources = (saved.view and saved.view[0] for saved in found)
        return [
            s for s, v in zip(found, sources) if not (type(v) is Input and v.is_weight)
        ]

    def _holder_of(self, value: Value) -> Saved | None:
        for known in self._holders[value]:
            if (saved := known()) is not None:
                return saved
        return None

    def _kept(self) -> dict[Value, Tensor]:
        """Return the saved values that are there, as they were."""
        kept = {}
        for value in self._holders:
            if value.is_last and value not in self._gone:
                saved = self._holder_of(value)
                if saved is None or saved.tensor is None or not saved.is_current:
                    continue
                # A hook may give a weight other data.
                if saved.tensor.untyped_storage() is value.storage():
                    kept[value] = saved.tensor
        return kept

    def _put_back(self, value: Value, made: Tensor) -> Tensor:
        for known in self._holders[value]:
            if (saved := known()) is not None:
                saved.tensor = tensor = seen_as(made, saved.view)
                saved.version = tensor._version
        value.storage = weakref.ref(made.untyped_storage())
        return made

    def _give_up(self, changed: list[Input]) -> None:
        if self.checkpoint is not None:
            return self.hand_over()
        tensor = changed[0].tensor if changed else None
        raise changed_error(
            self.kind, self.block, tensor, () if tensor is None else tensor.shape
        )

    def forget_the_forward(self) -> None:
        """Free the inputs, which the steps hold."""
        if self.dependents:
            self.stop_remaking()
        self.may_be_run_again = False
        if self.tape.steps or self.tape.inputs:
            for each in self.tape.inputs:
                each.tensor, each.is_lost = None, True
            self.tape = Tape(self.kind.ops)
        self._droppable, self._gone, self._own_ladder = set(), set(), None
        self._pinned = self._rereads = None
        starts, self._starts = self._starts, []
        if starts and not self.is_handed_over:
            here = (each for each in starts if each.tensor is not None)
            self._held = self.held - sum(each.view[0].bytes for each in here)
            self.scheduler.holdings.note_change(self)
        self.is_proven = True


def _own_holder(tensor: Tensor, view: View) -> Saved:
    """Autograd knows nothing of it."""
    own = Saved()
    own.tensor, own.version, own.view = tensor, tensor._version, view
    own.call = own.original = own.traits = None
    return own

"""Trials of a call's replays, and making its results again for a span."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .._state import state
from .._step.chain import changed_span
from .call_inputs import version_of
from .dropping_call import DroppingCall
from .replaying import Replay
from .values import Value
from .verdicts import checksums_of, Fault, fault_of, remakes


# A trial replay may hold this many of the largest saved tensor, as beside LoRA.
_TRIAL_COPIES = 4


class ProvenCall(DroppingCall):
    def prove(self) -> None:
        if self._droppable and not self.is_proven:
            self._prove()

    @property
    def rereads_its_own(self) -> bool:  # type: ignore[override]
        return bool(self._pinned)

    def token_for(self, tensor: Tensor) -> Any:
        if (value := self.tape.value_in(tensor)) is None or value.step is None:
            return None
        writes, earlier = 0, value
        while type(earlier.place) is Value:
            step, earlier = earlier.step, earlier.place
            writes += not (step and step.facts.is_launch)  # which moves no version
        return value if version_of(tensor) == writes else None

    def can_remake(self, value: Any, storage: UntypedStorage) -> bool:
        if storage in state.changed or storage.nbytes() != value.bytes:
            return False
        with torch._C.DisableTorchFunction():
            pinned = {each.view[0]: each.tensor for each in self._pinned or ()}
            pinned.pop(value, None)
            replay = self._replay({value}, pinned)
            present = (each for each in replay.inputs if each.tensor is not None)
            if not replay.is_possible or any(each.is_lost for each in replay.inputs):
                return False
            if any(each.is_freed or not each.is_current for each in present):
                return False
        return self._trial_passes(value, storage)

    def remake(self, values: Sequence[Any]) -> list[Tensor]:
        made: dict[Value, Tensor] = {}
        self._replay_of(values).run(made.setdefault)
        return [made[each] for each in values]

    def _prove(self) -> None:
        """Replay all once, and compare that with what was saved."""
        kind, steps = self.kind, self.tape.steps
        if kind.why_not_replayed:
            return self.forget_the_forward()
        if kind.ops.unrepeatable:
            self.tape.disown(kind.ops.unrepeatable, self._holders)
            with torch._C.DisableTorchFunction():
                self._sort_out()
        if kind.proven.issuperset(each.facts for each in steps):
            self.is_proven = True
            return
        with torch._C.DisableTorchFunction():
            self._sort_out()
            if not self._droppable:
                return
            kept = self._kept()
            wanted = {each for each in self._droppable if each in kept}
            replay = self._replay(
                wanted, {v: t for v, t in kept.items() if v not in wanted}
            )
            if not replay.is_possible or any(
                e.is_freed or e.was_swapped for e in replay.inputs
            ):
                return self.forget_the_forward()
            if self._rereads is not None and self._rereads.have_changed():
                return self.forget_the_forward()
            expected = checksums_of({each: self._holder_of(each) for each in wanted})
        is_short = self.scheduler.free() < _TRIAL_COPIES * self._largest
        if not (is_short and self._prepare()):
            fault = fault_of(replay, expected, kept)
        elif self.checkpoint is None:
            self._try_a_result_early(kept)
            fault = self._fault_from_the_end(wanted, expected, kept)
        else:  # it can stand in if the trial fails
            kept.clear()
            self._step_down(len(self._ladder().rungs))
            fault = fault_of(replay, expected, kept)
        if fault:
            return self._give_way_to(fault)
        self.is_proven = True
        kind.proven.update(each.facts for each in steps)
        self._try_a_result_early(kept)

    def _fault_from_the_end(
        self, wanted: set[Value], expected: Any, kept: dict[Value, Tensor]
    ) -> Fault | None:
        """Drop values once they are proven, so as to hold no more than the forward.

        Each replay takes on as many bytes as are freed, so there are few replays.
        """
        left = sorted(wanted, key=lambda each: each.step.index)  # type: ignore[union-attr]
        freed = 0
        while left:
            own, room = dict[Value, Tensor](), freed
            step = left[-1].step
            while left and (left[-1].step is step or left[-1].bytes <= room):
                value = left.pop()
                own[value], step = kept.pop(value), value.step
                room, freed = room - value.bytes, freed + value.bytes
            if fault := fault_of(self._replay(set(own), kept), expected, own):
                self.restore()  # from values that are all still there
                return fault
            self._let_go_of(own)
        self._step_down(len(self._ladder().rungs))
        return None

    def _give_way_to(self, fault: Fault) -> None:
        """Only a library's op that is at fault runs once. Otherwise, all do."""
        kind = self.kind
        new = {each.facts for each in fault.steps} - kind.proven
        names = {each.name for each in new if each.is_foreign or each.is_launch}
        if names := names - kind.ops.unrepeatable:
            kind.ops.unrepeatable |= names
            kind.bar_compiling(fault.text)
        else:
            kind.bar_replays(fault.text)
        if self._gone:
            self.hand_over()
        else:
            self._pinned = None
            self._prove()

    def _trial_passes(self, value: Value, storage: UntypedStorage) -> bool:
        """Trial replays have compared only what was saved, which comes earlier."""
        if self.kind.remakes_alike is None:
            if any(each.is_away for each in self.stored or ()):
                return False
            self.kind.remakes_alike = remakes(self._replay_of([value]), value, storage)
        return self.kind.remakes_alike

    def _try_a_result_early(self, kept: dict[Value, Tensor]) -> None:
        """From the saved values it takes little room, which a later trial may lack.

        A difference proves nothing, since the script may have written to the result.
        """
        if self.kind.remakes_alike is not None or self._gone:
            return
        alive = (each for each in self.tape.values.values() if each.is_whole)
        if results := {v.step.index: v for v in alive if v.step and v not in kept}:
            replay = self._replay({last := results[max(results)]}, kept)
            is_intact = all(e.is_current and not e.is_freed for e in replay.inputs)
            if (
                replay.is_possible
                and is_intact
                and remakes(replay, last, last.storage())
            ):
                self.kind.remakes_alike = True

    def _replay_of(self, values: Sequence[Value]) -> Replay:
        with torch._C.DisableTorchFunction():
            pinned = {each.view[0]: each.tensor for each in self._pinned or ()}
            replay = self._replay(
                set(values), {v: pinned[v] for v in pinned.keys() - values}
            )
            if not replay.is_possible or any(
                not each.is_current or each.is_freed for each in replay.inputs
            ):
                raise changed_span(self.kind.label)
        return replay

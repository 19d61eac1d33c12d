"""Recording the ops and launches of a call, to make their results again."""

import functools
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import get_default_dtype, is_grad_enabled, Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .._graphs.rewrites import arithmetic
from .generators import default_draw, draw_of
from .global_settings import current_settings
from .ledger import is_plain, Ledger, NotDense, tensors_in
from .library_ops import examined, KnownOps, opened
from .op_facts import (
    argument,
    call_unprofiled,
    facts_of,
    has_ranks,
    IDEMPOTENT,
    Insides,
    OpFacts,
    with_the_callers_autocast,
)
from .pointer_marks import has_a_mark, mark, unmark, unmarked_by_others
from .values import Step, Value


_STRIDED = torch.strided
_LINEAR = OpFacts("linear", torch._C._nn.linear, is_pure=True, is_plain=True)
# An integer from here on may be an address or a handle.
_LEAST_HANDLE = 2**32
_MOST_SEED_BYTES = 16
_SCALARS = frozenset((int, float, bool, type(None)))


class Tape(Ledger, TorchDispatchMode):
    """It holds the call's inputs, and no result that it can make again."""

    supports_higher_order_operators = True

    def __init__(self, known: KnownOps | None = None, elements: int = 0) -> None:
        """The call was given so many ``elements``."""
        Ledger.__init__(self, elements)
        self.known = known or KnownOps()
        self._facts, self.settings = self.known.facts, current_settings()
        self.steps: list[Step] = []
        self.is_on = self.has_collectives = False
        self.is_checkpointed = False  # so stock PyTorch would run its ops again
        self.depth = 0  # of the opened ops that are running
        self._is_profiled = torch.autograd.profiler._is_profiler_enabled
        # Within the op that comes, which has no rule for it.
        self.is_autocast_on = False
        self.varies = ""  # the first thing that a compiled plan must not run again

    def start(self) -> None:
        # The mode's own context manager sets flags that all threads share.
        torch._C._push_on_torch_dispatch_stack(self)
        self.is_on = True

    def stop(self) -> None:
        if self.depth:  # the dispatcher puts it back on the stack as that op returns
            self.has_wrappers = True
            if self.is_on_top:
                torch._C._pop_torch_dispatch_stack(None)
        elif self.is_on:
            if self.is_on_top:  # Ctrl-C may have come while it was off
                torch._C._pop_torch_dispatch_stack(None)
            self.is_on = False
            for value in unmarked_by_others(self.values.values()):
                self._note_unseen_write(value.storage())

    def abandon(self) -> None:
        """It has been taken off the stack."""
        self.is_on, self.retained = False, {}
        for value in self.values.values():
            unmark(value)

    @property
    def is_on_top(self) -> bool:
        return tape_on_top() is self

    def disown(self, names: Collection[str], saved: Iterable[Value]) -> None:
        """A trial has shown that the steps with these names do not repeat."""
        read = (each for step in self.steps for each in step.reads)
        for each in (*read, *saved, *self.values.values()):
            if type(each) is Value and (step := each.step) and step.facts.name in names:
                each.step, self.opaque = None, self.opaque or step.facts.name

    def record(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """This runs for every op, so its usual path makes few calls."""
        facts = self._facts.get(id(op)) or self._learn(op)
        if self.depth and facts.is_composite and not types:
            return opened(self, op, facts, args, kwargs or {})
        if facts.is_view:
            return facts.call(*args, **kwargs) if kwargs else facts.call(*args)
        if types or not facts.is_plain:
            if facts.insides is Insides.OPEN and not types:
                return opened(self, op, facts, args, kwargs or {})
            record = functools.partial(self._record_with_care, op, types)
            return self._without_marks(record, facts, args, kwargs or {})
        try:
            step = self._step(facts, args, kwargs)
        except NotDense:
            self.has_wrappers = True
            return self._without_marks(self._run_once, facts, args, kwargs or {})
        if self._is_profiled:
            result = call_unprofiled(op, args, kwargs or {})
        else:
            result = facts.call(*args, **kwargs) if kwargs else facts.call(*args)
        if facts.makes_one and type(result) is Tensor and result.layout is _STRIDED:
            storage = result.untyped_storage()
            value = self.values[id(storage)] = Value(storage, step, 0)
            value.is_marked = not has_a_mark(result) and mark(result)
        else:
            self._note_results(step, result)
        self._mark_again()
        return result

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Record it as one step. Its three views would each cost as much as a step."""
        try:
            step = self._step(_LINEAR, (x, weight, bias), None)
        except NotDense:
            return _LINEAR.call(x, weight, bias)
        torch._C._pop_torch_dispatch_stack(None)
        try:
            result = _LINEAR.call(x, weight, bias)
            with torch._C._AutoDispatchBelowAutograd():
                storage = result.untyped_storage()
                value = self.values[id(storage)] = Value(storage, step, 0)
                value.is_marked = mark(result)
                self._mark_again()
        finally:
            torch._C._push_on_torch_dispatch_stack(self)
        return result

    def launch(self, facts: OpFacts, args: list[Any]) -> Any:
        """Record a Triton kernel's. Call it where no op reaches the tape."""
        record = functools.partial(self._record_with_care, None, ())
        return self._without_marks(record, facts, args, {})

    def rehearse(
        self, run: Callable[[], Any], operands: list[Tensor], written: list[Tensor]
    ) -> Any:
        """Let an autotuner launch a kernel as often as it likes, off the tape."""

        def off_the_tape(*_: Any) -> Any:
            for each in written:
                if (value := self.value_in(each)) is None:
                    self._before_a_write(each)
                elif not value.is_blank:
                    self._overwrite(value.storage(), None, "an autotuner's benchmark")
            torch._C._pop_torch_dispatch_stack(None)
            try:
                return run()
            finally:
                torch._C._push_on_torch_dispatch_stack(self)

        return self._without_marks(off_the_tape, _LINEAR, operands, {})

    def _learn(self, op: Any) -> OpFacts:
        facts = self._facts[id(op)] = facts_of(op)
        return facts

    def _step(self, facts: OpFacts, args: Any, kwargs: Any) -> Step:
        step, steps = Step(), self.steps
        step.facts, step.index, step.draw = facts, len(steps), None
        step.reads, step.has_grad = (reads := []), is_grad_enabled()  # type: ignore[var-annotated]
        step.default_dtype = get_default_dtype()
        step.args, step.kwargs = self._noted(args, reads), None
        if kwargs:
            step.kwargs = dict(zip(kwargs, self._noted(kwargs.values(), reads)))
        steps.append(step)
        return step

    def _noted(self, items: Any, reads: list[Any]) -> list[Any]:
        noted = []
        for each in items:
            if (kind := type(each)) is list:
                if each and type(each[0]) is not int:
                    each = self._noted(each, reads)
            elif kind is Tensor or (kind not in _SCALARS and isinstance(each, Tensor)):
                each = self.view_of(each)
                reads.append(each[0])
            noted.append(each)
        return noted

    def _record_with_care(
        self, op: Any, types: Any, facts: OpFacts, args: Any, kwargs: Any
    ) -> Any:
        """A launch has no ``op``."""
        self.has_wrappers |= bool(types)
        if facts.insides is Insides.UNEXAMINED and not types:
            examine = lambda *a, **k: examined(self, op, facts, a, k)  # noqa: E731
            first = replace(facts, call=examine, is_pure=True)
            return self._run_once(first, args, kwargs)
        if (facts.is_foreign or self.is_autocast_on) and not (types or facts.is_launch):
            facts = with_the_callers_autocast(facts)
        draws = facts.draws and bool(
            facts.dropout is None or argument(facts.dropout, args, kwargs)
        )
        draw = draw_of(facts, args, kwargs) if draws else None
        written = _written(facts, args, kwargs)
        if types or (draws and draw is None) or not all(map(is_plain, written)):
            return self._run_once(facts, args, kwargs)
        olds = [self.value_in(each) for each in written]
        # Later ops read an input as one that writes to it leaves it.
        if not self._repeats(facts, args) or (facts.is_in_place and not all(olds)):
            return self._run_once(facts, args, kwargs)
        for filled in filter(None, olds):
            filled.is_blank, filled.was_written = False, True
        try:
            step = self._step(facts, args, kwargs)
        except NotDense:
            self.has_wrappers = True
            return self._run_once(facts, args, kwargs)
        for each, old in zip(written, olds):
            if old is None:
                self._before_a_write(each)
        step.draw = draw
        result, fault = self._run_step(op, step, args, kwargs, written)
        # No replay can start from contents that are gone.
        has_a_start = all(old is None or old.step for old in olds)
        maker = step if has_a_start and not fault else None
        for old in dict.fromkeys(filter(None, olds)):
            self._overwrite(old.storage(), maker, facts.name)
        if not facts.is_in_place:
            self._note_results(maker, result, facts.is_unknown)
        if facts.is_unknown and isinstance(result, tuple | list):
            self._keep_seeds(result[1:], step)
        if maker is None:
            self.opaque = self.opaque or fault or facts.name
        if facts.allocates and is_plain(result) and (made := self.value_in(result)):
            made.is_blank = made.bytes > 0
        return result

    def _keep_seeds(self, results: Any, step: Step) -> None:
        """A seed is often left unset, so a trial could not tell whether it repeats."""
        for each in filter(is_plain, tensors_in(results)):
            value = self.value_in(each)
            if value and value.step is step and 0 < value.bytes <= _MOST_SEED_BYTES:
                unmark(value)
                value.step, self.opaque = None, self.opaque or step.facts.name

    def _repeats(self, facts: OpFacts, args: Any) -> bool:
        """Say whether a second run would give the same bits, and do no harm."""
        if facts.is_unordered and facts.is_launch:
            self.varies = self.varies or facts.name
            return False
        if facts.is_unordered and args[0].is_floating_point():
            return not arithmetic.of(args[0].device).is_gpu
        if facts.is_unknown:
            has_a_handle = any(type(e) is int and e >= _LEAST_HANDLE for e in args)
            # A trial would itself move any hidden state, so one needs a licence.
            may_run_again = self.is_checkpointed or facts.has_a_fake
            is_risky = facts.may_exchange and (has_ranks() or not may_run_again)
            if has_a_handle or is_risky:
                self.is_impure = True
                return False
        return facts.is_pure and facts.name not in self.known.unrepeatable

    def _run_step(
        self, op: Any, step: Step, args: Any, kwargs: Any, written: list[Tensor]
    ) -> tuple[Any, str]:
        """Return also why a replay would not give the same, if it would not."""
        facts, draw = step.facts, step.draw
        if draw is not None and draw.may_be_raced:
            trial = _tried(facts, draw, args, kwargs, written)
            result = facts.call(*args, **kwargs)
            is_alike = torch.equal(trial, tree_leaves(result)[0])
            return result, "" if is_alike else "a draw that raced with another thread's"
        if facts.is_unknown and draw is None:
            devices = [each.device for each in tensors_in(args)]
            draw = default_draw(max(devices, key=str, default=torch.device("cpu")))
            result = facts.call(*args, **kwargs)
            if draw is None or not draw.has_moved:
                return result, ""
            step.draw, self.varies = draw, self.varies or facts.name
            return result, facts.name if draw.source.device.type == "cpu" else ""
        is_atens = not (op is None or facts.is_foreign or self.is_autocast_on)
        if self._is_profiled and is_atens:
            return call_unprofiled(op, args, kwargs), ""
        return _first_call(facts, args, kwargs), ""

    def _run_once(self, facts: OpFacts, args: Any, kwargs: Any) -> Any:
        self.has_collectives |= facts.is_collective
        self.is_impure |= not facts.is_pure
        for each in filter(is_plain, _written(facts, args, kwargs)):
            if self.value_in(each):
                self._overwrite(each.untyped_storage(), None, facts.name)
            else:
                is_alone = len(list(tensors_in(args))) == 1
                self._before_a_write(each, is_alone and facts.name in IDEMPOTENT)
        result = _first_call(facts, args, kwargs)
        if not facts.is_in_place:
            self.opaque = self.opaque or facts.name
            self._note_results(None, result)
        return result


# Assigned here, since PyTorch wraps a method of the class's body in a slow guard
# against Dynamo. A tape stops before any compiled code runs.
Tape.__torch_dispatch__ = Tape.record  # type: ignore[method-assign, assignment]


def tape_on_top() -> Tape | None:
    """A mode is off the stack while it runs an op, so an op's own code gets None."""
    if not (depth := torch._C._len_torch_dispatch_stack()):
        return None
    mode = torch._C._get_dispatch_stack_at(depth - 1)
    return mode if type(mode) is Tape else None


def remove_tapes() -> list[Tape]:
    """Take them off the stack, from under any of the script's modes."""
    depth = torch._C._len_torch_dispatch_stack()
    modes = [torch._C._get_dispatch_stack_at(each) for each in range(depth)]
    if tapes := [each for each in modes if type(each) is Tape]:
        for _ in modes:
            torch._C._pop_torch_dispatch_stack(None)
        for each in (each for each in modes if type(each) is not Tape):
            torch._C._push_on_torch_dispatch_stack(each)
    return tapes


def _written(facts: OpFacts, args: Any, kwargs: Any) -> list[Tensor]:
    given = [argument(each, args, kwargs) for each in facts.writes]
    if len(given) == 1 and isinstance(given[0], Tensor):
        return given
    return [each for each in tree_leaves(given) if isinstance(each, Tensor)]


def _first_call(facts: OpFacts, args: Any, kwargs: Any) -> Any:
    """A launch stays on the device that the script has made current."""
    return args[0](*args[1:]) if facts.is_launch else facts.call(*args, **kwargs)


def _tried(facts: OpFacts, draw: Any, args: Any, kwargs: Any, written: Any) -> Tensor:
    """Return what a replay of the op would."""
    own = [a.clone() if any(a is w for w in written) else a for a in args]
    return tree_leaves(draw.repeat(facts, own, kwargs))[0]

"""Recording the ATen ops of one call, so that their results can be made again."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import get_default_dtype, is_grad_enabled, Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .._graphs.rewrites import arithmetic
from .._runtime.callbacks import aside
from .._runtime.checksums import MOST_BYTES
from .._state import state
from .call_inputs import Change, Input
from .generators import draw_of
from .global_settings import current_settings
from .op_facts import (
    argument,
    call_unprofiled,
    facts_of,
    IDEMPOTENT,
    OpFacts,
    with_the_callers_autocast,
)
from .pointer_marks import has_a_mark, mark, unmark, unmarked_by_others
from .values import Step, Value, View


_STRIDED = torch.strided
_LINEAR = OpFacts("linear", torch._C._nn.linear, is_pure=True, is_plain=True)
_OUTSIDE = "a kernel outside PyTorch's dispatcher"
_SCALARS = frozenset((int, float, bool, type(None)))
# Tensors of these have a flag or a scale, beside their storage.
_UNUSUAL = frozenset(
    (
        torch.complex32,
        torch.complex64,
        torch.complex128,
        torch.qint8,
        torch.quint8,
        torch.qint32,
    )
)


class NotDense(Exception):
    """A storage and strides do not describe the tensor."""


class Tape(TorchDispatchMode):
    """It holds the call's inputs, and none of what the ops make."""

    supports_higher_order_operators = True

    def __init__(self, facts: dict[int, OpFacts], elements: int = 0) -> None:
        """``facts`` is a cache by the id of each op, whose own hash is slow.

        The call was given so many ``elements``.
        """
        self._facts, self._elements = facts, elements
        self.settings = current_settings()
        self._marked: list[Tensor] = []  # that the running op reads
        self.reads_volatile = False  # memory, which NumPy or a pointer can change
        self.finds_volatile = False  # such memory, beyond the call's ``arguments``
        self.arguments: set[int] = set()  # their ids
        self.steps: list[Step] = []
        self.values: dict[int, Value] = {}  # each storage's last, by its id
        self.inputs: list[Input] = []
        self._unwritten: dict[int, Input] = {}  # by the id of their tensor
        self.is_on = self.writes_to_inputs = False
        self.would_write_anew = False  # to its inputs, in a second run
        self._is_profiled = torch.autograd.profiler._is_profiler_enabled
        self.has_collectives = False
        self.is_autocast_on = (
            False  # within the op that comes, which has no rule for it
        )
        self.is_impure = False  # it ran code that may do more than its schema says
        self.opaque = ""  # the first thing whose result cannot be made again

    def start(self) -> None:
        # The mode's own context manager sets flags that all threads share.
        torch._C._push_on_torch_dispatch_stack(self)
        self.is_on = True

    def stop(self) -> None:
        if self.is_on:
            if self.is_on_top:  # Ctrl-C may have come while it was off
                torch._C._pop_torch_dispatch_stack(None)
            self.is_on = False
            for value in unmarked_by_others(self.values.values()):
                self._note_unseen_write(value.storage())

    def abandon(self) -> None:
        """It has been taken off the stack."""
        self.is_on = False
        for value in self.values.values():
            unmark(value)

    @property
    def is_on_top(self) -> bool:
        return tape_on_top() is self

    def view_of(self, tensor: Tensor, is_read: bool = True) -> View:
        try:
            storage, strides = tensor.untyped_storage(), tensor.stride()
        except RuntimeError:
            raise NotDense from None
        if (dtype := tensor.dtype) in _UNUSUAL and (
            tensor.is_conj() or tensor.is_quantized
        ):
            raise NotDense
        source: Any = self.values.get(id(storage))
        if source is None or source.storage() is not storage:
            source = self._input(tensor, storage, is_read)
        elif source.is_blank:
            self.lose(source, "a kernel that PyTorch's dispatcher does not see")
        elif source.is_marked:
            if not has_a_mark(tensor):
                source = self._note_unseen_write(storage)
            elif is_read:
                self._marked.append(tensor)
        return source, dtype, tensor.shape, strides, tensor.storage_offset()

    def lose(self, value: Value, cause: str) -> None:
        unmark(value)
        self.is_impure = True
        value.step, value.is_blank, self.opaque = None, False, self.opaque or cause

    def note_hand_out(self, tensor: Tensor, change: Change) -> bool:
        """Its memory goes to code that may write to it. Say if the tape made it."""
        storage = tensor.untyped_storage()
        if self.value_in(tensor):
            self._note_unseen_write(storage)
            return True
        for each in self._inputs_in(storage):
            self._secure(each, change)
        return False

    def before_a_swap(self, tensor: Tensor) -> None:
        """A weight that gets other memory is left so, for ``judge`` to find."""
        if (given := self._unwritten.get(id(tensor))) and not given.is_weight:
            del self._unwritten[id(tensor)]
            given.pin()
            self._unwritten[id(given.tensor)] = given

    def record(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """This runs for every op, so its usual path makes few calls."""
        facts = self._facts.get(id(op)) or self._learn(op)
        if facts.is_view:
            return facts.call(*args, **kwargs) if kwargs else facts.call(*args)
        if types or not facts.is_plain:
            record = functools.partial(self._record_with_care, op, types)
            return self._without_marks(record, facts, args, kwargs or {})
        try:
            step = self._step(facts, args, kwargs)
        except NotDense:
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

    def _mark_again(self) -> None:
        """Some of PyTorch's kernels take a pointer to write through, and only read."""
        for each in self._marked:
            if not has_a_mark(each):
                mark(each)
        self._marked.clear()

    def _note_unseen_write(self, storage: Any) -> Value:
        self.is_impure = True
        return self._overwrite(storage, None, _OUTSIDE)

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

    def _input(self, tensor: Tensor, storage: UntypedStorage, is_read: bool) -> Input:
        if tensor.is_neg() or tensor._is_zerotensor():
            raise NotDense
        base = tensor._base
        if base is not None and base.nbytes == tensor.nbytes == storage.nbytes():
            tensor = base
        found = self._unwritten.get(id(tensor))
        if found is None or found.storage() is not storage:
            if tensor.untyped_storage() is not storage:
                raise NotDense  # a view of a tensor whose data was since replaced
            found = self._unwritten[id(tensor)] = Input(tensor)
            self.inputs.append(found)
        if is_read and found.is_volatile:
            # Memory that is borrowed may be NumPy's. Any other had a pointer taken.
            self._secure(found, Change.POINTER if storage.resizable() else Change.WRITE)
        return found

    def _secure(self, given: Input, change: Change) -> None:
        """Keep the steps so far from what may now happen to this input's memory."""
        if change is Change.WRITE:
            # Weights that were loaded from a file may borrow its memory, and stay put.
            may_change = not given.is_weight or given.storage() in state.handed_out
        else:
            may_change = (
                not given.is_matrix
                if given.is_weight
                else not given.tensor.requires_grad
            )
        self.reads_volatile |= may_change
        self.finds_volatile |= may_change and id(given.tensor) not in self.arguments
        if given.minds(change) and not given.is_matrix:
            self._set_aside(given, given.is_small(self._elements))

    def _set_aside(self, given: Input, is_copied: bool) -> None:
        self._unwritten.pop(id(given.tensor), None)
        if is_copied:
            with aside():
                given.keep_a_copy()
        else:
            given.is_lost = True

    def most_bytes(self) -> int:
        """Return a bound on what was made and is alive, with copies and checksums."""
        alive = (
            each.bytes for each in self.values.values() if each.storage() is not None
        )
        copies = (
            e.tensor.nbytes for e in self.inputs if e.is_copy and e.tensor is not None
        )
        return sum(alive) + sum(copies) + MOST_BYTES * len(self.inputs)

    def value_in(self, tensor: Tensor) -> Value | None:
        storage = tensor.untyped_storage()
        value = self.values.get(id(storage))
        return value if value is not None and value.storage() is storage else None

    def _note_results(self, step: Step | None, result: Any) -> None:
        results = result if isinstance(result, (tuple, list)) else (result,)
        for place, each in enumerate(results):
            if isinstance(each, Tensor) and is_plain(each):
                storage = each.untyped_storage()
                known = self.values.get(id(storage))
                if known is None or known.storage() is not storage:
                    value = self.values[id(storage)] = Value(storage, step, place)
                    value.is_marked = bool(step) and not has_a_mark(each) and mark(each)

    def _without_marks(self, run: Any, facts: OpFacts, args: Any, kwargs: Any) -> Any:
        """The op may resize its operands, or run any code on them."""
        self._marked.clear()
        marked = []
        for each in _tensors_in([*args, *kwargs.values()]):
            if is_plain(each) and (value := self.value_in(each)) and value.is_marked:
                if has_a_mark(each):
                    marked.append(each)
                    unmark(value)
                else:
                    self._note_unseen_write(each.untyped_storage())
        result = run(facts, args, kwargs)
        for each in marked:
            if (value := self.value_in(each)) and value.step and not has_a_mark(each):
                value.is_marked = mark(each)
        return result

    def _record_with_care(
        self, op: Any, types: Any, facts: OpFacts, args: Any, kwargs: Any
    ) -> Any:
        if (facts.is_foreign or self.is_autocast_on) and not types:
            facts = with_the_callers_autocast(facts)
        draws = facts.draws and bool(
            facts.dropout is None or argument(facts.dropout, args, kwargs)
        )
        draw = draw_of(facts, args, kwargs) if draws else None
        written = _written(facts, args, kwargs)
        if types or not facts.is_pure or (draws and draw is None):
            return self._run_once(facts, args, kwargs)
        is_sum = facts.is_unordered and args[0].is_floating_point()
        if is_sum and arithmetic.of(args[0].device).is_gpu:
            return self._run_once(facts, args, kwargs)
        if not all(map(is_plain, written)):
            return self._run_once(facts, args, kwargs)
        olds = [self.value_in(each) for each in written]
        if facts.is_in_place and not all(olds):
            # Later ops read the input as this one leaves it.
            return self._run_once(facts, args, kwargs)
        for filled in filter(None, olds):
            filled.is_blank, filled.was_written = False, True
        try:
            step = self._step(facts, args, kwargs)
        except NotDense:
            return self._run_once(facts, args, kwargs)
        for each, old in zip(written, olds):
            if old is None:
                self._before_a_write(each)
        step.draw, is_raced = draw, draw is not None and draw.may_be_raced
        trial = _tried(facts, draw, args, kwargs, written) if is_raced else None
        if self._is_profiled and not (facts.is_foreign or self.is_autocast_on):
            result = call_unprofiled(op, args, kwargs)
        else:
            result = facts.call(*args, **kwargs)
        is_faithful = trial is None or torch.equal(trial, tree_leaves(result)[0])
        for old in olds:
            if old is not None:
                self._overwrite(
                    old.storage(), step if is_faithful else None, facts.name
                )
        if not facts.is_in_place:
            self._note_results(step if is_faithful else None, result)
        if not is_faithful:
            self.opaque = self.opaque or "a draw that raced with another thread's"
        if facts.allocates and is_plain(result) and (made := self.value_in(result)):
            made.is_blank = made.bytes > 0
        return result

    def _run_once(self, facts: OpFacts, args: Any, kwargs: Any) -> Any:
        self.has_collectives |= facts.is_collective
        self.is_impure |= not facts.is_pure
        for each in filter(is_plain, _written(facts, args, kwargs)):
            if self.value_in(each):
                self._overwrite(each.untyped_storage(), None, facts.name)
            else:
                is_alone = len(list(_tensors_in(args))) == 1
                self._before_a_write(each, is_alone and facts.name in IDEMPOTENT)
        result = facts.call(*args, **kwargs)
        if not facts.is_in_place:
            self.opaque = self.opaque or facts.name
            self._note_results(None, result)
        return result

    def _overwrite(self, storage: Any, step: Step | None, cause: str) -> Value:
        unmark(old := self.values[id(storage)])
        new = self.values[id(storage)] = Value(storage, step, old)
        old.is_last = False
        if step is None:
            self.opaque = self.opaque or cause
        return new

    def _before_a_write(self, tensor: Tensor, is_idempotent: bool = False) -> None:
        """The steps that have read this input need it as it is now."""
        self.writes_to_inputs = True
        read = self._inputs_in(tensor.untyped_storage())
        self.would_write_anew |= bool(read) or not is_idempotent
        for each in read:
            self._set_aside(each, each.is_small(self._elements))

    def _inputs_in(self, storage: UntypedStorage) -> list[Input]:
        return [each for each in self._unwritten.values() if each.storage() is storage]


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


def is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor._is_zerotensor())
    )


def _tensors_in(items: Any) -> Iterator[Tensor]:
    for each in items:
        if isinstance(each, Tensor):
            yield each
        elif type(each) is list:
            yield from _tensors_in(each)


def _written(facts: OpFacts, args: Any, kwargs: Any) -> list[Tensor]:
    given = [argument(each, args, kwargs) for each in facts.writes]
    if len(given) == 1 and isinstance(given[0], Tensor):
        return given
    return [each for each in tree_leaves(given) if isinstance(each, Tensor)]


def _tried(facts: OpFacts, draw: Any, args: Any, kwargs: Any, written: Any) -> Tensor:
    """Return what a replay of the op would."""
    own = [a.clone() if any(a is w for w in written) else a for a in args]
    return tree_leaves(draw.repeat(facts, own, kwargs))[0]

"""What each storage holds as a call runs: an input, or a value that it made."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .._runtime.callbacks import aside
from .._runtime.checksums import MOST_BYTES
from .._state import state
from .call_inputs import Change, Input, is_borrowed
from .op_facts import OpFacts
from .pointer_marks import has_a_mark, mark, unmark
from .values import Step, Value, View


_OUTSIDE = "a kernel outside PyTorch's dispatcher"
# The bytes of results that a tape may retain before one more, for each element given.
_RETAINED = 4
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


class Ledger:
    def __init__(self, elements: int) -> None:
        self._elements = elements
        self.values: dict[int, Value] = {}  # each storage's last, by its id
        self.inputs: list[Input] = []
        self._unwritten: dict[int, Input] = {}  # by the id of their tensor
        # Results that cannot be made again, which steps have read.
        self.retained: dict[Value, Tensor] = {}
        self._marked: list[Tensor] = []  # that the running op reads
        self._marks_are_off = False
        self.is_examining = False  # the insides of one op
        self.arguments: set[int] = set()  # the ids of the call's
        self.reads_volatile = False  # memory, which NumPy or a pointer can change
        self.finds_volatile = False  # such memory, beyond the call's arguments
        self.writes_to_inputs = False
        self.would_write_anew = False  # to its inputs, in a second run
        self.is_impure = False  # it ran code that may do more than its schema says
        self.has_wrappers = False  # that hide what they do: subclasses, compiled code
        self.opaque = ""  # the first thing whose result cannot be made again

    @property
    def is_blind(self) -> bool:
        """True if something has run that it could not follow."""
        return self.is_impure or self.has_wrappers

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
        if is_read and type(source) is Value and source.step is None:
            self._retain(source, tensor)
        return source, dtype, tensor.shape, strides, tensor.storage_offset()

    def lose(self, value: Value, cause: str) -> None:
        unmark(value)
        self.is_impure = True
        value.step, value.is_blank, self.opaque = None, False, self.opaque or cause

    def comes_unseen(self, tensor: Tensor) -> bool:
        """Say whether something other than a step has filled it."""
        value = self.value_in(tensor) if is_plain(tensor) else None
        return value is None or value.is_blank

    def note_hand_out(self, tensor: Tensor, change: Change) -> bool:
        """Its memory goes to code that may write to it. Say if the tape made it."""
        storage = tensor.untyped_storage()
        if self.value_in(tensor):
            self._note_unseen_write(storage).is_exposed = True
            return True
        if self.is_examining:  # the op's schema says what it writes
            self.is_impure = True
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

    def _retain(self, value: Value, tensor: Tensor) -> None:
        """Replays can start from it. Few are held, since stock PyTorch frees them."""
        if value in self.retained or value.is_exposed or not self._elements:
            return
        if sum(each.bytes for each in self.retained) <= _RETAINED * self._elements:
            with aside(), torch._C._AutoDispatchBelowAutograd():
                self.retained[value] = tensor
                if not (self._marks_are_off or has_a_mark(tensor)):
                    value.is_marked = mark(tensor)
                    self._marked += [tensor] * value.is_marked

    def _mark_again(self) -> None:
        """Some of PyTorch's kernels take a pointer to write through, and only read."""
        for each in self._marked:
            if not has_a_mark(each):
                mark(each)
        self._marked.clear()

    def _note_unseen_write(self, storage: Any) -> Value:
        self.is_impure = True
        return self._overwrite(storage, None, _OUTSIDE)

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
            self._secure(
                found, Change.WRITE if is_borrowed(storage) else Change.POINTER
            )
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

    def _note_results(
        self, step: Step | None, result: Any, may_alias: bool = False
    ) -> None:
        """An op that ``may_alias`` might return an input, and not say so."""
        results = result if isinstance(result, (tuple, list)) else (result,)
        for place, each in enumerate(results):
            if isinstance(each, Tensor) and is_plain(each):
                storage = each.untyped_storage()
                known = self.values.get(id(storage))
                if may_alias and self._inputs_in(storage):
                    continue
                if known is None or known.storage() is not storage:
                    value = self.values[id(storage)] = Value(storage, step, place)
                    value.is_marked = bool(step) and not has_a_mark(each) and mark(each)

    def _without_marks(self, run: Any, facts: OpFacts, args: Any, kwargs: Any) -> Any:
        """The op may resize its operands, or run any code on them."""
        self._marked.clear()
        operands = list(filter(is_plain, tensors_in([*args, *kwargs.values()])))
        marked = []
        for each in operands:
            if (value := self.value_in(each)) and value.is_marked:
                if has_a_mark(each):
                    marked.append(value)
                    unmark(value)
                else:
                    self._note_unseen_write(each.untyped_storage())
        self._marks_are_off = True
        try:
            result = run(facts, args, kwargs)
        finally:
            self._marks_are_off = False
        for each in operands:
            if (value := self.value_in(each)) and not has_a_mark(each):
                is_new = value.step is not None and (
                    value in marked or value.place in marked
                )
                if is_new or value in self.retained:
                    value.is_marked = mark(each)
        return result

    def _overwrite(self, storage: Any, step: Step | None, cause: str) -> Value:
        unmark(old := self.values[id(storage)])
        new = self.values[id(storage)] = Value(storage, step, old)
        old.is_last, new.is_exposed = False, old.is_exposed
        self.retained.pop(old, None)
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


def is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor._is_zerotensor())
    )


def tensors_in(items: Any) -> Iterator[Tensor]:
    for each in items:
        if isinstance(each, Tensor):
            yield each
        elif type(each) is list:
            yield from tensors_in(each)

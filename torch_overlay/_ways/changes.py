"""Telling the calls that await a backward of each change to memory, before it happens.

NOTE [What a backward reads]
Stock autograd reads a saved tensor as it is by then, and all else as the forward read
it. Under the script's checkpoint, it reads all as it is by then. To give the same:

- An op's write is heard of first, by ``write_watch``. So is an optimizer's step.
- Assigning ``data`` is heard of first, by a seam.
- Memory that is handed out or borrowed may change at any time. Handing it out counts as
  a write, and a tape copies it at each read.
- A pointer to a matrix or an activation is nearly always for reading, so those get a
  checksum instead. So do all inputs of a few calls, for pointers that C++ takes.
"""

import collections
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn, Tensor, UntypedStorage

from .._runtime.callbacks import aside
from .._runtime.storages import is_unknown_to_python
from .._state import state
from .call_inputs import Change, is_matrix
from .ledger import is_plain
from .retries import start_retrying, stop_retrying
from .tape import tape_on_top
from .verdicts import VOLATILE
from .write_watch import start_watching, stop_watching


def watch_if_needed() -> None:
    """Call it after anything that may have added a call, or stopped the watch."""
    schedulers = _schedulers()
    if any(each.holdings.minds_changes for each in schedulers):
        start_watching()
    else:
        stop_watching()
    if state.run.get() is None and any(each.is_in_the_way for each in schedulers):
        start_retrying(_get_out_of_the_way)


def before_a_backward() -> None:
    """Its many copies would each be reported, so it is watched only for good reason."""
    stop_retrying()
    if not state.aliases:
        stop_watching()


def note_alias(alias: Tensor, is_a_weights: bool) -> None:
    """A write through it moves no version, and may come in any hook or thread."""
    if is_a_weights:
        state.aliases[id(alias)] = alias
    watch_if_needed()


def before_a_write(tensors: Iterable[Tensor], moves_versions: bool) -> None:
    if not any(each.holdings.minds_changes for each in _schedulers()):
        return stop_watching()
    tape, found = tape_on_top(), collections.defaultdict(list)
    for scheduler in _schedulers():
        with scheduler.lock:  # any thread may launch a kernel
            scheduler.holdings.index_readers()
    for each in filter(has_storage, tensors):
        if is_unknown_to_python(each):
            continue
        storage = each.untyped_storage()
        # A tape sees the writes to what it has made.
        if not (storage in state.refilled or (tape and tape.value_in(each))):
            is_update = moves_versions and type(each) is nn.Parameter
            found[Change.UPDATE if is_update else Change.WRITE].append(storage)
    for change, storages in found.items():
        _announce(storages, change)


def before_a_hand_out(tensor: Tensor, change: Change) -> None:
    """Its memory goes to code that PyTorch's dispatcher does not see."""
    tape = tape_on_top()
    with torch._C.DisableTorchFunction():
        if not has_storage(tensor):
            return
        if tape is not None and tape.note_hand_out(tensor, change):
            return
        storage = tensor.untyped_storage()
        if change is Change.WRITE or storage not in state.handed_out:
            state.handed_out.add(storage)
            _announce([storage], change)
            if change is Change.WRITE or not is_matrix(tensor):
                for kind in _kinds():
                    if kind.has_weights_in({id(storage)}):
                        kind.leave_alone(VOLATILE)


def before_a_launch(weight: Tensor) -> None:
    """A kernel gets its pointer, for this one launch. One in a block only reads it."""
    with torch._C.DisableTorchFunction():
        if tape_on_top() is None and has_storage(weight):
            _announce([weight.untyped_storage()], Change.POINTER)


def before_a_resize(storage: UntypedStorage) -> None:
    """Sharding frees a weight so, and later fills it with the same values."""
    if tape_on_top() is not None:
        storage.data_ptr()  # it ends the tape's mark, under which a resize fails
    if storage not in state.refilled:
        _announce([storage], Change.RESIZE)
        state.refilled.add(storage)


def before_a_swap(tensor: Tensor, data: Any) -> None:
    """The script is about to assign ``data`` to it."""
    with torch._C.DisableTorchFunction(), aside():
        if not has_storage(tensor) or _is_the_same(tensor, data):
            return
        for call in _open_calls():
            call.before_a_swap(tensor)
        for scheduler, calls in _readers_of({id(tensor.untyped_storage())}):
            with scheduler.lock:
                for call in calls:
                    call.before_a_swap(tensor)
        for kind in _kinds():
            kind.forget_the_owners_of(tensor)


def has_storage(tensor: Tensor) -> bool:
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return not is_wrapped and is_plain(tensor) and torch._C._has_storage(tensor)


def _is_the_same(tensor: Tensor, data: Any) -> bool:
    is_alike = (
        isinstance(data, Tensor) and has_storage(data) and data.dtype is tensor.dtype
    )
    return is_alike and _view_of(data) == _view_of(tensor)


def _view_of(tensor: Tensor) -> tuple[Any, ...]:
    return (
        id(tensor.untyped_storage()),
        tensor.shape,
        tensor.stride(),
        tensor.storage_offset(),
    )


def _announce(storages: list[UntypedStorage], change: Change) -> None:
    ids = set(map(id, storages))
    state.changed.update(storages)
    for scheduler, calls in _readers_of(ids):
        with scheduler.lock, torch._C.DisableTorchFunction(), aside():
            for call in calls:
                call.before_a_change(ids, change)
            # A later call must not share a copy of the old values.
            for key in [key for key in scheduler.copies if id(key[0]()) in ids]:
                scheduler.copies.pop(key, None)


def _readers_of(storages: set[int]) -> Iterator[tuple[Any, list[Any]]]:
    for scheduler in _schedulers():
        if calls := scheduler.holdings.readers_of(storages):
            yield scheduler, calls


def _get_out_of_the_way() -> bool:
    own = state.regions.training.schedulers.values() if state.regions else ()
    return sum(each.get_out_of_the_way() for each in own) > 0


def _schedulers() -> list[Any]:
    regions = state.regions
    return [] if regions is None else regions.training.all_schedulers


def _kinds() -> list[Any]:
    return [] if state.regions is None else state.regions.kinds


def _open_calls() -> Iterator[Any]:
    run, gaps = state.run.get(), state.gaps.get()
    if gaps is not None and gaps.call is not None:
        yield gaps.call
    while run is not None:
        if run.call is not None:
            yield run.call
        run = run.outer

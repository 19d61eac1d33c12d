"""Putting our update between an optimizer's step and its hooks, for one call."""

import functools
from collections.abc import Callable
from types import CellType
from typing import Any

import torch
from torch.optim import Optimizer

from .._runtime.engine import is_in_backward
from .._state import state
from .._weights.streamer import Streamer
from .._weights.updates import (
    is_separable,
    need_of,
    Spilling,
    STATE_COPIES,
    trained_by,
    Update,
)


def before_a_step(optimizer: Optimizer, has_closure: bool) -> None:
    """A closure may be what makes the gradients, so nothing is known before it."""
    if (cell := _cell_of(optimizer)) is None:
        return
    for each in state.weights.streamers.values():
        each.roster.optimizers.add(optimizer)
    if has_closure or state.weights.active or _streamer_for(optimizer):
        stock = getattr(cell.cell_contents, "stock", cell.cell_contents)
        stand_in: Any = functools.partial(_step, cell, stock)
        stand_in.stock, cell.cell_contents = stock, stand_in


def _cell_of(optimizer: Optimizer) -> CellType | None:
    """PyTorch's wrapper runs the hooks around the function that this holds.

    A scheduler of the learning rate keeps that wrapper, so no attribute would serve.
    """
    wrapper = type(optimizer).step
    if not getattr(wrapper, "hooked", False) or not wrapper.__closure__:
        return None
    return dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__)).get("func")


def _streamer_for(optimizer: Optimizer) -> Streamer | None:
    """Return the one whose device cannot take the update at once."""
    for streamer in list(state.weights.streamers.values()):
        residency = streamer.residency
        live = 0 if residency.is_on else residency.live()
        most = live + (STATE_COPIES + 1) * residency.total
        if not residency.is_on and (
            residency.is_closed or most <= residency.bounds.limit
        ):
            continue
        with torch._C.DisableTorchFunction():
            own = [e for e in trained_by(optimizer) if e.device == residency.device]
            need = need_of(optimizer, own)
        facts = live + need, residency.total + need, residency.largest
        if own and (residency.is_on or residency.bounds.call_for_moves(*facts)):
            return streamer
    return None


def _step(
    cell: CellType,
    stock: Callable[..., Any],
    optimizer: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    cell.cell_contents = stock
    try:
        if is_separable(optimizer) and not is_in_backward():
            return _in_groups(stock, optimizer, *args, **kwargs)
        return _at_once(stock, optimizer, *args, **kwargs)
    finally:
        state.weights.refresh()


def _in_groups(stock: Callable[..., Any], optimizer: Any, closure: Any = None) -> Any:
    loss = None
    if closure is not None:
        with torch.enable_grad():
            loss = closure()
    if (streamer := _streamer_for(optimizer)) is None:
        stock(optimizer)
    else:
        Update(streamer, optimizer).in_groups(functools.partial(stock, optimizer))
    return loss


def _at_once(
    stock: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    """It works on mapped memory, and what it makes may go there too."""
    mode = Spilling(state.weights.note_loose)

    def prepare() -> None:
        mode.is_paused = _streamer_for(optimizer) is None
        for each in state.weights.active:
            with each.residency.working():
                each.window.distrust_arrivals()
                if not is_in_backward():
                    each.close()

    def paused(closure: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        mode.is_paused = True
        try:
            return closure(*args, **kwargs)
        finally:
            prepare()

    if args and callable(args[0]):
        args = functools.partial(paused, args[0]), *args[1:]
    elif callable(kwargs.get("closure")):
        kwargs["closure"] = functools.partial(paused, kwargs["closure"])
    prepare()
    with mode:
        result = stock(optimizer, *args, **kwargs)
    for each in state.weights.active:
        with each.residency.working():
            Update(each, optimizer).note_state(list(optimizer.state))
    return result

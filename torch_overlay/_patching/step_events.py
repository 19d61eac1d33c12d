"""Telling the step of what happens outside the compiled graphs."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch._guards import TracingContext
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._measure.segments import Preference
from .._model.blocks.gaps import close_the_gap
from .._report.step import SHARED_EXPANDABLE
from .._runtime.callbacks import untraced
from .._state import state
from .._ways.changes import before_a_backward, watch_if_needed
from .plans import current_training


def listen(is_wanted: bool) -> None:
    """Register or remove the hook that runs after each optimizer's step."""
    if state.optimizer_hook is not None:
        state.optimizer_hook.remove()
    state.optimizer_hook = None
    if is_wanted:
        state.optimizer_hook = register_optimizer_step_post_hook(_after_step)
        if not state.follows_forks and hasattr(os, "register_at_fork"):
            # A data loader's worker would inherit the profiler, and never stop it.
            os.register_at_fork(after_in_child=_abandon)
            state.follows_forks = True
    limit = state.options.memory_limit if is_wanted and state.options else None
    _prefer_expandable_segments(isinstance(limit, str))


def give_way(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stop measuring as the user's profiler starts. A thread can have only one."""
    state.stop_measuring()
    return stock(*args, **kwargs)


@torch.compiler.disable(recursive=False)
def run_backward(*args: Any, **kwargs: Any) -> Any:
    """Report a backward's end, when a profiler can first be stopped."""
    untraced(_note_beginning)(args, kwargs)
    try:
        gradients = torch.autograd.graph._engine_run_backward(*args, **kwargs)
    except BaseException as error:
        untraced(_note_backward)(error)
        raise
    untraced(_note_backward)(None)
    return gradients


def note_sharing(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Warn if a tensor is shared while our expandable segments are on."""
    if state.segments is not None and state.segments.is_in_effect:
        state.warn_once(SHARED_EXPANDABLE)
    return stock(*args, **kwargs)


def before_a_reset(stock: Callable[[int], None], index: int) -> None:
    """The allocator's peak is all that shows a step that was not measured."""
    for training in list(state.trainings.values()):
        training.before_a_reset(index)
    stock(index)


def note_pool(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """A pool with its own allocator, as in vLLM, allows no expandable segments."""
    if training := current_training():
        training.has_own_pools = True
    state.weights.leave_to_others()
    if state.segments is not None:
        state.segments.withdraw()
    stock(*args, **kwargs)


def _prefer_expandable_segments(is_wanted: bool) -> None:
    if is_wanted and state.segments is None:
        state.segments = Preference()
    elif not is_wanted and state.segments is not None:
        state.segments.withdraw()
        state.segments = None


def _after_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    # A compiled optimizer traces its hooks. The memory that it takes is seen anyway.
    if not torch.compiler.is_compiling():
        untraced(_note_step)(optimizer)


def _note_step(optimizer: torch.optim.Optimizer) -> None:
    if training := current_training():
        training.optimizer_stepped(optimizer)


def _is_the_steps_own() -> bool:
    """A compile runs a backward too, and so do ``torch.func`` and a loss in tiles."""
    is_inner = TracingContext.try_get() or torch._C._are_functorch_transforms_active()
    return not is_inner and torch._C._is_fwd_grad_enabled()


def _note_beginning(args: Any, kwargs: Any) -> None:
    close_the_gap()
    before_a_backward()
    if _is_the_steps_own() and (training := current_training()):
        names = "tensors", "grad_tensors", "keep_graph", "create_graph", "inputs"
        given = dict(zip(names, args)) | kwargs
        is_leaf = (
            getattr(each, "is_leaf", False) for each in given.get("inputs") or ()
        )
        training.backward_begins(bool(given.get("create_graph")), not all(is_leaf))


def _note_backward(error: BaseException | None) -> None:
    if _is_the_steps_own() and (training := current_training()):
        training.backward_ended(error)
    watch_if_needed()


def _abandon() -> None:
    state.stop_measuring()
    state.trainings.clear()

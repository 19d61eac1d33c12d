"""The wrappers through which ``memory_limit`` sees each module's call."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo.eval_frame import skip_code
from torch.autograd import forward_ad
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._measure.allocator import is_capturing
from .._model.blocks.block import Block
from .._model.blocks.gaps import close_the_gap, open_a_gap
from .._model.blocks.unwinding import unwind
from .._model.finding import blocks_in
from .._model.head.list_writes import stop_watching_list_writes, watch_list_writes
from .._model.head.snapshots import end_sharing
from .._model.registry import Regions
from .._options import Options
from .._runtime.callbacks import untraced
from .._state import Observer, state
from .._step.scheduler import Scheduler
from .._step.training import Training
from .._ways.changes import before_a_write
from .._ways.hook_stack import is_run_again
from .._ways.linear_layers import operands_of
from .._ways.tape import tape_on_top
from .._ways.write_watch import register_kernels, stop_watching
from .optimizer_steps import before_a_step
from .plans import current_training
from .switch import before_a_first_compile


_NOBODY = Observer()


def begin(options: Options | None) -> None:
    """Start afresh with these options, or stop."""
    if state.update_hook is not None:
        state.update_hook.remove()
        state.regions.training.is_on = False
        end_sharing()
        stop_watching()
        stop_watching_list_writes()
    state.regions = state.update_hook = None
    may_move = options is not None and options.offload is not False
    state.weights.begin(options.memory_limit if options and may_move else None)
    if options and options.memory_limit and (training := current_training()):
        # A script's torch.compile would compile these frames too.
        for each in _NEVER_COMPILED:
            skip_code(each.__code__)
        skip_code(torch.Tensor.numpy.__code__)  # type: ignore[attr-defined]
        register_kernels(before_a_write)
        training.is_on, training.weights = True, state.weights
        state.regions = Regions(options.compile, training)
        state.update_hook = register_optimizer_step_pre_hook(_before_an_update)


def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Stands where ``Module.compile`` puts its result, so it runs before any hook."""
    if torch.compiler.is_compiling() or (regions := state.regions) is None:
        return module._call_impl(*args, **kwargs)
    run = state.run.get()
    is_plain = not regions.forwards.get(id(module), True)
    if state.weights.active and id(module) in state.weights.units:
        is_plain = False
    if is_plain and not (run.is_whole_model if run else regions.training.is_wary):
        tape = tape_on_top() if run and type(module) is nn.Linear else None
        if tape is not None and (operands := operands_of(module, args, kwargs)):
            return tape.linear(*operands)
        return module._call_impl(*args, **kwargs)
    if run is not None or is_plain:
        return _call(regions, run, module, args, kwargs)
    gaps = state.gaps.get()
    try:
        close_the_gap()
        return _call(regions, run, module, args, kwargs)
    except (KeyboardInterrupt, SystemExit) as error:
        if not is_under_dynamo():
            _restore_the_forward(module)
            unwind(gaps, error)
        raise


def _call(
    regions: Regions,
    run: Any,
    module: nn.Module,
    args: Any,
    kwargs: Any,
    has_weights: bool = False,
) -> Any:
    if is_under_dynamo():
        return module._call_impl(*args, **kwargs)
    is_transformed, weights = _is_transformed(), state.weights
    forward = None if is_transformed else regions.forward_for(module)
    unit = weights.active and not has_weights and weights.units.get(id(module))
    if unit and not (torch._C._get_tracing_state() or is_capturing()):
        if state.list_writes is None:
            watch_list_writes(end_sharing)
        return weights.call(
            unit, lambda: _call(regions, run, module, args, kwargs, True)
        )
    if is_transformed:
        return module._call_impl(*args, **kwargs)
    if run is not None and run.is_whole_model:
        run.before_a_module(regions.is_head(module))
    elif run is None and forward is None and regions.training.is_wary:
        forward = regions.before_a_module(module, args)
        if forward is not None:
            close_the_gap()
    if forward is None:
        result = module._call_impl(*args, **kwargs)
    else:
        result = _call_with_forward(module, forward, *args, **kwargs)
    if run is None and regions.training.is_wary:
        regions.after_a_module(result)
    if run is None and type(forward) is Block:
        open_a_gap()
    return result


def compile_module(
    stock: Callable[..., None], module: nn.Module, *args: Any, **kwargs: Any
) -> None:
    if not blocks_in(module):
        stock(module, *args, **kwargs)


def checkpoint(
    stock: Callable[..., Any], function: Any, *args: Any, **kwargs: Any
) -> Any:
    as_it_is = functools.partial(stock, function, *args, **kwargs)
    if not _manages_checkpoints():
        return as_it_is()
    close_the_gap()
    return state.regions.checkpoints.around(function, args, kwargs, as_it_is)


def reentrant_checkpoint(
    stock: Callable[..., Any], function: Any, preserves_draws: bool, *args: Any
) -> Any:
    if not _manages_checkpoints():
        return stock(function, preserves_draws, *args)
    close_the_gap()
    return state.regions.checkpoints.reentrant(stock, function, preserves_draws, args)


def before_compiled_code(stock: Callable[..., Any], callback: Any) -> Any:
    """Under a dispatch mode, Dynamo would leave the script's code uncompiled."""
    if callback is not None:
        if not state.has_compiled:
            before_a_first_compile()
        _stop_the_tape()
    return stock(callback)


def before_keys_are_saved(stock: Callable[[], bool]) -> bool:
    """From 2.13, Dynamo puts back the dispatch keys from before the call above."""
    if sys._getframe(2).f_code.co_name == "compile_wrapper":
        _stop_the_tape()
    return stock()


def _stop_the_tape() -> None:
    stop_watching()  # Dynamo's guards read the thread's dispatch keys
    close_the_gap()
    if (tape := tape_on_top()) is not None:
        if run := state.run.get():
            run.stop_taping("the script compiles a part of it")
        tape.stop()


def before_barring_hooks(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    close_the_gap()
    if run := state.run.get():
        run.step_aside("it uses torch.func, which allows no hooks on saved tensors")
    stock(*args, **kwargs)


def before_forward_mode(stock: Callable[[], int]) -> int:
    """Its tangents may be zeros that have no memory."""
    if not torch.compiler.is_compiling():
        close_the_gap()
        if run := state.run.get():
            run.stop_taping("it uses forward-mode derivatives")
    return stock()


def _manages_checkpoints() -> bool:
    if torch.compiler.is_compiling() or state.regions is None or state.block.get():
        return False
    if not (torch.is_grad_enabled() and state.regions.manages_checkpoints):
        return False
    return not (is_run_again() or is_under_dynamo() or _is_transformed())


def is_under_dynamo() -> bool:
    """It has a callback within a function that the script compiles or exports."""
    # Its getter corrupts a reference count in 2.6.
    set_eval_frame(callback := set_eval_frame(None))
    return bool(callback)


def _call_with_forward(
    module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call the module with another forward, and with its hooks as usual."""
    own = vars(module)
    # Another thread may have swapped the same forward in.
    original = getattr(own.get("forward"), "replaces", own.get("forward"))

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        _restore_the_forward(module)
        return forward(module, *args, **kwargs)

    vars(stand_in)["replaces"], own["forward"] = original, stand_in
    try:
        return module._call_impl(*args, **kwargs)
    finally:
        _restore_the_forward(module)


def _restore_the_forward(module: nn.Module) -> None:
    if hasattr(stand_in := (own := vars(module)).get("forward"), "replaces"):
        original = stand_in.replaces  # type: ignore[union-attr]
        own.update(forward=original) if original else own.pop("forward", None)


def _is_transformed() -> bool:
    """Tracers, transforms and modes must see the model's own ops."""
    return bool(
        torch._C._len_torch_dispatch_stack() > (tape_on_top() is not None)
        or state.observer.get(_NOBODY).on_graph  # explain() traces the whole step
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or forward_ad._current_level >= 0
        or nn.Module.__call__ is not nn.Module._wrapped_call_impl  # as under torch.fx
        or is_capturing()
    )


def _before_an_update(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling() and state.regions is not None:
        untraced(state.regions.before_an_update)(optimizer)
        if state.weights.is_in_use and not is_under_dynamo():
            before_a_step(optimizer, any(map(callable, (*args[1:], *kwargs.values()))))


_NEVER_COMPILED = (
    call_module,
    _call,
    _restore_the_forward,
    stop_watching,
    checkpoint,
    reentrant_checkpoint,
    before_forward_mode,
    tape_on_top,
    close_the_gap,
    before_barring_hooks,
    before_keys_are_saved,
    _manages_checkpoints,
    is_under_dynamo,
    vars(Training)["schedulers"].fget,
    *(vars(each)["is_wary"].fget for each in (Training, Scheduler)),
)

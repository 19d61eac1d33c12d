"""The wrappers through which the ``compile`` option sees each module's call."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo.eval_frame import skip_code
from torch.autograd import forward_ad
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._regions.blocks.own_checkpoints import calls_a_block
from .._regions.finding import blocks_in
from .._regions.registry import Regions
from .._state import Observer, state
from .._step.callbacks import untraced
from .plans import current_training


_NOBODY = Observer()


def begin(backend: str | None) -> None:
    """Start afresh with this backend, or stop."""
    if state.update_hook is not None:
        state.update_hook.remove()
    state.regions = state.update_hook = None
    if backend is not None and (training := current_training()):
        # Keep Dynamo from compiling our wrapper's frame under a script's torch.compile.
        skip_code(call_module.__code__)
        state.regions = Regions(backend, training)
        state.update_hook = register_optimizer_step_pre_hook(_before_an_update)


def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Stands where ``Module.compile`` puts its result, so it runs before any hook."""
    if torch.compiler.is_compiling() or state.regions is None:
        return module._call_impl(*args, **kwargs)
    if state.regions.forwards.get(id(module), True):
        # Dynamo has a callback within a function that the script compiles or exports.
        # Its getter corrupts a reference count in 2.6.
        set_eval_frame(callback := set_eval_frame(None))
        if not callback and (forward := _forward_for(module)):
            return _call_with_forward(module, forward, *args, **kwargs)
    return module._call_impl(*args, **kwargs)


def compile_module(
    stock: Callable[..., None], module: nn.Module, *args: Any, **kwargs: Any
) -> None:
    if not blocks_in(module):
        stock(module, *args, **kwargs)


def checkpoint(
    stock: Callable[..., Any], function: Any, *args: Any, **kwargs: Any
) -> Any:
    if _is_taken_over(function):
        return _no_checkpoint()
    return stock(function, *args, **kwargs)


def reentrant_checkpoint(
    stock: Callable[..., Any], function: Any, preserves_draws: bool, *args: Any
) -> Any:
    if _is_taken_over(function):
        return function(*args)
    return stock(function, preserves_draws, *args)


def donated_buffers(stock: Callable[..., list[int]], *args: Any, **kwargs: Any) -> Any:
    """Donate no buffers in a block, since that would forbid ``retain_graph=True``."""
    return [] if state.block.get() else stock(*args, **kwargs)


def _no_checkpoint() -> Iterator[None]:
    yield


def _is_taken_over(function: Any) -> bool:
    if state.regions is None or state.block.get() or _is_transformed():
        return False
    return calls_a_block(function, state.regions.is_block)


def _forward_for(module: nn.Module) -> Callable[..., Any] | None:
    if _is_transformed():
        return None
    if (forward := state.regions.forwards.get(id(module))) is None:
        with state.lock:
            forward = state.regions.meet(module)
    return forward


def _call_with_forward(
    module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call the module with another forward, and with its hooks as usual."""
    own = vars(module)
    # Another thread may have swapped the same forward in.
    original = getattr(own.get("forward"), "replaces", own.get("forward"))

    def restore() -> None:
        if hasattr(own.get("forward"), "replaces"):
            own.update(forward=original) if original else own.pop("forward")

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        restore()
        return forward(module, *args, **kwargs)

    vars(stand_in)["replaces"], own["forward"] = original, stand_in
    try:
        return module._call_impl(*args, **kwargs)
    finally:
        restore()


def _is_transformed() -> bool:
    """Tracers, transforms and modes must see the model's own ops."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or state.observer.get(_NOBODY).on_graph  # explain() traces the whole step
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or forward_ad._current_level >= 0
        or nn.Module.__call__ is not nn.Module._wrapped_call_impl  # as under torch.fx
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


def _before_an_update(*_: Any) -> None:
    if not torch.compiler.is_compiling() and state.regions is not None:
        untraced(state.regions.before_an_update)()

"""Compiling a graph once for each order that the step gives it.

Each compile is guarded with its order, so Dynamo keeps them side by side and picks.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx
from torch._dynamo import guards
from torch._dynamo.source import GlobalStateSource
from torch._guards import TracingContext

from .._core.footprint import Footprint
from .._core.orders import Order, Share
from .._report.step import PAST_RECOMPILE_LIMIT
from .._state import state
from .._step.frames import DEFAULT, Frame, Variant
from .._step.training import Training
from .._step.watcher import Watcher
from . import traced_frame


def current_training() -> Training | None:
    """Return None unless the options in force follow whole steps."""
    options = state.options
    if options is None or not options.follows_steps:
        return None
    with state.lock:
        if options not in state.trainings:
            state.trainings[options] = Training(
                options.memory_limit, state.warn_once, options.compile is not None
            )
        return state.trainings[options]


@contextmanager
def compiling(
    output: Any, module: fx.GraphModule, name: str, is_training: bool
) -> Iterator[None]:
    """Within this, the backend compiles a variant for the order that is due now."""
    training = current_training()
    if training is None or output.export:
        yield
        return
    devices, code = traced_frame.devices_of(module), output.root_tx.f_code
    key = id(code), traced_frame.digest_of(module)
    owner, runs = traced_frame.like_modules()
    runs = getattr(state.block.get(), "runs", runs)
    frame = training.frames.get(key) or Frame(code, owner, devices[0], runs)
    sources = traced_frame.dynamic_sizes(module)
    sizes = tuple((symbol, size) for symbol, (size, _) in sources.items())
    variant = Variant(frame, name, (None,), tuple(sources), sizes, is_training)
    if is_training:
        variant.orders = training.advisor(frame.device).orders_for(frame, sizes)
    token = state.variant.set(variant)
    try:
        yield
    finally:
        state.variant.reset(token)
    if not variant.footprints:
        return
    if not frame.footprints:
        frame.footprints = variant.footprints
        training.frames[key] = frame
        if because := traced_frame.why_pinned(devices, variant.is_replayed):
            training.pin(frame, because)
    is_default = all(each.is_default for each in variant.footprints.values())
    # Under peak_limit, a share's plan holds only at the share's sizes.
    is_unbounded = state.options is not None and state.options.peak_limit is None
    is_share = any(isinstance(order, Share) for order in variant.orders)
    if is_share and is_default and is_unbounded and DEFAULT not in frame.compiled_for:
        frame.default_orders = variant.orders
    frame.compiled_for[variant.orders] += 1
    training.compiled()
    _guard(training, variant, [source for _, source in sources.values()])


def current_order() -> Order:
    variant = state.variant.get()
    return None if variant is None else variant.next_order


def keep_footprint(footprint: Footprint | None) -> None:
    if (variant := state.variant.get()) is not None and variant.is_training:
        variant.footprints.pop(variant.pieces, None)
        if footprint is not None:
            variant.footprints[variant.pieces] = footprint


def compile_piece(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Have the step see each call of what AOTAutograd compiles."""
    variant, training = state.variant.get(), current_training()
    if variant is None or training is None:
        return stock(*args, **kwargs)
    piece, compiled = variant.pieces, stock(*args, **kwargs)
    variant.pieces += 1
    variant.is_replayed |= torch._inductor.config.triton.cudagraphs
    advisor, is_new = training.advisor(variant.frame.device), True

    @functools.wraps(compiled)
    def call(*inputs: Any) -> Any:
        nonlocal is_new
        training.raise_interrupt()
        # DDP runs each piece on fake tensors, to compile the next.
        if TracingContext.try_get() or not _is_current(training):
            return compiled(*inputs)
        if piece in variant.footprints and piece in variant.frame.footprints:
            outputs = advisor.call(variant, piece, compiled, inputs)
        elif isinstance(advisor, Watcher) and not variant.is_training:
            was_new, is_new = is_new, False
            outputs = advisor.call_without_backward(compiled, inputs, was_new)
        else:
            return compiled(*inputs)
        training.send_warnings()
        return outputs

    return call


def discount_variants(
    stock: Callable[..., Any], frame: Any, *args: Any, **kwargs: Any
) -> Any:
    """Our compiles must not use up ``recompile_limit``: past it, nothing is planned."""
    size = stock(frame, *args, **kwargs)
    if (training := current_training()) is None:
        return size
    code, limit = frame.f_code, torch._dynamo.config.cache_size_limit
    count = size.num_cache_entries_with_same_id_matched_objs
    own = max(count - training.extra_compiles(code), min(count, 1))
    if training.refused is code:
        own = min(own, limit - 1)
    elif own >= limit and training.watchers:
        # From now on Dynamo compiles none of this code, and would run it eagerly.
        for each in training.frames_of(code):
            each.is_closed = True
        state.warn_once(PAST_RECOMPILE_LIMIT)
    size.num_cache_entries_with_same_id_matched_objs = own
    return size


def _is_current(training: Training) -> bool:
    return state.options is not None and state.trainings.get(state.options) is training


def _may_compile(frame: Frame) -> bool:
    stance = torch._dynamo.eval_frame._stance.stance
    is_barred = stance in ("eager_on_recompile", "fail_on_recompile")
    return not (frame.is_closed or is_barred or torch._dynamo.config.error_on_recompile)


def _guard(training: Training, variant: Variant, sources: Sequence[str]) -> None:
    frame = variant.frame
    advisor = training.advisor(frame.device)

    def is_due(*values: int) -> bool:
        try:
            return not _is_current(training) or has_its_orders(values)
        except KeyboardInterrupt as interrupt:
            training.interrupt = interrupt
            return True

    def has_its_orders(values: Sequence[int]) -> bool:
        variant.sizes = tuple(zip(variant.symbols, values))
        due = advisor.orders_for(frame, variant.sizes)
        is_missing = due != variant.orders and due not in frame.compiled_for
        if is_missing and not _may_compile(frame):
            training.pin(frame, "Dynamo may not compile it again")
            due = advisor.orders_for(frame, variant.sizes)
        training.refused = None if due == variant.orders else frame.code
        return due == variant.orders

    def step_order(builder: Any, guard: Any) -> None:
        builder.add_python_lambda_leaf_guard_to_root(
            [f"___is_due({', '.join(sources)})"],
            ["torch_overlay: the step needs another plan of this graph"],
            {**guards._get_closure_vars(), "___is_due": is_due},
        )

    guards.install_guard(GlobalStateSource().make_guard(step_order))

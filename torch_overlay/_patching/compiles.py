"""Naming Dynamo's compiles, and noticing when a limit does not cover them."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import fx
from torch._guards import CompileContext, TracingContext

from .._report.status import GraphRecord
from .._state import Observer, state
from .traced_frame import has_backward


def graph_name() -> str:
    """Return Dynamo's frame/recompile id, as PyTorch's own logs show it.

    A further plan of the same trace has its number added, as in ``0/1.2``.
    """
    if (compiling := state.compiling.get()) is not None:
        return compiling.name
    compile_id = CompileContext.current_compile_id()
    return "-" if compile_id is None else str(compile_id)


def forget_on_reset(stock: Callable[[], None]) -> None:
    state.compiles.clear()
    for training in state.trainings.values():
        training.forget_graphs()
    stock()


def call_backend(
    stock: Callable[..., Any],
    output: Any,
    module: fx.GraphModule,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Warn of a training graph that the backend compiled without the partitioner."""
    is_training = has_backward(module.graph)
    is_explained = state.observer.get(Observer()).on_graph is not None
    is_followed = not (is_explained or output.export)
    token = state.frame.set(
        (graph_name(), output.root_tx.f_code) if is_followed else None
    )
    try:
        compiled = stock(output, module, *args, **kwargs)
    finally:
        state.frame.reset(token)
    seen, options = state.compiles.get(graph_name()), state.options
    was_planned = seen is not None and seen() is TracingContext.try_get()
    if (
        is_training
        and options
        and options.plans_peak
        and not (was_planned or is_explained)
    ):
        backend = getattr(output.compiler_fn, "__name__", "this backend")
        unused = "peak_limit" if options.peak_limit else "planner='peak'"
        unused = "memory_limit" if options.memory_limit else unused
        state.warn_once(
            f"{unused} is unused, since the backend {backend!r} does not call "
            "PyTorch's min-cut partitioner. Use 'inductor', the default, or "
            "'aot_eager'; for CUDA graphs, add mode='reduce-overhead' to the first."
        )
    return compiled


def report(record: GraphRecord) -> None:
    state.add(record)
    context, options = TracingContext.try_get(), state.options
    if context is None or options is None:
        return
    with state.lock:
        earlier = state.compiles.get(record.name)
        state.compiles[record.name] = weakref.ref(context)
        frames = {name.rpartition("/")[0] for name in state.compiles}
    # DDP splits one compile into several graphs.
    is_split = earlier is not None and earlier() is context
    is_alone = options.peak_limit is not None and options.memory_limit is None
    if is_alone and (is_split or len(frames) > 1):
        state.warn_once(
            "peak_limit applies to each compiled graph alone, and several have been "
            "compiled. A step that runs more than one can pass the limit. "
            "memory_limit holds for the whole step."
        )

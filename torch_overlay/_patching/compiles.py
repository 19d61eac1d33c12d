"""Naming Dynamo's compiles, and noticing when one graph's limit serves several."""

import weakref
from collections.abc import Callable

from torch._guards import CompileContext, TracingContext

from .._report.status import GraphRecord
from .._state import state


def graph_name() -> str:
    """Return Dynamo's frame/recompile id, as PyTorch's own logs show it."""
    compile_id = CompileContext.current_compile_id()
    return "-" if compile_id is None else str(compile_id)


def forget_on_reset(stock: Callable[[], None]) -> None:
    state.compiles.clear()
    stock()


def report(record: GraphRecord) -> None:
    state.add(record)
    context, options = TracingContext.try_get(), state.options
    if context is None or options is None or options.peak_limit is None:
        return
    with state.lock:
        earlier = state.compiles.get(record.name)
        state.compiles[record.name] = weakref.ref(context)
        frames = {name.rpartition("/")[0] for name in state.compiles}
    # DDP splits one compile into several graphs.
    is_split = earlier is not None and earlier() is context
    if is_split or len(frames) > 1:
        state.warn_once(
            "peak_limit applies to each compiled graph alone, and several have been "
            "compiled. A step that runs more than one can pass the limit. "
            "torch.compile(fullgraph=True) shows where the graph breaks."
        )

"""The wrapper through which a graph with no backward is tiled."""

from collections.abc import Callable
from typing import Any

from .._graphs.policy import inference, setting
from .._graphs.policy.requests import Evaluation
from .._graphs.rewrites.own_costs import own_costs
from .._report.status import GraphRecord
from .._state import state
from . import cache, compiles, plans
from .traced_frame import raise_if_strict


def trace_inference(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    traced, request = stock(*args, **kwargs), plans.current_request()
    rooms = [state.options.peak_limit] if state.options else []
    rooms += [request.room] if isinstance(request, Evaluation) else []
    if not (any(rooms) and state.frame.get()) or setting.uses_cuda_graphs():
        return traced
    module, room = traced[0], min(filter(None, rooms))
    try:
        graph, peak, tiling = inference.within(module.graph, room, own_costs())
    except Exception as bug:  # the graph as it was traced still works
        raise_if_strict(bug)
        graph, peak, tiling = None, None, f"nothing is tiled, since {bug!r:.200}"  # type: ignore[assignment]
    if graph is not None:
        module.graph = graph
    if tiling:
        record = GraphRecord(
            name=compiles.graph_name(),
            budget=1.0,
            budget_bytes=None,
            saved_bytes=0,
            predicted_peak=peak,
            solver_ran=False,
            reason="it has no backward",
            tiling=tiling,
        )
        cache.remember(record, None)
        state.add(record)
    return traced

"""Keeping the AOTAutograd cache truthful.

Its key covers PyTorch's files on disk, so a monkeypatch is invisible to it.
"""

import weakref
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import torch
from torch._functorch import config
from torch._guards import TracingContext

from .._graphs.policy import setting
from .._graphs.prediction.footprint import Footprint
from .._report.status import GraphRecord
from .._state import CacheLookup, state
from . import compiles, plans
from .dispatch import solver_in_effect
from .source import source_digest


# Only the source that wrote an entry can read it, since the key holds its digest.
_RECORDS_ATTRIBUTE = "torch_overlay_records"


def extend_key(
    stock: Callable[..., None],
    details: Any,
    *args: Any,
    **kwargs: Any,
) -> None:
    stock(details, *args, **kwargs)
    estimator = config.activation_memory_budget_runtime_estimator
    details.torch_overlay = (
        source_digest(),
        repr(state.options),
        repr(plans.current_request()),
        solver_in_effect(),
        estimator if isinstance(estimator, str) else "custom",
        str(setting.current_accelerators()),
        torch.get_num_threads() if state.options and state.options.plans_peak else 0,
    )


def look_up(stock: Callable[..., Any], key: str, *args: Any, **kwargs: Any) -> Any:
    """Report the plans in a cache hit, which skips the partitioner."""
    found = stock(key, *args, **kwargs)
    entry = found[0] if isinstance(found, tuple) else found
    stored = getattr(entry, _RECORDS_ATTRIBUTE, [])
    served = [
        replace(
            GraphRecord(**fields),
            name=compiles.graph_name(),
            solver_ran=False,
            from_cache=True,
        )
        for fields, _ in stored
    ]
    for _, footprint in stored:
        plans.keep_footprint(footprint)
    for record in served:
        compiles.report(record)
    state.unsaved_records.pop(key, None)
    context = TracingContext.try_get()
    lookup = CacheLookup(key, weakref.ref(context), served) if context else None
    state.cache_lookup.set(lookup)
    return found


def remember(record: GraphRecord, footprint: Footprint | None) -> None:
    """Have this stored with the cache entry that is being compiled, if any."""
    lookup, context = state.cache_lookup.get(), TracingContext.try_get()
    if lookup and context and lookup.tracing_context() is context:
        # If an entry was found, then it proved unusable.
        state.withdraw(lookup.served)
        state.unsaved_records.setdefault(lookup.key, []).append((record, footprint))


def save(
    stock: Callable[..., Any], key: str, entry: Any, *args: Any, **kwargs: Any
) -> Any:
    records = [
        (asdict(r), footprint) for r, footprint in state.unsaved_records.pop(key, [])
    ]
    object.__setattr__(entry, _RECORDS_ATTRIBUTE, records)
    return stock(key, entry, *args, **kwargs)

"""Keeping the AOTAutograd cache truthful.

Its key covers PyTorch's files on disk, so a monkeypatch is invisible to it.
"""

import weakref
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import asdict, astuple, dataclass, field, replace
from typing import Any

from torch._functorch import config
from torch._guards import TracingContext

from .._options import Options
from .._report.status import GraphPlan, ledger
from .dispatch import solver_in_effect
from .graph_count import note_graph
from .planning import graph_name
from .source import source_digest


# Only the source that wrote an entry can read it, since the key holds its digest.
_PLANS_ATTRIBUTE = "torch_overlay_plans"


@dataclass
class _Lookup:
    key: str
    tracing_context: "weakref.ref[TracingContext]"
    served: list[GraphPlan] = field(default_factory=list)


_last_lookup: ContextVar[_Lookup | None] = ContextVar("lookup", default=None)

# An entry is saved once its backward is compiled, perhaps in another thread.
_unsaved_plans: dict[str, list[GraphPlan]] = {}


def extend_key(
    options: Options,
    stock: Callable[..., None],
    details: Any,
    *args: Any,
    **kwargs: Any,
) -> None:
    stock(details, *args, **kwargs)
    estimator = config.activation_memory_budget_runtime_estimator
    details.torch_overlay = (
        source_digest(),
        astuple(options),
        solver_in_effect(),
        estimator if isinstance(estimator, str) else "custom",
    )


def look_up(stock: Callable[..., Any], key: str, *args: Any, **kwargs: Any) -> Any:
    """Report the plans in a cache hit, which skips the partitioner."""
    found = stock(key, *args, **kwargs)
    entry = found[0] if isinstance(found, tuple) else found
    served = [
        replace(
            GraphPlan(**fields), name=graph_name(), solver_ran=False, from_cache=True
        )
        for fields in getattr(entry, _PLANS_ATTRIBUTE, [])
    ]
    for plan in served:
        ledger.add(plan)
        note_graph(plan.name)
    _unsaved_plans.pop(key, None)
    context = TracingContext.try_get()
    _last_lookup.set(_Lookup(key, weakref.ref(context), served) if context else None)
    return found


def remember(plan: GraphPlan) -> None:
    """Have this plan stored with the cache entry that is being compiled, if any."""
    lookup, context = _last_lookup.get(), TracingContext.try_get()
    if lookup and context and lookup.tracing_context() is context:
        # If an entry was found, then it proved unusable.
        ledger.withdraw(lookup.served)
        _unsaved_plans.setdefault(lookup.key, []).append(plan)


def save(
    stock: Callable[..., Any], key: str, entry: Any, *args: Any, **kwargs: Any
) -> Any:
    plans = [asdict(plan) for plan in _unsaved_plans.pop(key, [])]
    object.__setattr__(entry, _PLANS_ATTRIBUTE, plans)
    return stock(key, entry, *args, **kwargs)

"""Noticing that a limit for one graph is being applied to several."""

import weakref

from torch._guards import TracingContext

from .._report.status import ledger


# Each compile seen so far, by name. Dynamo names one "frame/recompile".
_compiles: dict[str, "weakref.ref[TracingContext]"] = {}


def note_graph(name: str) -> None:
    context = TracingContext.try_get()
    if context is None or ledger.options is None or ledger.options.peak_limit is None:
        return
    # DDP splits one compile into several graphs.
    is_split = name in _compiles and _compiles[name]() is context
    if name in _compiles and not is_split or len(ledger.snapshot().graphs) == 1:
        _compiles.clear()  # the names start again after a reset
    _compiles[name] = weakref.ref(context)
    if is_split or len({each.rpartition("/")[0] for each in _compiles}) > 1:
        ledger.warn_once(
            "peak_limit applies to each compiled graph alone, and several have been "
            "compiled. A step that runs more than one can pass the limit. "
            "torch.compile(fullgraph=True) shows where the graph breaks."
        )

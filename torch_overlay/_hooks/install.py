"""The one table of what is patched, and the switch that applies it."""

import functools
import threading
from collections.abc import Callable
from typing import Any

from .._options import Options
from .._report.status import ledger
from . import seams
from .rebinding import inductor_rebindings, rebindings


lock = threading.RLock()


def install(options: Options) -> None:
    with lock:
        if ledger.options is None:
            seams.check()
        rebindings.switch_to(_replacements(options))
        ledger.options = options


def uninstall() -> None:
    with lock:
        rebindings.switch_to({})
        inductor_rebindings.switch_to({})
        ledger.clear()


def _replacements(options: Options) -> dict[tuple[Any, str], Any]:
    # Imported after the seams are checked, so that a missing name gets a clear error.
    from torch._functorch import partitioners
    from torch._functorch._activation_checkpointing import knapsack
    from torch._functorch._aot_autograd.autograd_cache import (
        AOTAutogradCache,
        AOTAutogradCacheDetails,
    )

    from ..solver import dp_knapsack_sliding_hirschberg
    from . import budget_plan, cache, dispatch, partition, valuation

    wrappers: dict[tuple[Any, str], Callable[..., Any]] = {
        (partitioners, "_optimize_runtime_with_given_memory"): dispatch.run_solver,
        (partitioners, "choose_saved_values_set"): functools.partial(
            partition.choose_saved_values, options
        ),
        (partitioners, "_extract_fwd_bwd_modules"): partition.extract_modules,
        (partitioners, "solve_min_cut"): budget_plan.solve_min_cut,
        (partitioners, "get_default_op_list"): valuation.op_list,
        (partitioners, "estimate_runtime"): valuation.estimate_runtime,
        (AOTAutogradCacheDetails, "__init__"): functools.partial(
            cache.extend_key, options
        ),
        (AOTAutogradCache, "_lookup"): cache.look_up,
        (AOTAutogradCache, "save"): cache.save,
    }
    table = rebindings.wrapped(wrappers)
    table[knapsack, dispatch.SOLVER_NAME] = dp_knapsack_sliding_hirschberg
    table[partitioners, dispatch.SOLVER_NAME] = dispatch.counted_solver
    if options.replace_dp:
        table[partitioners, "dp_knapsack"] = dispatch.counted_solver
    return table

"""The places in PyTorch that the overlay relies on, and a check that they are there."""

import importlib
import inspect
from operator import attrgetter

import torch

from .._errors import UnsupportedTorchError


SUPPORTED_RELEASES = "2.6 to 2.16"

_KNAPSACK = "torch._functorch._activation_checkpointing.knapsack"
_PARTITIONERS = "torch._functorch.partitioners"
_CACHE = "torch._functorch._aot_autograd.autograd_cache"

# Each function's parameters. "..." stands for further ones, which are passed through.
PARTITIONER = {
    (_KNAPSACK, "dp_knapsack"): "...",
    (_PARTITIONERS, "dp_knapsack"): "...",
    (_PARTITIONERS, "_optimize_runtime_with_given_memory"): (
        "joint_graph, memory, runtimes, max_memory, node_info, "
        "all_recomputable_banned_nodes"
    ),
    (_PARTITIONERS, "choose_saved_values_set"): "joint_graph, node_info, memory_budget",
    (_PARTITIONERS, "_extract_fwd_bwd_modules"): (
        "joint_module, saved_values, saved_sym_nodes, ..."
    ),
    (_PARTITIONERS, "solve_min_cut"): "joint_graph, node_info, min_cut_options, ...",
    (_PARTITIONERS, "functionalize_rng_ops"): (
        "joint_module, fw_module, bw_module, num_sym_nodes"
    ),
    (_PARTITIONERS, "get_default_op_list"): "",
    (_PARTITIONERS, "estimate_runtime"): "node",
    (_PARTITIONERS, "_size_of"): "node",
    (_CACHE, "AOTAutogradCacheDetails.__init__"): "self, ...",
    (_CACHE, "AOTAutogradCache._lookup"): "key, ...",
    (_CACHE, "AOTAutogradCache.save"): "key, entry, ...",
}
INDUCTOR = {
    ("torch._inductor.scheduler", "Scheduler.can_fuse"): "self, node1, node2, ...",
    ("torch._inductor.codegen.wrapper", "MemoryPlanningState.push"): "self, ...",
    ("torch._inductor.codecache", "FxGraphHashDetails.__init__"): "self, gm, ...",
}


def check(seams: dict[tuple[str, str], str] = PARTITIONER) -> None:
    """Raise ``UnsupportedTorchError`` at the first seam that differs."""
    for (module, name), expected in seams.items():
        difference = _difference(module, name, expected)
        if difference:
            raise UnsupportedTorchError(
                f"torch_overlay cannot patch PyTorch {torch.__version__}: "
                f"{module}.{name} {difference}. Releases {SUPPORTED_RELEASES} are "
                "supported. Nothing was changed."
            )


def _difference(module: str, name: str, expected: str) -> str | None:
    try:
        function = attrgetter(name)(importlib.import_module(module))
        found = list(inspect.signature(function).parameters)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        return f"is missing ({error})"
    wanted = expected.split(", ") if expected else []
    compared = found
    if wanted[-1:] == ["..."]:
        wanted.pop()
        compared = found[: len(wanted)]
    if compared != wanted:
        return f"takes ({', '.join(found)}) and not ({expected})"
    return None

"""Every place in PyTorch that the overlay patches or relies on."""

from ..solver import dp_knapsack_sliding_hirschberg
from . import cache, compiles, dispatch, inductor, partitioner, valuation
from .seam import Need, Seam


_KNAPSACK = "torch._functorch._activation_checkpointing.knapsack"
_PARTITIONERS = "torch._functorch.partitioners"
_CACHE = "torch._functorch._aot_autograd.autograd_cache"

SEAMS = [
    Seam(f"{_KNAPSACK}:dp_knapsack", "..."),
    Seam(
        f"{_KNAPSACK}:dp_knapsack_sliding_hirschberg",
        signature=None,
        replacement=dp_knapsack_sliding_hirschberg,
    ),
    Seam(
        f"{_PARTITIONERS}:dp_knapsack_sliding_hirschberg",
        signature=None,
        replacement=dispatch.counted_solver,
    ),
    Seam(
        f"{_PARTITIONERS}:dp_knapsack",
        "...",
        replacement=dispatch.counted_solver,
        need=Need.REPLACE_DP,
    ),
    Seam(
        f"{_PARTITIONERS}:_optimize_runtime_with_given_memory",
        "joint_graph, memory, runtimes, max_memory, node_info, "
        "all_recomputable_banned_nodes",
        dispatch.run_solver,
        need=Need.APPLIED | Need.OBSERVED,
    ),
    Seam(
        f"{_PARTITIONERS}:choose_saved_values_set",
        "joint_graph, node_info, memory_budget",
        partitioner.choose_saved_values,
        need=Need.APPLIED | Need.OBSERVED,
    ),
    Seam(
        f"{_PARTITIONERS}:_extract_fwd_bwd_modules",
        "joint_module, saved_values, saved_sym_nodes, ...",
        partitioner.extract_modules,
    ),
    Seam(
        f"{_PARTITIONERS}:solve_min_cut",
        "joint_graph, node_info, min_cut_options, ...",
        partitioner.solve_min_cut,
    ),
    Seam(f"{_PARTITIONERS}:get_default_op_list", "", valuation.op_list),
    Seam(f"{_PARTITIONERS}:estimate_runtime", "node", valuation.estimate_runtime),
    Seam(f"{_PARTITIONERS}:_size_of", "node"),
    Seam(
        f"{_PARTITIONERS}:functionalize_rng_ops",
        "joint_module, fw_module, bw_module, num_sym_nodes",
    ),
    Seam(f"{_CACHE}:AOTAutogradCacheDetails.__init__", "self, ...", cache.extend_key),
    Seam(f"{_CACHE}:AOTAutogradCache._lookup", "key, ...", cache.look_up),
    Seam(f"{_CACHE}:AOTAutogradCache.save", "key, entry, ...", cache.save),
    Seam("torch._dynamo:reset_code_caches", "", compiles.forget_on_reset),
    Seam(
        "torch._inductor.scheduler:Scheduler.can_fuse",
        "self, node1, node2, ...",
        inductor.can_fuse,
        need=Need.PEAK,
    ),
    Seam(
        "torch._inductor.codegen.wrapper:MemoryPlanningState.push",
        "self, ...",
        inductor.keep_for_reuse,
        need=Need.PEAK,
    ),
    Seam(
        "torch._inductor.codecache:FxGraphHashDetails.__init__",
        "self, gm, ...",
        inductor.extend_key,
        need=Need.PEAK,
    ),
]

"""The table of seams: what the overlay patches, and whose signatures it checks.

``called.py`` has the other private names that it uses.
"""

from .._graphs.rules.inputs import keep_snapshots
from .._ways.hook_stack import pop, push
from .._ways.saved import SavedTensors
from .._ways.spare_keys import keys_of_a_python_op
from ..solver import dp_knapsack_sliding_hirschberg
from . import (
    autocast,
    block_graphs,
    cache,
    compiles,
    dispatch,
    evaluation,
    inductor,
    loading,
    module_calls,
    our_series,
    partitioner,
    plans,
    saved_hooks,
    step_events,
    tensor_data,
    valuation,
)
from .seam import Need, Seam


_KNAPSACK = "torch._functorch._activation_checkpointing.knapsack"
_PARTITIONERS = "torch._functorch.partitioners"
_AOT = "torch._functorch._aot_autograd"
_CACHE = f"{_AOT}.autograd_cache"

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
    Seam(
        f"{_PARTITIONERS}:_save_random_draws",
        "saved_values, ...",
        our_series.save_random_draws,
        is_optional=True,
    ),
    Seam(
        f"{_PARTITIONERS}:_plan_for_peak_limit",
        "...",
        our_series.plan_for_peak_limit,
        need=Need.APPLIED | Need.OBSERVED,
        is_optional=True,
    ),
    Seam(f"{_PARTITIONERS}:get_default_op_list", "", valuation.op_list),
    Seam(f"{_PARTITIONERS}:estimate_runtime", "node", valuation.estimate_runtime),
    Seam(f"{_PARTITIONERS}:_size_of", "node"),
    Seam(
        f"{_PARTITIONERS}:_extract_fwd_bwd_outputs",
        "joint_module, num_fwd_outputs",
        partitioner.count_outputs,
        need=Need.APPLIED | Need.OBSERVED,
    ),
    *(
        Seam(
            f"{_AOT}.{module}:maybe_inline_graph_saved_tensors_hooks",
            "fw_module, bw_module, num_inner_fwd_outputs, ...",
            saved_hooks.inline_hooks,
            releases=releases,
        )
        for module, releases in [
            ("jit_compile_runtime_wrappers", ((2, 8), (2, 9))),
            ("graph_compile", ((2, 9), (99, 0))),
        ]
    ),
    Seam(f"{_CACHE}:AOTAutogradCacheDetails.__init__", "self, ...", cache.extend_key),
    Seam(f"{_CACHE}:AOTAutogradCache._lookup", "key, ...", cache.look_up),
    Seam(f"{_CACHE}:AOTAutogradCache.save", "key, entry, ...", cache.save),
    Seam(
        "torch.amp.autocast_mode:autocast.__init__",
        "self, device_type, dtype, ...",
        autocast.start,
        need=Need.OBSERVED,
    ),
    Seam("torch._dynamo:reset_code_caches", "", compiles.forget_on_reset),
    Seam(
        "torch._inductor.fx_passes.post_grad:remove_noop_ops",
        "graph",
        keep_snapshots,
    ),
    Seam(
        "torch._dynamo.output_graph:OutputGraph.call_user_compiler",
        "self, gm, ...",
        compiles.call_backend,
        need=Need.PEAK,
    ),
    *(
        Seam(
            f"{_AOT}.{module}:aot_dispatch_base_graph",
            "flat_fn, flat_args, ...",
            evaluation.trace_inference,
            need=Need.PEAK,
            releases=releases,
        )
        for module, releases in [
            ("jit_compile_runtime_wrappers", ((2, 6), (2, 9))),
            ("graph_compile", ((2, 9), (99, 0))),
        ]
    ),
    Seam(f"{_PARTITIONERS}:reordering_to_mimic_autograd_engine", "gm", need=Need.PEAK),
    Seam(
        "torch._inductor.compile_fx:fx_codegen_and_compile",
        "gm, example_inputs, inputs_to_check, ...",
        need=Need.PEAK,
    ),
    Seam(
        "torch._inductor.compile_fx:joint_graph_passes",
        "graph, ...",
        inductor.run_joint_passes,
        need=Need.PEAK,
    ),
    Seam(
        "torch._inductor.fx_passes.pad_mm:check_device",
        "a, b",
        inductor.may_pad,
        need=Need.PEAK,
    ),
    Seam(
        "torch._inductor.graph:GraphLowering.run",
        "self, args",
        inductor.lower,
        need=Need.PEAK,
    ),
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
    Seam(
        "torch._inductor.memory:compute_size_for_scheduler_buffer",
        "name_to_buf",
        inductor.buffer_sizes,
        need=Need.STEP,
    ),
    Seam(
        "torch._dynamo.repro.after_dynamo:WrapBackendDebug.__call__",
        "self, gm, example_inputs, ...",
        plans.compile_graph,
        need=Need.STEP,
    ),
    Seam(
        "torch._inductor.compile_fx:compile_fx",
        "model_, example_inputs_, ...",
        plans.skip_inductor,
        need=Need.STEP,
    ),
    Seam("torch._dynamo.convert_frame:preserve_global_state", "fn", need=Need.STEP),
    Seam("torch._dynamo.utils:get_metrics_context", "", need=Need.STEP),
    *(
        Seam(
            f"torch._dynamo.convert_frame:exceeds_{name}_limit",
            "cache_size, ...",
            plans.note_recompile_limit,
            need=Need.STEP,
            releases=releases,
        )
        for name, releases in [
            ("cache_size", ((2, 6), (2, 7))),
            ("recompile", ((2, 7), (99, 0))),
        ]
    ),
    *(
        Seam(f"torch.autograd.{target}", None, step_events.give_way, need=Need.BLOCKS)
        for target in (
            "profiler:_enable_profiler",
            "profiler_legacy:_enable_profiler_legacy",
        )
    ),
    Seam(
        "torch.profiler.profiler:ExecutionTraceObserver.start",
        "self",
        step_events.give_way,
        need=Need.BLOCKS,
    ),
    Seam(
        "torch.autograd:_engine_run_backward",
        "t_outputs, ...",
        replacement=step_events.run_backward,
        need=Need.BLOCKS,
    ),
    *(
        Seam(
            f"torch._C:{name}",
            None,
            step_events.before_a_reset,
            need=Need.BLOCKS,
            is_optional=True,
        )
        for name in ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats")
    ),
    Seam(
        "torch.storage:UntypedStorage._share_cuda_",
        None,
        step_events.note_sharing,
        need=Need.BLOCKS,
    ),
    Seam(
        "torch.nn.modules.module:Module._compiled_call_impl",
        signature=None,
        replacement=module_calls.call_module,
        need=Need.BLOCKS,
    ),
    Seam("torch.nn.modules.module:Module._call_impl", "self, ...", need=Need.BLOCKS),
    Seam(
        "torch.nn.modules.module:Module.compile",
        "self, ...",
        module_calls.compile_module,
        need=Need.COMPILE,
    ),
    *(
        Seam(
            f"torch.utils.checkpoint:_checkpoint_without_reentrant_generator{suffix}",
            "fn, ...",
            module_calls.checkpoint,
            need=Need.BLOCKS,
            releases=releases,
        )
        for suffix, releases in [("", ((2, 6), (2, 14))), ("_impl", ((2, 14), (99, 0)))]
    ),
    Seam(
        "torch.utils.checkpoint:CheckpointFunction.apply",
        None,
        module_calls.reentrant_checkpoint,
        need=Need.BLOCKS,
    ),
    *(
        Seam(
            f"{_AOT}.{module}:collect_bw_donated_buffer_idxs",
            "fw_module, bw_module, ...",
            block_graphs.donated_buffers,
            need=Need.TRACED_BLOCKS,
            releases=releases,
        )
        for module, releases in [
            ("jit_compile_runtime_wrappers", ((2, 6), (2, 9))),
            ("graph_compile", ((2, 9), (99, 0))),
        ]
    ),
    Seam(
        "torch.random:set_rng_state",
        "new_state",
        block_graphs.set_rng_state,
        need=Need.TRACED_BLOCKS,
    ),
    *(
        Seam(
            f"triton.runtime.{target}",
            None,
            wrapper,
            need=Need.BLOCKS,
            is_optional=True,
        )
        for target, wrapper in [
            ("jit:JITFunction.run", tensor_data.launch),
            ("autotuner:Autotuner._bench", tensor_data.benchmark),
        ]
    ),
    Seam("torch:Tensor.data_ptr", None, tensor_data.before_a_pointer, need=Need.BLOCKS),
    *(
        Seam(target, None, tensor_data.before_a_hand_out, need=Need.BLOCKS)
        for target in (
            *("torch:Tensor.numpy", "torch:Tensor.__dlpack__"),
            *("torch:to_dlpack", "torch.utils.dlpack:to_dlpack"),
        )
    ),
    Seam(
        "torch.autograd.function:BackwardCFunction.saved_tensors",
        None,
        replacement=SavedTensors(),
        need=Need.BLOCKS,
    ),
    Seam(
        "torch._ops:key_extractor",
        "tensors, key_mask",
        keys_of_a_python_op,
        need=Need.BLOCKS,
    ),
    Seam(
        "torch.autograd.forward_ad:enter_dual_level",
        "",
        module_calls.before_forward_mode,
        need=Need.BLOCKS,
    ),
    *(
        Seam(f"torch:{name}", None, tensor_data.before_a_resize, need=Need.BLOCKS)
        for name in ("Tensor.resize_", "Tensor.resize_as_", "UntypedStorage.resize_")
    ),
    Seam(
        "torch.cuda.graphs:CUDAGraph.replay",
        "self",
        tensor_data.before_a_replay,
        need=Need.BLOCKS,
    ),
    *(
        Seam(target, None, wrapper, need=Need.BLOCKS)
        for target, wrapper in [
            ("torch.nn.parameter:Parameter.__new__", loading.new_parameter),
            ("torch.serialization:default_restore_location", loading.restore_location),
            ("torch.optim.optimizer:Optimizer.load_state_dict", loading.load_state),
            ("torch.cuda.graphs:CUDAGraph.capture_begin", loading.before_a_capture),
        ]
    ),
    Seam(
        "torch.cuda.memory:MemPool.__init__",
        None,
        step_events.note_pool,
        need=Need.BLOCKS,
    ),
    Seam(
        "torch:Tensor.data",
        None,
        replacement=tensor_data.DataAttribute(),
        need=Need.BLOCKS,
    ),
    Seam(
        "torch._dynamo.eval_frame:_callback_from_stance",
        "callback",
        module_calls.before_compiled_code,
        need=Need.BLOCKS,
    ),
    Seam(
        "torch._dynamo.eval_frame:_is_skip_guard_eval_unsafe_stance",
        "",
        module_calls.before_keys_are_saved,
        need=Need.BLOCKS,
    ),
    Seam(
        "torch._C._autograd:_saved_tensors_hooks_disable",
        None,
        module_calls.before_barring_hooks,
        need=Need.BLOCKS,
    ),
    *(
        Seam(
            f"torch._C._autograd:_{wrapper.__name__}_saved_tensors_default_hooks",
            None,
            wrapper,
            need=Need.BLOCKS,
            releases=((2, 6), (2, 8)),
        )
        for wrapper in (push, pop)
    ),
]

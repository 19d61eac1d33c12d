"""The rest of the table of seams: private names that the overlay uses and leaves alone.

``test/test_layout.py`` holds these lists to the source code.
"""

import functools
import importlib
import re


# Each line starts with a module. Indented lines go on with the one above.
_BY_MODULE = """
torch: Tensor._make_wrapper_subclass _efficientzerotensor _lazy_clone
torch._C: DisableTorchFunction DisableTorchFunctionSubclass DispatchKey.AutocastCPU
    DispatchKey.CompositeImplicitAutograd DispatchKeySet
    _DisableAutocast _ExcludeDispatchKeyGuard _are_functorch_transforms_active
    _autograd._get_current_graph_task_keep_graph _autograd._profiler_type
    _current_autograd_node _current_graph_task_id _disabled_torch_function_impl
    _dispatch_has_kernel_for_dispatch_key _dispatch_keys
    _dynamo.eval_frame.set_eval_frame _functorch.is_legacy_batchedtensor
    _get_tracing_state _len_torch_dispatch_stack _len_torch_function_stack
    _profiler.ActiveProfilerType.LEGACY _profiler.ProfilerConfig
    _profiler.ProfilerState.CPU _profiler._ExperimentalConfig
    _profiler._RecordFunctionFast _select_conv_backend _set_throw_on_mutable_data_ptr
    _will_engine_execute_node DispatchKey.BackendSelect TensorBase
    _AutoDispatchBelowAutograd _autograd._pop_saved_tensors_default_hooks
    _autograd._push_saved_tensors_default_hooks _dispatch_keyset_full_after
    _get_dispatch_stack_at _pop_torch_dispatch_stack _push_on_torch_dispatch_stack
    _is_any_autocast_enabled _nn.linear _is_fwd_grad_enabled _set_grad_enabled
    _RestorePythonTLSSnapshot _autograd.SavedTensor _has_storage _storage_Use_Count
    _is_cow_tensor _dispatch_get_all_op_names _autograd._saved_tensors_hooks_is_enabled
    _ForceDispatchKeyGuard _FunctionBase _InferenceMode _PreserveDispatchKeyGuard
    _dispatch_key_parse _dispatch_tls_local_exclude_set
    _dispatch_tls_local_include_set _dispatch_tls_set_dispatch_key_included
    DispatchKey.CPU DispatchKey.CUDA _dispatch_has_kernel _storage_address
    _functorch.is_functorch_wrapped_tensor _get_schema _set_deterministic_algorithms
torch._dynamo: lookup_backend
torch._dynamo.compiled_autograd: in_compiled_autograd_region
torch._dynamo.config: cache_size_limit error_on_recompile patch suppress_errors
torch._dynamo.convert_frame: compile_lock preserve_global_state
torch._dynamo.eval_frame: OptimizedModule _stance.stance skip_code
torch._dynamo.exc: BackendCompilerFailed FailOnRecompileLimitHit TorchDynamoException
    Unsupported
torch._dynamo.utils: chromium_event_timed counters dynamo_timed get_metrics_context
torch._functorch.config: activation_memory_budget_runtime_estimator
    activation_memory_budget_solver donated_buffer patch
torch._functorch.partitioners: _extract_fwd_bwd_modules _size_of choose_saved_values_set
    estimate_runtime is_sym_node reordering_to_mimic_autograd_engine
torch._guards: CompileContext.current_compile_id TracingContext.get
    TracingContext.try_get compile_context detect_fake_mode tracing
torch._higher_order_ops.wrap: tag_activation_checkpoint wrap
torch._higher_order_ops.triton_kernel_wrap: kernel_side_table.get_kernel
    kernel_side_table.get_constant_args triton_kernel_wrapper_mutation
torch._library.custom_ops: OPDEFS.get
torch._inductor: compile
torch._inductor.compile_fx: fx_codegen_and_compile
torch._inductor.config: patch pattern_matcher shape_padding triton.cudagraphs
torch._inductor.debug: DebugContext
torch._inductor.ir: ExternKernel FixedLayout MultiOutput NonOwningLayout
torch._inductor.lowering: fallbacks lowerings
torch._inductor.memory: prepare_planning_info
torch._inductor.scheduler: Scheduler
torch._inductor.utils: BoxedBool
torch._inductor.virtualized: NullHandler V.fake_mode V.graph
torch._ops: HigherOrderOperator OpOverload OpOverloadPacket OperatorBase
torch._prims.rng_prims: run_and_save_rng_state run_with_rng_state
torch._prims_common: make_contiguous_strides_for
torch._subclasses: FakeTensor FakeTensorMode
torch._subclasses.fake_tensor: FakeTensor
torch._subclasses.functional_tensor: FunctionalTensor
torch.autograd: Variable._execution_engine.queue_callback
    _disable_profiler_legacy _enable_profiler_legacy _enable_record_function
    _get_sequence_nr _profiler_enabled
torch.autograd.forward_ad: _current_level
torch.autograd.graph: _engine_run_backward
torch.autograd.profiler: _is_profiler_enabled
torch.cuda: _lazy_call
torch.cuda.memory: _set_allocator_settings _snapshot
torch.library: _impls _scoped_library
torch.nn: Module._call_impl Module._wrapped_call_impl
torch.nn.modules.module: _global_backward_hooks _global_backward_pre_hooks
    _global_forward_hooks _global_forward_pre_hooks
torch.nn.parallel: DistributedDataParallel._active_ddp_module
torch.nn.utils.stateless: _reparametrize_module
torch.overrides: _get_current_function_mode _get_current_function_mode_stack _pop_mode
    _pop_mode_temporarily _push_mode
torch.utils._mode_utils: no_dispatch
torch.utils._python_dispatch: TorchDispatchMode _disable_current_modes
    is_traceable_wrapper_subclass return_and_correct_aliasing
torch.utils._pytree: tree_flatten tree_leaves tree_map tree_map_only tree_unflatten
"""
CALLED = [
    f"{module}:{name}"
    for module, names in re.findall(r"^(\S+): (.*(?:\n .*)*)", _BY_MODULE, re.MULTILINE)
    for name in names.split()
]

# Read from an object, or asked for by ``getattr`` since only some releases have them.
ATTRIBUTES = {
    "tensors and storages": "_base _cdata _fix_weakref _has_symbolic_sizes_strides "
    "_indices _is_zerotensor _lazy_clone _post_accumulate_grad_hooks _values "
    "_swap_data_ptr_ _use_count "
    "_version",
    "modules": "_backward_hooks _backward_pre_hooks _buffers _call_impl "
    "_compiled_call_impl _forward_hooks _forward_pre_hooks _is_replica _modules "
    "_fsdp_wrapped_module _orig_mod _parameters _wrapped_call_impl",
    "ops": "_abstract_fn _destroy _dispatch_cache _op _op_dk "
    "_overloadname _overloadpacket _qualified_op_name _schema",
    "names of ops": "_cudnn_rnn _embedding_bag _enter_autocast _generator "
    "_efficientzerotensor _get_data_attr _index_put_impl _neg_view _trilinear "
    "_unsafe_view",
    "threads and frames": "_getframe _target",
    "transformers": "_active_collector _attn_implementation "
    "_gradient_checkpointing_func _is_packed_sequence",
    "autograd and fx nodes": "_erased _forward_cls _raw_saved_ _raw_saved_tensors "
    "_sequence_nr",
    "Dynamo": "_dynamo_source _dynamo_static_input_type _get_memo _torchdynamo_disable "
    "_torchdynamo_orig_callable",
    "the partitioner and Inductor": "_required_fw_nodes _sync_decision_cross_ranks "
    "_update_scheduler",
    "torch._C": "_accelerator_getAllocatorSettings _accelerator_setAllocatorSettings "
    "_cuda_getAllocatorBackend _storage_Use_Count _top_saved_tensors_default_hooks",
    "global settings": "_get_ _get_cudnn_allow_tf32 _get_cudnn_benchmark "
    "_get_cudnn_deterministic _get_cudnn_enabled _get_deterministic_algorithms "
    "_get_mkldnn_enabled _reduced_precision_reduction _set_ _set_cudnn_allow_tf32 "
    "_set_cudnn_benchmark _set_cudnn_deterministic _set_cudnn_enabled "
    "_set_mkldnn_enabled _get_fp32_precision_getter _set_fp32_precision_setter",
    "torch.cpu": "_is_{feature}_supported",
}


def missing() -> list[str]:
    """Return the names that this PyTorch lacks. Some have stand-ins on old releases."""

    def exists(target: str) -> bool:
        module, _, path = target.partition(":")
        try:
            functools.reduce(getattr, path.split("."), importlib.import_module(module))
        except (ImportError, AttributeError):
            return False
        return True

    return [each.replace(":", ".") for each in CALLED if not exists(each)]

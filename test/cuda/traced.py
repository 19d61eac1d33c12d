"""A step's forward and backward graphs for CUDA, traced and not run."""

import contextlib
from unittest import mock

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import partitioners
from torch._inductor import compile_fx, memory
from torch._inductor.debug import DebugContext
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V


def empty(*shape, dtype=torch.bfloat16, grad=True, device="cuda:0"):
    return torch.empty(shape, dtype=dtype, device=device, requires_grad=grad)


def on_the_gpu(model):
    """It takes a model from the meta device."""
    model.to_empty(device="cuda:0")
    getattr(model, "tie_weights", lambda: None)()
    return model


class _Stop(BaseException):
    pass


def partition(function, *args, inductor=False):
    """Return the forward and the backward, as aot_eager or Inductor would get them."""
    graphs = []

    def stop(*_):
        raise _Stop

    def keep(*args, **kwargs):
        graphs.extend(partitioners.min_cut_rematerialization_partition(*args, **kwargs))
        stop()

    def backend(module, inputs):
        plain = aot_autograd(
            fw_compiler=stop, partition_fn=keep, keep_inference_input_mutations=True
        )
        name = "min_cut_rematerialization_partition"
        with contextlib.suppress(_Stop), mock.patch.object(compile_fx, name, keep):
            (compile_fx.compile_fx if inductor else plain)(module, inputs)
        return torch.compiler.disable(stop)

    torch.compiler.reset()
    with contextlib.suppress(_Stop):
        torch.compile(function, backend=backend, fullgraph=True, dynamic=False)(*args)
    return graphs


def scheduled_peak(module):
    """Return Inductor's own estimate of a graph's peak, after its Triton scheduler."""
    values = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    fake_mode = next(v.fake_mode for v in values if isinstance(v, torch.Tensor))
    is_backward = any("tangents" in node.name for node in module.graph.nodes)
    view_to_reshape(module)
    with (
        torch.no_grad(),
        V.set_fake_mode(fake_mode),
        V.set_debug_handler(DebugContext()),
    ):
        compile_fx.fake_tensor_prop(module, values)
        compile_fx._recursive_post_grad_passes(module, is_inference=False)
        graph = GraphLowering(
            module, values, fake_mode.shape_env, is_backward=is_backward
        )
        with V.set_graph_handler(graph), V.set_real_inputs(values):
            graph.run(*values)
            graph.init_wrapper_code()
            graph._update_scheduler()
            plan = graph.scheduler
            ends = set(graph.graph_inputs), set(graph.get_output_names())
            return memory.prepare_planning_info(
                plan.nodes, plan.name_to_buf, plan.name_to_fused_node, *ends
            )[0]

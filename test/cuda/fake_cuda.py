"""Trace CUDA's forward and backward graphs on a CPU build of PyTorch 2.13.

Import this before torch. Make tensors under `mode`, on "cuda:0". Nothing is ever run,
so it shows what is planned and proves nothing about a GPU. It needs Linux and g++.
"""

import contextlib
import ctypes
import importlib.util
import subprocess
import sys
import tempfile
import types
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock


def _load_device() -> ctypes.CDLL:
    assert "torch" not in sys.modules, "import fake_cuda before torch"
    home = Path(importlib.util.find_spec("torch").origin).parent
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("device.cpp"), f"{folder}/device.so"
        flags = [f"-I{home}/include", f"-L{home}/lib", f"-Wl,-rpath,{home}/lib"]
        compiler = ["g++", "-std=c++20", "-shared", "-fPIC", source, "-o", library]
        subprocess.run([*compiler, *flags, "-lc10", "-ltorch_cpu"], check=True)
        return ctypes.CDLL(library)


_device = _load_device()

import torch  # noqa: E402
from torch._dynamo.backends.common import aot_autograd  # noqa: E402
from torch._functorch import partitioners  # noqa: E402
from torch._inductor import compile_fx, memory, scheduler  # noqa: E402
from torch._inductor.debug import DebugContext  # noqa: E402
from torch._inductor.fx_passes import joint_graph, pad_mm  # noqa: E402
from torch._inductor.fx_passes.post_grad import view_to_reshape  # noqa: E402
from torch._inductor.graph import GraphLowering  # noqa: E402
from torch._inductor.runtime.hints import DeviceProperties  # noqa: E402
from torch._inductor.virtualized import V  # noqa: E402
from torch._subclasses import FakeTensorMode  # noqa: E402


_A100 = types.SimpleNamespace(
    name="A100",
    gcnArchName="",
    major=8,
    minor=0,
    multi_processor_count=108,
    warp_size=32,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    total_memory=80 * 2**30,
)
torch.cuda.get_rng_state = lambda *_: torch.zeros(16, dtype=torch.uint8)
torch.cuda.current_device = lambda: 0
torch.cuda.get_device_properties = lambda *_: _A100
torch.cuda.get_device_capability = lambda *_: (8, 0)
DeviceProperties.create = classmethod(
    lambda cls, _: cls("cuda", 0, 108, 80, 8, 65536, 2048)
)
scheduler.has_triton = lambda: True
compile_fx.get_cuda_device_context = lambda module: contextlib.nullcontext()
torch._functorch.config.enable_autograd_cache = False
# Inductor's patterns are traced on real tensors, and hold for any device.
_trace_patterns = joint_graph.lazy_init
joint_graph.lazy_init = lambda *_: _trace_patterns(torch.device("cpu"))
# pad_mm would time both ways on the device. Here it notes the operands, and pads.
timed_for_padding: list[tuple[torch.Size, torch.Size]] = []
pad_mm.has_triton = lambda: True
pad_mm._should_pad = lambda _, left, right, *__: (
    not timed_for_padding.append((left.shape, right.shape))
)
# This pass makes real tensors on the device.
torch._inductor.config.joint_graph_constant_folding = False
torch._inductor.config.compile_threads = 1
mode = FakeTensorMode(allow_non_fake_inputs=True)


def use_attention(kernel: str) -> None:
    choice = ["auto", "math", "flash", "efficient", "cudnn"].index(kernel) - 1
    ctypes.c_int.in_dll(_device, "sdp_backend").value = choice


def empty(
    *shape: int,
    dtype: torch.dtype = torch.bfloat16,
    grad: bool = True,
    device: str = "cuda:0",
) -> torch.Tensor:
    with mode:
        return torch.empty(shape, dtype=dtype, device=device, requires_grad=grad)


def move(model: torch.nn.Module) -> torch.nn.Module:
    """Put a model from the meta device on the fake one."""
    moved = {}
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            with mode:
                fake = empty(*weight.shape, dtype=weight.dtype, grad=False)
                module._parameters[name] = moved.setdefault(
                    weight, torch.nn.Parameter(fake)
                )
        for name, buffer in module.named_buffers(recurse=False):
            module._buffers[name] = empty(*buffer.shape, dtype=buffer.dtype, grad=False)
    return model


class _Stop(BaseException):
    pass


def partition(
    function: Any, *args: Any, inductor: bool = False
) -> list[torch.fx.GraphModule]:
    """Return the forward and the backward, as aot_eager or Inductor would get them."""
    graphs: list[torch.fx.GraphModule] = []

    def stop(*_: Any) -> NoReturn:
        raise _Stop

    def keep(*args: Any, **kwargs: Any) -> NoReturn:
        graphs.extend(partitioners.min_cut_rematerialization_partition(*args, **kwargs))
        stop()

    def backend(module: torch.fx.GraphModule, inputs: list[Any]) -> Any:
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


def scheduled_peak(module: torch.fx.GraphModule) -> int:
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

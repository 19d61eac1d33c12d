"""Compiling the graph that Dynamo has traced of a block, to give eager's results."""

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx, Tensor
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.utils._pytree import tree_leaves

from .._graphs.policy.requests import Request
from .._model.blocks.plan_choice import TracedBlock
from .._model.blocks.refusals import CannotCompile
from .._state import Compiling, state
from .._step.traced import Plan, Traced
from .._ways.late_uses import Outputs, outputs_of
from .._ways.verdicts import EXCHANGES, WRITES
from . import traced_frame
from .further_plans import further_plan, plan_from
from .input_names import traced_inputs
from .library_matmuls import unfuse_matmuls, ungroup_experts
from .seam import torch_release
from .trace import Trace
from .traced_kernels import (
    is_a_function,
    is_a_launch,
    why_not_run_again,
    wraps_a_kernel,
)


# Eager's backward runs outside the forward's autocast, and a backward that fails to
# compile must do so while the call can still be eager. They came in 2.9 and 2.10.
_AOT_SETTINGS = {
    "backward_pass_autocast": "off",
    "force_non_lazy_backward_lowering": True,
}
# A larger graph, as from a loop over tokens, takes minutes to compile.
_MOST_NODES = 2000
_HALVES = "forward", "backward"
_DRAWS = re.compile("dropout|rand|bernoulli|normal_?$|uniform|multinomial")


def compile_block(
    backend: Callable[..., Any], module: fx.GraphModule, inputs: list[Any], name: str
) -> Callable[..., Any]:
    run = state.block.get()
    run.has_traced = True
    outputs = checked_outputs(module)
    ungroup_experts(module)
    if not run.was_taped and (
        why := why_not_run_again(module.graph, run.is_checkpointed)
    ):
        raise CannotCompile(why)
    if run.last_resort is not None:
        run.last_resort.confirm(module, inputs)
    unfuse_matmuls(module)
    trace = Trace(backend, module, inputs)
    first = Compiling(name, run.request(trace.traced_sizes()), traced_inputs())
    with as_eager_does():
        plan = plan_from(first, functools.partial(backend, module, inputs))

    if plan.footprint is None:  # 2.6 wraps a backend twice, and this is the outer call
        return plan.function
    if not plan.footprint.runs_alike_uncompiled and run.shares_its_generator:
        raise CannotCompile("it draws random numbers, and so may other threads")
    if run.last_resort is not None:
        run.last_resort.check(max(plan.footprint.peak(h, ()) for h in _HALVES))

    def compile(request: Request) -> Plan:
        with as_eager_does():
            return further_plan(trace, first, len(traced.requests), request)

    traced = Traced([plan], compile, run.trained_bytes, True, run.fuses)
    block = TracedBlock(traced, trace.module, outputs, trace.size_reader())
    return lambda *args: state.block.get().run(block, args)


def checked_outputs(module: fx.GraphModule, trusts_functions: bool = False) -> Outputs:
    """Raise ``CannotCompile`` unless compiling it is known to change no result."""
    if cause := _why_unlike_eager(module, trusts_functions):
        raise CannotCompile(cause)
    if (outputs := outputs_of(module.graph)) is None:
        raise CannotCompile("its outputs share memory, or are made from each other")
    return outputs


def set_rng_state(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """A compile sets the CPU's generator back, which repeats other threads' draws."""
    if state.block.get() is None:
        stock(*args, **kwargs)


def donated_buffers(stock: Callable[..., list[int]], *args: Any, **kwargs: Any) -> Any:
    """Donate no buffers in a block, since that would forbid ``retain_graph=True``."""
    return [] if state.block.get() else stock(*args, **kwargs)


@contextmanager
def as_eager_does() -> Iterator[None]:
    aot = torch._functorch.config
    settings = {name: to for name, to in _AOT_SETTINGS.items() if hasattr(aot, name)}
    with aot.patch(settings), torch._inductor.config.patch(fallback_random=True):
        yield


def _why_unlike_eager(module: fx.GraphModule, trusts_functions: bool) -> str:
    devices = traced_frame.devices_of(module)
    if not traced_frame.has_backward(module.graph):
        return "its graph has nothing to differentiate"
    if cause := traced_frame.why_pinned(
        devices, torch._inductor.config.triton.cudagraphs
    ):
        return cause
    graphs = [m.graph for m in module.modules() if isinstance(m, fx.GraphModule)]
    nodes = [each for graph in graphs for each in graph.nodes]
    if len(nodes) > _MOST_NODES:
        return f"its {len(nodes)} ops would take minutes to compile"
    if trusts_functions:
        nodes = [n for n in nodes if not is_a_function(n)]
    if cause := next(filter(None, map(_why_unlike_eager_at, nodes)), ""):
        return cause
    returned = tree_leaves(module.graph.find_nodes(op="output")[0].args)
    if len(graphs) > 1 and len(returned) > 1:
        return "its checkpoint hides how its outputs depend on each other"
    if torch_release() < (2, 9) and any(map(_has_an_unused_draw, graphs)):
        return "this PyTorch would drop a draw that is not used, and so move the others"
    return ""


def _has_an_unused_draw(graph: fx.Graph) -> bool:
    used: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node.op == "output" or node in used:
            used.update(node.all_input_nodes)
        elif _DRAWS.search(getattr(node.target, "__name__", str(node.target))):
            return True
    return False


def _is_complex(node: fx.Node) -> bool:
    example = node.meta.get("example_value")
    return isinstance(example, Tensor) and example.is_complex()


def _is_written_unseen(node: fx.Node) -> bool:
    """A write through ``data`` moves no version of the input, or replaces it."""
    example: Any = node.meta.get("example_value")
    return "set_" in node.name or bool(example._version)


def _why_unlike_eager_at(node: fx.Node) -> str:
    """An eager call shows some of these too, if there was room for one."""
    target, example = node.target, node.meta.get("example_value")
    if node.op == "placeholder":
        if "random_value" in str(target):
            return "it draws from Python's random module"
        is_written = (
            isinstance(example, Tensor)
            and not example.is_inference()
            and example._version
        )
        return WRITES if is_written else ""
    name = getattr(target, "__name__", "")
    if isinstance(target, torch._ops.HigherOrderOperator):
        # A custom Function's backward would be fixed as it was traced.
        is_a_kernel = is_a_launch(node) or wraps_a_kernel(node)
        if is_a_kernel or target is tag_activation_checkpoint:
            return ""
        return f"it calls {name}, whose backward is traced once"
    if name in ("batch_norm", "instance_norm"):
        return WRITES
    if name in ("_get_data_attr", "set_") and _is_written_unseen(node):
        return WRITES
    if name != "numpy_T" and "numpy_" in name + type(target).__name__:
        return "it uses NumPy, which Dynamo would replace by its own"
    if name.startswith("linalg_") and any(map(_is_complex, node.all_input_nodes)):
        return f"a trace of {name} loses the conjugates within it"
    if "c10d" in str(target) or "distributed" in (
        getattr(target, "__module__", "") or ""
    ):
        return EXCHANGES
    if name == "_enter_autocast" and torch_release() < (2, 9):
        return "this PyTorch would run its backward under the forward's autocast"
    return ""

"""Reading what the step must know of a graph that Dynamo has just traced."""

import hashlib
import inspect
from typing import Any

import torch
from torch import fx, nn, SymInt, Tensor
from torch.fx.experimental.symbolic_shapes import free_symbols

from .._core.size_guards import text_of
from .._step import meter


def digest_of(module: fx.GraphModule) -> str:
    """It is the same when the same code is traced again for the same sizes.

    Strides are left out. Once one has varied, Dynamo traces every call with a symbol
    for it, so a run would change its frame just when it is compiled for its share.
    """
    graphs = (each for each in module.modules() if isinstance(each, fx.GraphModule))
    facts = [(t.shape, t.dtype, t.device, t.requires_grad) for t in _tensors(module)]
    nodes = (node for each in graphs for node in each.graph.nodes)
    targets = [
        (node.op, node.target)
        for node in nodes
        if node.op != "placeholder"
        or not isinstance(node.meta.get("example_value"), SymInt)
    ]
    return hashlib.sha256(repr((targets, facts)).encode()).hexdigest()


def devices_of(module: fx.GraphModule) -> list[torch.device]:
    """Return the accelerators that it uses, or else the CPU."""
    devices = dict.fromkeys(tensor.device for tensor in _tensors(module))
    accelerators = [d for d in devices if d.type not in ("cpu", "meta")]
    return accelerators or [torch.device("cpu")]


def dynamic_sizes(module: fx.GraphModule) -> dict[Any, tuple[int, str]]:
    """Return each symbol's traced value, and the code by which a guard reads it."""
    shapes = [t.shape for t in _tensors(module) if t._has_symbolic_sizes_strides]
    in_shapes = set(free_symbols(shapes))
    sizes = {}
    for node in module.graph.find_nodes(op="placeholder"):
        size, argument = node.meta.get("example_value"), node.meta.get("grapharg")
        is_known = isinstance(size, SymInt) and size.node.hint is not None
        if is_known and argument and size.node.expr in in_shapes:
            sizes[size.node.expr] = int(size.node.hint), text_of(argument.source)
    return sizes


def like_modules() -> tuple[type | None, int]:
    """Return the running module's class, and how many like it its model has."""
    running = []
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is nn.Module._call_impl.__code__:
            running.append(_unwrapped(frame.f_locals["self"]))
        frame = frame.f_back
    if not running:
        return None, 1
    own, model = running[0], running[-1]
    alike = (
        each
        for each in model.modules()
        if type(each) is type(own) and _outline(each) == _outline(own)
    )
    return type(own), max(sum(1 for _ in alike), 1)


def why_pinned(devices: list[torch.device], is_replayed: bool) -> str:
    """Say why a graph may not be compiled again on what this process alone measured."""
    if len(devices) > 1:
        return f"it runs on several devices, and is measured only on {devices[0]}"
    if because := meter.why_unmeasured(devices[0]):
        return because
    if is_replayed and devices[0].type == "cuda":
        return "the allocator does not see CUDA graphs run"
    settings = {
        "_sync_decision_cross_ranks": torch._functorch.config,
        "unsafe_allow_optimization_of_collectives": torch._functorch.config,
        "enable_compiler_collectives": torch._dynamo.config,
        "reorder_for_compute_comm_overlap": torch._inductor.config,
    }
    for name, config in settings.items():
        if getattr(config, name, False):
            return f"{name} is set, and ranks that compile apart could hang"
    return ""


def _tensors(module: fx.GraphModule) -> list[Tensor]:
    values = (node.meta.get("example_value") for node in module.graph.nodes)
    return [value for value in values if isinstance(value, Tensor)]


def _unwrapped(module: nn.Module) -> nn.Module:
    return module._modules.get("_orig_mod") or module


def _outline(module: nn.Module) -> tuple[Any, ...]:
    """Containers of one class can hold quite different things."""
    is_trained = any(each.requires_grad for each in module.parameters())
    return is_trained, *module._modules

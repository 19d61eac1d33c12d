"""Reading what the step must know of a graph that Dynamo has just traced."""

import inspect
import os
from typing import Any

import torch
from torch import fx, nn, Tensor
from torch.utils._pytree import tree_leaves

from .._measure import meter


def has_backward(graph: fx.Graph) -> bool:
    def bases(nodes: list[fx.Node]) -> set[int]:
        values = tree_leaves([node.meta.get("example_value") for node in nodes])
        tensors = (t for t in values if isinstance(t, Tensor) and t.requires_grad)
        return {id(t if t._base is None else t._base) for t in tensors}

    outputs = graph.find_nodes(op="output")[0].all_input_nodes
    return bool(bases(outputs) - bases(graph.find_nodes(op="placeholder")))


def raise_if_strict(bug: Exception) -> None:
    """A bug of ours must not stop a user's compile, but it must fail the tests."""
    if os.environ.get("_TORCH_OVERLAY_STRICT"):
        raise bug


def devices_of(module: fx.GraphModule) -> list[torch.device]:
    """Return the accelerators that it uses, or else the CPU."""
    devices = dict.fromkeys(tensor.device for tensor in _tensors(module))
    accelerators = [d for d in devices if d.type not in ("cpu", "meta")]
    return accelerators or [torch.device("cpu")]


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
    """Return a key that tells modules apart by structure, and not by class alone."""
    is_trained = any(each.requires_grad for each in module.parameters())
    return is_trained, *module._modules

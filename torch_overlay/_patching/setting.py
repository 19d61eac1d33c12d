"""Reading from PyTorch's state what the core must be told."""

import torch
from torch._functorch import config

from .._core.costs.model import CostModel
from .._core.graph.joint import JointGraph
from .._core.rules.randomness import STATE_BYTES
from . import inductor
from .seam import torch_release
from .valuation import configured_estimator


def cost_model() -> CostModel:
    return CostModel(
        inductor=inductor.is_compiling(),
        estimator=configured_estimator(),
        threads=torch.get_num_threads(),
        frees_tangents=torch_release() >= (2, 13),
    )


def may_tile() -> bool:
    """Ranks that exchange their choices name nodes of the graph as it was traced."""
    return not getattr(config, "_sync_decision_cross_ranks", False)


def current_accelerators() -> list[torch.device]:
    """Return the current device of each kind that is in use. This starts none."""
    modules = {kind: getattr(torch, kind) for kind in STATE_BYTES if kind != "cpu"}
    return [
        torch.device(kind, module.current_device() if module.is_initialized() else 0)
        for kind, module in modules.items()
    ]


def replay_devices(joint: JointGraph) -> frozenset[torch.device]:
    """Return the devices whose generator can be saved and restored in this graph.

    PyTorch's ops for that reach only the current device, and CUDA graphs bar them.
    """
    devices = {torch.device("cpu")}
    if len(joint.limited_devices) == 1 and not inductor.uses_cuda_graphs():
        devices.update(current_accelerators())
    return frozenset(devices)

"""Reading from PyTorch's state what a plan depends on."""

from collections.abc import Callable

import torch
from torch import fx
from torch._functorch import config, partitioners
from torch._inductor import config as inductor_config
from torch._inductor.virtualized import NullHandler, V

from ..costs.model import CostModel
from ..graph.joint import JointGraph
from ..rules.replay import STATE_BYTES


def is_inductor_compiling() -> bool:
    # The partitioner is not told who called it, but only Inductor sets this.
    return not isinstance(V.fake_mode, NullHandler)


def uses_cuda_graphs() -> bool:
    return is_inductor_compiling() and inductor_config.triton.cudagraphs


def configured_estimator() -> Callable[[fx.Node], float] | None:
    """Return the estimator that the user chose, or None for the count of FLOPs."""
    counts_flops = config.activation_memory_budget_runtime_estimator == "flops"
    return None if counts_flops else partitioners.estimate_runtime


def cost_model() -> CostModel:
    return CostModel(
        inductor=is_inductor_compiling(),
        estimator=configured_estimator(),
        threads=torch.get_num_threads(),
        frees_tangents=tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 13),
    )


def ranks_exchange_plans() -> bool:
    return getattr(config, "_sync_decision_cross_ranks", False)  # from 2.9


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
    if len(joint.limited_devices) == 1 and not uses_cuda_graphs():
        devices.update(current_accelerators())
    return frozenset(devices)

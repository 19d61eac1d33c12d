"""The cost model: all that the core is told about the device and the compiler."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import fx

from ..graph.joint import JointGraph
from ..graph.nodes import tensors_of
from ..graph.ops import op_name
from ..graph.sizes import Sizes
from .call import Call, call_of
from .cpu_scratch import cpu_scratch
from .flops import flops_of, has_flop_formula, is_custom
from .fusion import is_generated
from .gpu_scratch import gpu_scratch
from .timing import Fused, time_of


# The caching allocator rounds each request up to a multiple of this.
_GPU_BLOCK_BYTES = 512


@dataclass(frozen=True)
class CostModel:
    inductor: bool = False
    # The user's own value for running an op again. Without one, FLOPs are counted.
    estimator: Callable[[fx.Node], float] | None = None
    threads: int = 1  # each has buffers of its own in some CPU kernels
    cpu_stands_for_gpu: bool = False
    # Whether autograd lets go of a tangent when the backward has read it.
    frees_tangents: bool = False

    def rerun_cost(self, node: fx.Node, sizes: Sizes) -> float:
        """Return the cost of a costly op, and 0 for a cheap one."""
        if self.estimator is None or op_name(node).startswith("higher_order::"):
            return flops_of(node, sizes)
        return self.estimator(node) if has_flop_formula(node) or is_custom(node) else 0

    def rerun_time(self, node: fx.Node, cost: float, sizes: Sizes, fused: Fused) -> int:
        flops = int(cost) if self.estimator is None else flops_of(node, sizes)
        return time_of(node, flops, sizes, fused, self._runs_on_gpu(node))

    def scratch_bytes(self, node: fx.Node, sizes: Sizes) -> int:
        """Return what an op holds while it runs, beyond its operands and results."""
        results = tensors_of(node)
        if not results or (self.inductor and is_generated(node)):
            return 0
        return self.kernel_scratch(call_of(node, sizes), results[0].device)

    def kernel_scratch(self, call: Call, device: torch.device) -> int:
        return (
            gpu_scratch(call)
            if self.is_gpu(device)
            else cpu_scratch(call, self.threads)
        )

    def allocates(self, op: object) -> bool:
        """Say whether the results of this op take the memory that their sizes say."""
        return True

    def allocated(self, size: int, device: torch.device) -> int:
        """Return the bytes that the allocator counts for a request."""
        return size + -size % _GPU_BLOCK_BYTES if self.is_gpu(device) else size

    def lets_go_of_tangents(self, joint: JointGraph) -> bool:
        """A caller may hold the gradient that it passed in, but not for a loss."""
        has_loss = any(t.dim() == 0 for n in joint.tangents for t in tensors_of(n))
        return self.frees_tangents and has_loss

    def is_gpu(self, device: torch.device) -> bool:
        return self.cpu_stands_for_gpu or device.type != "cpu"

    def _runs_on_gpu(self, node: fx.Node) -> bool:
        return any(self.is_gpu(each.device) for each in tensors_of(node))

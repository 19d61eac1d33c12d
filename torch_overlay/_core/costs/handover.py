"""What autograd allocates when it takes over the gradients of a graph's inputs."""

from collections import Counter

import torch

from ..graph.joint import JointGraph
from ..graph.nodes import base_of
from ..graph.sizes import is_dense


def handover_bytes(joint: JointGraph) -> Counter[torch.device]:
    """A leaf keeps a gradient as it is only if it is laid out like the leaf.

    Otherwise it is copied. The original is then freed, unless it is smaller than its
    copy or another gradient lies in the same storage.
    """
    sizes = joint.sizes
    pairs = [(leaf, g) for leaf, g in zip(joint.inputs, joint.gradients) if g]
    sharers = Counter(base_of(gradient) for _, gradient in pairs)
    lasting: Counter[torch.device] = Counter()
    passing: Counter[torch.device] = Counter()
    seen = set()
    for leaf, gradient in pairs:
        wanted, value = leaf.meta["val"], gradient.meta["val"]
        if not isinstance(wanted, torch.Tensor) or not isinstance(value, torch.Tensor):
            continue
        shape, strides = sizes.shape(value), sizes.strides(value)
        size, base = sizes.dense_bytes(value), base_of(gradient)
        differs = any(
            length > 1 and stride != other
            for length, stride, other in zip(shape, strides, sizes.strides(wanted))
        )
        is_shared = gradient in seen or base in joint.tangents
        if is_shared or not is_dense(shape, strides) or (differs and sharers[base] > 1):
            lasting[value.device] += size
        elif differs:
            passing[value.device] = max(passing[value.device], size)
        seen.add(gradient)
    return lasting + passing

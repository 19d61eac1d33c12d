"""What autograd allocates when it takes over the gradients of a graph's inputs."""

from collections import Counter
from itertools import zip_longest

import torch
from torch._prims_common import make_contiguous_strides_for

from ..graph.joint import JointGraph
from ..graph.nodes import base_of
from ..graph.sizes import is_dense


def handover_bytes(joint: JointGraph) -> Counter[torch.device]:
    """A leaf keeps a gradient as it is only if it is laid out like the leaf.

    Otherwise it is copied. The original is then freed, unless it is smaller than its
    copy or another gradient lies in the same storage. A leaf that cannot be told is
    taken to be contiguous.
    """
    sizes = joint.sizes
    sharers = Counter(map(base_of, joint.gradients))
    lasting: Counter[torch.device] = Counter()
    passing: Counter[torch.device] = Counter()
    seen = set()
    for leaf, gradient in zip_longest(joint.gradient_of, joint.gradients):
        if not isinstance(value := gradient.meta["val"], torch.Tensor):
            continue
        shape, strides = sizes.shape(value), sizes.strides(value)
        wanted = (
            sizes.strides(leaf.meta["val"])
            if leaf
            else make_contiguous_strides_for(shape)
        )
        size, base = sizes.dense_bytes(value), base_of(gradient)
        differs = any(
            length > 1 and stride != other
            for length, stride, other in zip(shape, strides, wanted)
        )
        is_shared = gradient in seen or base in joint.tangents
        if is_shared or not is_dense(shape, strides) or (differs and sharers[base] > 1):
            lasting[value.device] += size
        elif differs:
            passing[value.device] = max(passing[value.device], size)
        seen.add(gradient)
    return lasting + passing

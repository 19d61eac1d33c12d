"""Ordering an early addition to a gradient with the stream of its accumulation node.

The node keeps the stream on which it was made: a side stream, if DDP was built under
one. Autograd runs the node's hooks there, DDP's among them, and makes that stream wait
only for a gradient that is defined. One that was added early is not.
"""

from typing import Any

import torch
from torch import Tensor

from .._runtime.callbacks import untraced


_WAIT = "torch_overlay: waits for the default stream"


def is_on_the_default_stream(tensor: Tensor) -> bool:
    """Only autograd can order additions that come from several streams."""
    if not tensor.is_cuda:
        return tensor.is_cpu
    device = tensor.device
    return torch.cuda.current_stream(device) == torch.cuda.default_stream(device)


def wait_for_the_default_stream(receiver: Any) -> None:
    """Have the node's next run begin by waiting, in a prehook that removes itself."""
    if receiver.variable.is_cuda and _WAIT not in receiver.metadata:
        hook = untraced(_wait, receiver.variable, receiver.metadata)
        receiver.metadata[_WAIT] = receiver.register_prehook(hook)


def own_prehooks(receiver: Any) -> int:
    return int(_WAIT in receiver.metadata)


def _wait(leaf: Tensor, metadata: dict[str, Any], gradients: Any) -> None:
    metadata.pop(_WAIT).remove()
    own = torch.cuda.current_stream(leaf.device)
    default = torch.cuda.default_stream(leaf.device)
    if own != default:
        own.wait_stream(default)
        # DDP may swap it for a view of a bucket, and so free it while it is read.
        if leaf.grad is not None and not leaf.grad.is_sparse:
            leaf.grad.record_stream(own)

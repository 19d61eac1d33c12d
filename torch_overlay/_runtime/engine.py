"""What autograd's engine is doing in this thread, and the nodes that it will run."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def retains_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def node_behind(outputs: Sequence[Any], earliest: int) -> Any:
    """An output that is a view has nodes of its own in front of the graph's."""
    pending = [each.grad_fn for each in outputs if isinstance(each, Tensor)]
    for node in pending:
        if node is None or node._sequence_nr() < earliest:
            continue
        if hasattr(getattr(node, "_forward_cls", None), "metadata"):
            return node
        pending += (earlier for earlier, _ in node.next_functions)
    return None

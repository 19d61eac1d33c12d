"""Making the backward see the forward's random draws.

A random op that the backward needs is either cut off by saving a result, or run again
from the generator's saved state, whichever keeps fewer bytes.
"""

import torch
from torch import fx
from torch._functorch import partitioners
from torch.utils.checkpoint import CheckpointPolicy

from ..graph.joint import JointGraph
from ..graph.nodes import (
    argument,
    is_checkpointed,
    op_name,
    results_of,
    subgraphs_of,
    tensors_of,
)


# The bytes of the default generator's state, where PyTorch can save and restore it.
_STATE_BYTES = {"cpu": 5056, "cuda": 16, "xpu": 16}


def _is_tagged(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def is_random(node: fx.Node) -> bool:
    if _is_tagged(node):
        # Attention carries the tag even when it has no dropout.
        is_builtin = op_name(node).startswith("aten::")
        return not (is_builtin and argument(node, "dropout_p") == 0)
    if not isinstance(node.target, torch._ops.HigherOrderOperator):
        return False
    wrapped = (getattr(each, "tags", ()) for each in node.args)
    return any(torch.Tag.nondeterministic_seeded in tags for tags in wrapped) or any(
        is_random(inner) for graph in subgraphs_of(node) for inner in graph.nodes
    )


def state_bytes(node: fx.Node) -> int | None:
    """Return the size of the state that repeats this op's draws, if there is one."""
    # A custom op may have a generator of its own, and Inductor's seeds are prims.
    if (
        not op_name(node).startswith("aten::")
        or argument(node, "generator") is not None
    ):
        return None
    return _STATE_BYTES.get(tensors_of(node)[0].device.type)


def _smallest_record(node: fx.Node, joint: JointGraph) -> list[fx.Node]:
    """Return the op's results, or a smaller tensor, such as a mask, made from them."""
    best = results_of(node)
    while len(node.users) == 1:
        (user,) = node.users
        is_tensor = isinstance(user.meta.get("val"), torch.Tensor)
        if not is_tensor or not joint.in_forward(user):
            break
        if joint.sizes.total_bytes([user]) < joint.sizes.total_bytes(best):
            best = [user]
        if len(user.all_input_nodes) > 1:
            break
        node = user
    return best


def cheapest_record(
    node: fx.Node, joint: JointGraph
) -> tuple[list[fx.Node] | None, int]:
    """Return what to save for a random op, or None to replay it, and the bytes kept."""
    record = _smallest_record(node, joint)
    state, size = state_bytes(node), joint.sizes.total_bytes(record)
    # An op that only the backward reads has no forward run to take a state from.
    can_replay = state is not None and joint.in_forward(node)
    if state and can_replay and (is_checkpointed(node) or state < size):
        return None, state
    return record, size


def replay_repeated_draws(
    joint: fx.GraphModule,
    forward: fx.GraphModule,
    backward: fx.GraphModule,
    in_backward: set[fx.Node],
    symbols: int,
) -> int:
    """Give each random op that is in both graphs the forward's generator state.

    Returns the bytes of those states.
    """
    tagged = [node for node in joint.graph.nodes if _is_tagged(node)]
    if not any(map(is_random, tagged)):
        return 0
    # Under fallback_random, a graph also holds random ops that nothing reads.
    names = {node.name for node in forward.graph.nodes if _is_tagged(node)}
    repeated = [
        n for n in tagged if n in in_backward and n.name in names and is_random(n)
    ]
    # PyTorch replays the ops that carry a checkpoint's mark. Ours and the user's go
    # in one call, and the marks are cleared so that its own later call does nothing.
    for node in tagged:
        node.meta.pop("recompute", None)
    for node in repeated:
        node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
    if repeated:
        partitioners.functionalize_rng_ops(joint, forward, backward, symbols)
    for node in repeated:
        del node.meta["recompute"]
    return sum(state_bytes(node) or 0 for node in repeated)

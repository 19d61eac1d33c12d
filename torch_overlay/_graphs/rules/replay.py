"""Making the backward see the forward's random draws.

A random op that the backward needs is either cut off by saving a result, or run again
from the generator's saved state, whichever keeps fewer bytes.
"""

import operator
from collections.abc import Set
from typing import Any

import torch
from torch import fx
from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state

from ..graph.halves import Halves
from ..graph.joint import JointGraph
from ..graph.nodes import is_checkpointed, tensors_of
from ..graph.ops import argument, op_name
from .draws import is_random, is_seeded, smallest_record


# The bytes of the default generator's state, where PyTorch can save and restore it.
STATE_BYTES = {"cpu": 5056, "cuda": 16, "xpu": 16}
STATE_MARK = "is_generator_state"


def _can_replay(node: fx.Node) -> bool:
    # A custom op may have a generator of its own, and Inductor's seeds are prims.
    is_builtin = op_name(node).startswith("aten::") and is_seeded(node)
    return is_builtin and argument(node, "generator") is None


def _device_of(node: fx.Node) -> torch.device:
    return tensors_of(node)[0].device


def cheapest_record(
    node: fx.Node, joint: JointGraph, replay_devices: Set[torch.device]
) -> tuple[list[fx.Node] | None, int]:
    """Return what to save for a random op, or None to replay it, and the bytes kept."""
    record = smallest_record(node, joint.in_forward, joint.sizes.total_bytes)
    size = joint.sizes.total_bytes(record)
    # An op that only the backward reads has no forward run to take a state from.
    if (
        _can_replay(node)
        and joint.in_forward(node)
        and _device_of(node) in replay_devices
    ):
        state = STATE_BYTES[_device_of(node).type]
        if is_checkpointed(node) or state < size:
            return None, state
    return record, size


def replay_repeated_draws(halves: Halves) -> None:
    """Give each random op that is in both halves the forward's generator state.

    The state is the default generator's, at the moment of the draw. PyTorch's own
    replay gives CUDA private generators, which an eager checkpoint around the graph
    cannot restore, and which ``manual_seed`` does not reach.
    """
    forward, backward = halves.forward.graph, halves.backward.graph
    draws = {n.name: n for n in forward.nodes if is_seeded(n) and is_random(n)}
    for repeat in [node for node in backward.nodes if is_seeded(node)]:
        if (draw := draws.get(repeat.name)) is None:
            continue
        state = _record_state(forward, draw)
        operands: Any = halves.save(state), repeat.target, *repeat.args
        with backward.inserting_before(repeat):
            replay = backward.call_function(run_with_rng_state, operands, repeat.kwargs)
        _replace(repeat, replay)


def _record_state(graph: fx.Graph, draw: fx.Node) -> fx.Node:
    with tensors_of(draw)[0].fake_mode:  # type: ignore[attr-defined]
        size = STATE_BYTES[_device_of(draw).type]
        value = torch.empty(size, dtype=torch.uint8, device="cpu")
    with graph.inserting_before(draw):
        operands: Any = draw.target, *draw.args
        both = graph.call_function(run_and_save_rng_state, operands, draw.kwargs)
        name = f"{draw.name}_state"
        state = graph.create_node(
            "call_function", operator.getitem, (both, 0), name=name
        )
        result = graph.call_function(operator.getitem, (both, 1))
    both.meta["val"] = value, draw.meta["val"]
    state.meta.update({"val": value, STATE_MARK: True})
    _replace(draw, result)
    return state


def _replace(old: fx.Node, new: fx.Node) -> None:
    new.meta = dict(old.meta)
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def clear_checkpoint_marks(graph: fx.Graph) -> None:
    """Remove the marks, so that PyTorch does not replay the same ops a second time."""
    for node in filter(is_seeded, graph.nodes):
        node.meta.pop("recompute", None)

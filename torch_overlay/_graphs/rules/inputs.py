"""Keeping the backward from rereading an input that may have changed.

The partitioner treats inputs as free to save. Recomputing from one that has since been
updated gives a wrong gradient, or fails autograd's version check.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import fx, Tensor

from ..graph.halves import Halves
from ..graph.joint import JointGraph
from ..graph.nodes import base_of, is_checkpointed, is_view, was_traced_in_backward
from ..graph.ops import op_name
from ..graph.sizes import is_dense


# Running statistics, biases and scales are below this; weights and batches are not.
_LARGEST_COPIED_BYTES = 64 * 1024
_COPYING_OPS = (
    "aten::clone",
    "aten::copy",
    "aten::_to_copy",
    "prims::convert_element_type",
)
_COPYING_CALLS = ("clone", "copy_", "to", "tensor", "new_tensor")


class GuardedInputs(NamedTuple):
    """The inputs that the backward may read only because of a plan."""

    copied: list[fx.Node]  # the backward gets their values as the forward saw them
    exposed: list[fx.Node]  # too large for that


def guarded_inputs(joint: JointGraph) -> GuardedInputs:
    overwritten, guarded = _overwritten(joint), GuardedInputs([], [])
    read_anyway = _read_by_eager_backward(joint)
    for node in joint.inputs:
        value = node.meta.get("val")
        if node in overwritten:
            guarded.copied.append(node)
        elif node in read_anyway or not isinstance(value, Tensor):
            continue
        elif not _is_python_number(node):
            is_cheap = _can_copy_cheaply(node, joint)
            (guarded.copied if is_cheap else guarded.exposed).append(node)
    return guarded


def _overwritten(joint: JointGraph) -> set[fx.Node]:
    """Return the inputs that the forward itself updates in place."""
    updates = _updates(joint.graph)
    overwritten = {update.all_input_nodes[0] for update in updates}
    # Other updates are made after the graph has run, from its outputs.
    outputs = joint.graph.find_nodes(op="output")[0].meta.get("desc")
    if outputs is None:
        overwritten.update(filter(_is_cloned_for_update, joint.inputs))
    else:
        updated = [o.mutated_input for o in outputs if hasattr(o, "mutated_input")]
        overwritten.update(n for n in joint.inputs if n.meta.get("desc") in updated)
    # The backward needs the input itself in order to update it.
    return overwritten - {u.args[0] for u in updates if was_traced_in_backward(u)}


def _updates(graph: fx.Graph) -> list[fx.Node]:
    return graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)


def _is_cloned_for_update(node: fx.Node) -> bool:
    """Say whether the forward updates this input. From 2.9 the graph records it."""
    return [op_name(user) for user in node.users] == ["aten::clone"]


def _read_by_eager_backward(joint: JointGraph) -> set[fx.Node]:
    return {
        base_of(source)
        for node in joint.graph.nodes
        if was_traced_in_backward(node)
        or node in joint.after_tangent
        or is_checkpointed(node)
        if node.op == "call_function" and _reads_values(node)
        for source in node.all_input_nodes
    }


def _reads_values(node: fx.Node) -> bool:
    is_update = op_name(node) == "aten::copy_"
    return is_update or not (is_view(node) or op_name(node).startswith("aten::sym_"))


def _is_python_number(node: fx.Node) -> bool:
    """Dynamo passes a float as a new tensor, which nobody else can reach."""
    value = node.meta["val"]
    is_double = value.dim() == 0 and value.dtype == torch.float64
    return is_double and getattr(value, "item_memo", None) is not None


def _can_copy_cheaply(node: fx.Node, joint: JointGraph) -> bool:
    value = node.meta["val"]
    if value.layout != torch.strided:
        return False
    shape, strides = joint.sizes.shape(value), joint.sizes.strides(value)
    # A copy must keep the layout, since the backward may take views of it.
    return (
        joint.sizes.dense_bytes(value) <= _LARGEST_COPIED_BYTES
        and is_dense(shape, strides)
        and not any(op_name(user) == "aten::as_strided" for user in _views_of(node))
    )


def _views_of(node: fx.Node) -> list[fx.Node]:
    views = [node]
    for view in views:
        views += (u for u in view.users if is_view(u) and u.all_input_nodes[0] is view)
    return views


def users_snapshots(graph: fx.Graph) -> list[fx.Node]:
    """Return the copies that the user made of tensors which outlive the forward."""
    outputs = {base_of(n) for n in graph.find_nodes(op="output")[0].all_input_nodes}
    snapshots = []
    for node in graph.nodes:
        if op_name(node) not in _COPYING_OPS or was_traced_in_backward(node):
            continue
        source = node.args[op_name(node) == "aten::copy"]
        if not isinstance(source, fx.Node) or is_checkpointed(node):
            continue
        # Reshaping and dropout clone too, so the call in the user's code decides.
        _, call = (node.meta.get("source_fn_stack") or [(None, None)])[-1]
        is_written = getattr(call, "__name__", call) in _COPYING_CALLS
        before, after = source.meta["val"], node.meta["val"]
        is_cast = (before.dtype, before.device) != (after.dtype, after.device)
        base = base_of(source)
        if is_written and not is_cast and (base.op == "placeholder" or base in outputs):
            snapshots.append(node)
    return snapshots


def keep_snapshots(stock: Callable[[fx.Graph], None], graph: fx.Graph) -> None:
    """Hide the user's clones from the pass that would read their sources instead."""
    inputs = graph.find_nodes(op="placeholder")
    is_joint = any("tangents" in node.name for node in inputs)
    targets = {node: node.target for node in users_snapshots(graph)} if is_joint else {}
    try:
        for node in targets:
            node.target = keep_snapshots  # anything that the pass does not know
        stock(graph)
    finally:
        for node, target in targets.items():
            node.target = target


def without_views_of(copied: Iterable[fx.Node], saved: list[fx.Node]) -> list[fx.Node]:
    """A saved view of an input would change with it, so the input takes its place."""
    sources = set(copied)
    return list(
        dict.fromkeys(base_of(n) if base_of(n) in sources else n for n in saved)
    )


def save_copies(halves: Halves, copied: Iterable[fx.Node]) -> None:
    """Give the backward a copy in place of each of these inputs that it reads."""
    _drop_repeated_updates(halves.backward.graph)
    graph, names = halves.forward.graph, {node.name for node in copied}
    read = {n.name: n for n in halves.backward.graph.find_nodes(op="placeholder")}
    order = {node: position for position, node in enumerate(graph.nodes)}
    for source in halves.saved():
        if source.name in names and read[source.name].users:
            with graph.inserting_before(min(source.users, key=order.__getitem__)):
                clone, name = torch.ops.aten.clone.default, f"copy_of_{len(order)}"
                copy = graph.create_node("call_function", clone, (source,), name=name)
            order[copy] = len(order)
            value = source.meta["val"]
            with value.fake_mode:
                copy.meta["val"] = value.detach().clone()
            halves.save_instead(source, copy)


def _drop_repeated_updates(backward: fx.Graph) -> None:
    """Before 2.9, the backward repeats the forward's updates if it can."""
    updates = _updates(backward)
    repeated = [u for u in updates if not u.users and not was_traced_in_backward(u)]
    for update in repeated:
        backward.erase_node(update)
    if repeated:
        backward.eliminate_dead_code()

"""Keeping the old value of an input that the forward overwrites.

The partitioner treats inputs as free to save. Recomputing from one that has since been
updated in place gives a wrong gradient, or fails autograd's version check.
"""

import torch
from torch import fx

from ..graph.joint import JointGraph
from ..graph.nodes import base_of, op_name, was_traced_in_backward


def overwritten_inputs(joint: JointGraph) -> list[fx.Node]:
    graph, inputs = joint.graph, joint.inputs
    copies = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    # The backward needs the input itself in order to update it.
    excluded = {copy.args[0] for copy in copies if was_traced_in_backward(copy)}
    overwritten = {copy.args[0] for copy in copies}
    # Other updates are made after the graph has run, from its outputs.
    outputs = graph.find_nodes(op="output")[0].meta.get("desc")
    if outputs is None:
        overwritten.update(filter(_is_cloned_for_update, inputs))
    else:
        updated = [o.mutated_input for o in outputs if hasattr(o, "mutated_input")]
        overwritten.update(node for node in inputs if node.meta.get("desc") in updated)
    return [node for node in inputs if node in overwritten and node not in excluded]


def _is_cloned_for_update(node: fx.Node) -> bool:
    """In releases that do not describe outputs, this clone is the only sign."""
    return [op_name(user) for user in node.users] == ["aten::clone"]


def save_old_values(
    joint: JointGraph, overwritten: list[fx.Node], saved: list[fx.Node]
) -> None:
    """Make ``saved`` hold a copy of each overwritten input that recomputation reads."""
    if not overwritten:
        return
    # A saved view of such an input would change with it, so it is rebuilt instead.
    saved[:] = [
        n for n in saved if n.op == "placeholder" or base_of(n) not in overwritten
    ]
    graph, in_backward = joint.graph, joint.backward_nodes(saved)
    first_op = next(node for node in graph.nodes if node.op != "placeholder")
    for source in overwritten:
        readers = [
            user
            for user in source.users
            if user in in_backward
            and joint.in_forward(user)
            and not op_name(user).startswith(("aten::copy_", "aten::sym_"))
        ]
        if source not in saved and source in in_backward:
            saved.append(source)
        if not readers:
            continue
        with graph.inserting_before(first_op):
            copy = graph.call_function(torch.ops.aten.clone.default, (source,))
        value = source.meta["val"]
        with value.fake_mode:
            copy.meta["val"] = value.detach().clone()
        for reader in readers:
            reader.replace_input_with(source, copy)
        saved.append(copy)


def drop_repeated_updates(backward: fx.GraphModule) -> None:
    """Older releases repeat the forward's updates in the backward, if it can."""
    graph = backward.graph
    copies = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    repeated = [c for c in copies if not c.users and not was_traced_in_backward(c)]
    for copy in repeated:
        graph.erase_node(copy)
    if repeated:
        graph.eliminate_dead_code()
        backward.recompile()

"""What a plan must keep whatever its budget: random draws and forced saves."""

from collections.abc import Container, Iterable, Set
from dataclasses import dataclass, field

import torch
from torch import fx
from torch._functorch import config
from torch.utils.checkpoint import CheckpointPolicy

from ..graph.joint import JointGraph
from ..graph.nodes import is_checkpointed, is_view, was_traced_in_backward
from ..graph.ops import argument, op_name, results_of
from .draws import is_random
from .inputs import guarded_inputs, GuardedInputs, users_snapshots
from .replay import cheapest_record


_COLLECTIVE_NAMESPACES = ("_c10d_functional", "c10d")
_GROUP_PARAMETERS = ("group_name", "process_group")


@dataclass
class Constraints:
    inputs: GuardedInputs
    # Each op that may not run again, and the nodes whose saving cuts it off.
    records: dict[fx.Node, list[fx.Node]] = field(default_factory=dict)
    # Each random op, and the bytes of its record or of its generator's state.
    random_bytes: dict[fx.Node, int] = field(default_factory=dict)

    def added_to(self, saved: Iterable[fx.Node], joint: JointGraph) -> list[fx.Node]:
        """Return ``saved``, followed by whatever it lacks."""
        complete = dict.fromkeys(saved)
        needed = joint.backward_nodes(complete)
        for op, record in self.records.items():
            if op in needed:
                complete.update(dict.fromkeys(record))
        complete.update(dict.fromkeys(n for n in joint.inputs if n in needed))
        return list(complete)


def find_constraints(
    joint: JointGraph,
    forced_saves: bool,
    replay_devices: Set[torch.device] = frozenset([torch.device("cpu")]),
    never_rerun: Container[fx.Node] = (),
) -> Constraints:
    """A draw is replayed only on ``replay_devices``. Elsewhere its result is saved."""
    constraints = Constraints(guarded_inputs(joint))
    snapshots = set(users_snapshots(joint.graph))
    reachable = joint.backward_nodes(())
    for node in joint.graph.nodes:
        if node.op != "call_function" or node not in reachable:
            continue
        if not joint.in_forward(node) and (
            was_traced_in_backward(node) or node in joint.after_tangent
        ):
            continue
        if (
            node in snapshots
            or node in never_rerun
            or (forced_saves and _is_forced(node))
        ):
            constraints.records[node] = results_of(node)
        elif is_random(node):
            record, size = cheapest_record(node, joint, replay_devices)
            constraints.random_bytes[node] = size
            if record is not None:
                constraints.records[node] = record
    return constraints


def _is_forced(node: fx.Node) -> bool:
    if is_checkpointed(node):
        return False
    if node.meta.get("recompute") == CheckpointPolicy.MUST_SAVE:
        # A view costs nothing to rebuild, and PyTorch ignores the mark on one too.
        return not op_name(node).startswith("aten::") or not is_view(node)
    if _is_collective(node):  # the setting came in 2.8
        return not getattr(config, "unsafe_allow_optimization_of_collectives", False)
    return op_name(node) == "higher_order::with_effects"


def _is_collective(node: fx.Node) -> bool:
    """PyTorch marks only those of one namespace, and before 2.8 none."""
    names_a_group = any(argument(node, name) is not None for name in _GROUP_PARAMETERS)
    return names_a_group or op_name(node).startswith(_COLLECTIVE_NAMESPACES)

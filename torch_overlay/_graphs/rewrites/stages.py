"""Dividing a block at the ops that mix rows, so that all between them runs in tiles.

Once an MLP is tiled, a block's floor is the many tensors of the stream's width, such as
the fp32 copies around each adapter. Only those that attention reads need be whole.
"""

from collections.abc import Iterator

from torch import fx

from ..graph.nodes import tangent_dependents
from ..graph.ops import op_name, results_of
from .editor import CannotTile, Editor
from .layouts import MATMULS
from .scope import Scope


def ends_by_stage(editor: Editor, scope: Scope) -> Iterator[list[fx.Node]]:
    """Yield the ends of each loop: the backward's in order, and then the forward's."""
    nodes, dependent = list(editor.graph.nodes), tangent_dependents(editor.graph)
    stages: dict[fx.Node, tuple[bool, int]] = {}
    barriers = 0
    for node in nodes:
        barriers += node in scope.refusals
        stages[node] = node in dependent, barriers
    members = {*scope.wide, *scope.ends}
    shape, own = str(scope.seed.meta["val"].shape), stages[scope.seed]
    matmuls = [node for node in nodes if node in members and op_name(node) in MATMULS]
    alike = (n for n in matmuls if str(n.meta["val"].shape) == shape)
    if any(stages[node] != own for node in alike if editor.in_forward(node)):
        raise CannotTile("each of its layers would run all the earlier ones again")

    def needs_it_whole(user: fx.Node, node: fx.Node) -> bool:
        if user.op == "output":
            return True
        is_inside = members.issuperset(results_of(user))
        if node in dependent:
            return not is_inside or stages[user] != stages[node]
        return not is_inside and editor.in_forward(user)

    ends = [
        node
        for node in nodes
        if node in members and (node in dependent or editor.in_forward(node))
        if node in scope.ends or any(needs_it_whole(user, node) for user in node.users)
    ]
    backward = sorted({stages[node] for node in matmuls if node in dependent})
    forward = {stages[node] for node in matmuls if editor.in_forward(node)}
    for stage in (*backward, *sorted(forward, reverse=True)):
        # An earlier stage's gradients are given, where the forward's are made again.
        for node in dependent & scope.wide.keys():
            if stages[node] < stage:
                del scope.wide[node]
        yield [node for node in ends if stages[node] == stage]

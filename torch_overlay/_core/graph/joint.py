"""The forward and the backward in one graph, as the partitioner holds them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import fx

from .nodes import tangent_dependents
from .sizes import Sizes


@dataclass(frozen=True)
class JointGraph:
    graph: fx.Graph
    node_info: Any  # the partitioner's NodeInfo
    sizes: Sizes = field(default_factory=Sizes)

    @property
    def inputs(self) -> list[fx.Node]:
        return self.node_info.inputs

    @cached_property
    def after_tangent(self) -> set[fx.Node]:
        return tangent_dependents(self.graph)

    def in_forward(self, node: fx.Node) -> bool:
        return self.node_info.is_required_fw(node)

    def backward_nodes(self, saved: Iterable[fx.Node]) -> set[fx.Node]:
        """Return the nodes that the backward needs and that are not in ``saved``."""
        available = set(saved)
        needed: set[fx.Node] = set()
        pending = [n for n in self.node_info.required_bw_nodes if n.op != "output"]
        while pending:
            node = pending.pop()
            if node not in needed and node not in available:
                needed.add(node)
                pending += node.all_input_nodes
        return needed

"""The forward and the backward in one graph, as the partitioner holds them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from .bounds import upper_bounds
from .nodes import tangent_dependents, tensors_of
from .ops import needed_by
from .sizes import Sizes


@dataclass(frozen=True)
class JointGraph:
    graph: fx.Graph
    node_info: Any  # the partitioner's NodeInfo
    output_count: int  # of the forward; the gradients follow them
    sizes: Sizes = field(default_factory=Sizes)

    def __post_init__(self) -> None:
        self.sizes.bounds.update(upper_bounds(self.graph))

    @property
    def inputs(self) -> list[fx.Node]:
        return self.node_info.inputs

    @cached_property
    def after_tangent(self) -> set[fx.Node]:
        return tangent_dependents(self.graph)

    @cached_property
    def tangents(self) -> list[fx.Node]:
        return [
            n
            for n in self.graph.find_nodes(op="placeholder")
            if n in self.after_tangent
        ]

    @property
    def outputs(self) -> list[fx.Node]:
        """The nodes that the forward returns."""
        return list(filter(None, self._returned[: self.output_count]))

    @property
    def gradients(self) -> list[fx.Node]:
        """The nodes that the backward returns, which end with any effects' tokens."""
        return list(filter(None, self._returned[self.output_count :]))

    @cached_property
    def gradient_of(self) -> dict[fx.Node, fx.Node]:
        """Each trained input's gradient, or none at all if they do not line up.

        A frozen subclass is several inputs with one ``None``, and a token is an input
        that has no place among the gradients.
        """
        returned = self._returned[self.output_count :]
        pairs = {leaf: g for leaf, g in zip(self.inputs, returned) if g is not None}
        lines_up = len(self.inputs) == len(returned) and all(
            self._shapes(leaf) == self._shapes(g) for leaf, g in pairs.items()
        )
        return pairs if lines_up else {}

    def _shapes(self, node: fx.Node) -> list[list[int]]:
        return list(map(self.sizes.shape, tensors_of(node)))

    @cached_property
    def _returned(self) -> list[Any]:
        returned = tree_leaves(self.graph.find_nodes(op="output")[0].args)
        return [each if isinstance(each, fx.Node) else None for each in returned]

    @cached_property
    def limited_devices(self) -> list[torch.device]:
        """The accelerators that the graph uses, or else the CPU."""
        devices = {t.device: None for n in self.graph.nodes for t in tensors_of(n)}
        accelerators = [d for d in devices if d.type not in ("cpu", "meta")]
        return accelerators or list(devices)

    def in_forward(self, node: fx.Node) -> bool:
        return self.node_info.is_required_fw(node)

    def backward_nodes(self, saved: Iterable[fx.Node]) -> set[fx.Node]:
        """Return the nodes that the backward needs and that are not in ``saved``."""
        return needed_by(self.node_info.required_bw_nodes, saved)

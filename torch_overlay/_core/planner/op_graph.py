"""A joint graph as the planner sees it.

A tensor here is a storage, named by its index: views share their base's. The graph's
inputs are live before it starts, so they do not appear.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple


class Op(NamedTuple):
    reads: tuple[int, ...]
    makes: tuple[int, ...]
    in_forward: bool
    cost: float = 0  # of running it again, in FLOPs; 0 if it is cheap
    scratch: int = 0  # bytes held only while it runs
    replay_bytes: int = 0  # bytes kept from the forward if it runs again


@dataclass(frozen=True)
class OpGraph:
    sizes: list[int]
    ops: list[Op]  # in traced order
    backward_start: int  # the first op that reads an output's gradient
    outputs: frozenset[int]  # held by the caller until the step ends
    gradients: frozenset[int]
    backward_effects: frozenset[int]  # ops that the backward runs for their side effect
    tangent_bytes: int
    saveable: frozenset[int]
    required: frozenset[int]  # saved in every plan that reads them

    @cached_property
    def maker(self) -> dict[int, int]:
        return {
            tensor: index for index, op in enumerate(self.ops) for tensor in op.makes
        }

    @cached_property
    def forward_ops(self) -> list[int]:
        return [index for index, op in enumerate(self.ops) if op.in_forward]

    @cached_property
    def forward_cost(self) -> float:
        return sum(op.cost for op in self.ops if op.in_forward)

    @cached_property
    def read_by_backward(self) -> frozenset[int]:
        """The forward's tensors that the backward's own ops read."""
        reads = {t for op in self.ops if not op.in_forward for t in op.reads}
        wanted = reads | self.gradients
        return frozenset(t for t in wanted if self.ops[self.maker[t]].in_forward)

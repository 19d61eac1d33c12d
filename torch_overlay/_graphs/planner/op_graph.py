"""A joint graph as the planner sees it.

A tensor here is a storage, named by its index: views share their base's. The graph's
inputs are live before it starts, so only their copies appear.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from .other_memory import OtherMemory


class Op(NamedTuple):
    reads: tuple[int, ...]
    makes: tuple[int, ...]
    in_forward: bool
    cost: float = 0  # of running it again, in FLOPs; 0 if it is cheap
    scratch: int = 0  # bytes held only while it runs
    replay_bytes: int = 0  # of the generator's state, kept if it runs again
    time: float = 0  # of running it again, which a plan keeps low


@dataclass(frozen=True)
class OpGraph:
    sizes: list[int]
    ops: list[Op]  # in traced order
    backward_start: int  # the first op that reads an output's gradient
    outputs: frozenset[int]  # held by the caller until the step ends
    gradients: frozenset[int]  # and all else that the backward holds to its end
    backward_effects: frozenset[int]  # ops that the backward runs for their side effect
    saveable: frozenset[int]
    required: frozenset[int]  # saved in every plan that reads them
    # Copies of inputs. The forward makes one only if the backward reads it.
    copies: frozenset[int] = frozenset()
    # Unless saved, these take no room: their readers compute them from their operands.
    fused_in_forward: frozenset[int] = frozenset()
    fused_in_backward: frozenset[int] = frozenset()
    # With several devices, the same graph for each, counting only its own bytes.
    on_each_device: tuple["OpGraph", ...] = ()
    other_memory: OtherMemory = OtherMemory()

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
    def forward_time(self) -> float:
        return sum(op.time for op in self.ops if op.in_forward)

    @cached_property
    def read_by_backward(self) -> frozenset[int]:
        """The forward's tensors that the backward's own ops read."""
        reads = {t for op in self.ops if not op.in_forward for t in op.reads}
        wanted = reads | self.gradients
        return frozenset(t for t in wanted if self.ops[self.maker[t]].in_forward)

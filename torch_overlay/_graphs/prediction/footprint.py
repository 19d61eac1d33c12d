"""What a compiled graph holds, as formulas in its dynamic sizes."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef

from ..graph.joint import JointGraph
from ..graph.nodes import is_checkpointed, tensors_of
from ..rewrites.accumulation import has_accumulation
from ..rewrites.embeddings import spared_bytes
from ..rules.inputs import GuardedInputs
from .profile import Profile


# Each dynamic size's symbol, with its value.
Values = tuple[tuple[Any, int], ...]

# Tensors whose kind of size makes up less of a graph than this cannot set its growth.
_NEGLIGIBLE_SHARE = 0.02
# What a loss may hold, in copies of its logits: those, and three in fp32 if they are in
# half precision.
_UNTILED_COPIES = 7


@dataclass(frozen=True)
class Footprint:
    """A plan's bytes, as ints or sympy formulas. It is stored in the compile cache."""

    is_default: bool  # whether the plan is PyTorch's own
    has_checkpoints: bool
    accumulates_in_place: bool
    # What is held, held by default, untiled, returned and surely held. Then the bytes
    # of all tensors, by how they grow: with batch * length, length**2, ...
    _formulas: tuple[Any, ...] = (0, 0, 0, 0, 0)
    planned: Mapping[Any, int] = field(default_factory=dict)
    profile: Profile = Profile()
    retains_graph: bool = False  # whether its peaks allow for that
    # False with random ops, which Inductor draws differently, or with flex_attention.
    runs_alike_uncompiled: bool = False
    # Whether its backward reads a large input that eager's would not.
    rereads_inputs: bool = False
    logits_width: int = 0  # of the outputs whose gradient may be a zero without memory
    _known: dict[Values, list[int]] = field(default_factory=dict, compare=False)

    def held(self, sizes: Values) -> int:
        """Return what the plan saves, beyond the graph's inputs and outputs."""
        return self._at(sizes)[0]

    def held_by_default(self, sizes: Values) -> int:
        """Return what PyTorch's default plan saves, apart from tiled tensors."""
        return self._at(sizes)[1]

    def untiled(self, sizes: Values) -> int:
        """Return the most that tiles and compact sums spare the graph."""
        return self._at(sizes)[2]

    def outputs(self, sizes: Values) -> int:
        """Return the bytes of outputs that its backward's peak counts."""
        return self._at(sizes)[3]

    def surely_held(self, sizes: Values) -> int:
        """Return what it saves even if every size that depends on data is zero."""
        return self._at(sizes)[4]

    def peak(self, phase: str, sizes: Values) -> int:
        """Return the most that a half holds, with what the plan saves."""
        return self.profile.peak(phase, self.growth((), sizes))

    def time(self, sizes: Values) -> float:
        return self.profile.time * self.growth((), sizes)

    def forward_time(self, sizes: Values) -> float:
        return self.profile.forward_time * self.growth((), sizes)

    def growth(self, old: Values, new: Values) -> float:
        """Return the largest factor by which a significant kind of tensor grows.

        An empty tuple stands for the sizes that were planned for.
        """
        if old == new:
            return 1
        before, after = self._at(old)[5:], self._at(new)[5:]
        least = _NEGLIGIBLE_SHARE * sum(after)
        ratios = [b / max(a, 1) for a, b in zip(before, after) if b > least]
        return max(ratios, default=1)

    def _at(self, sizes: Values) -> list[int]:
        if (known := self._known.get(sizes)) is None:
            values = {**self.planned, **dict(sizes)}
            known = self._known[sizes] = [
                each if isinstance(each, int) else int(each.xreplace(values))
                for each in self._formulas
            ]
        return known


def unknown_footprint(joint: JointGraph) -> Footprint:
    """For a graph that cannot be modelled. What it saves is measured, like the rest."""
    return Footprint(True, False, has_accumulation(joint))


def footprint_of(
    joint: JointGraph,
    saved: list[fx.Node],
    default: list[fx.Node],
    untiled: list[fx.Node],
    drops_outputs: bool,
    guarded: GuardedInputs,
) -> Footprint:
    """``untiled`` has the traced graph's wide matmuls, if this is a rewritten one."""
    names, spared = {node.name for node in joint.graph.nodes}, spared_bytes(joint)
    untiled = [node for node in untiled if node.name not in names]
    given, returned = _storages(joint, joint.inputs), _storages(joint, joint.outputs)

    bounds, kept = joint.sizes.bounds, _storages(joint, saved).keys()
    copies = [node for node in guarded.copied if kept & _storages(joint, [node]).keys()]

    def formula(size: Any, values: Mapping[Any, Any]) -> Any:
        return (
            size.node.expr.xreplace(values) if isinstance(size, torch.SymInt) else size
        )

    def total(
        nodes: Iterable[fx.Node],
        *others: Mapping[StorageWeakRef, Any],
        at: Any = bounds,
    ) -> Any:
        sizes = Counter(
            formula(size, at)
            for storage, size in _storages(joint, nodes).items()
            if not any(storage in each for each in others)
        )
        return sum(size * count for size, count in sizes.items())

    widths = {joint.sizes.shape(node.meta["val"])[-1] for node in untiled}

    def is_wide(node: fx.Node) -> bool:
        return any(
            t.dim() > 1 and joint.sizes.shape(t)[-1] in widths for t in tensors_of(node)
        )

    kinds: dict[Any, Any] = {}
    traced = {}
    for size in _storages(joint, joint.graph.nodes).values():
        if getattr(bounded := formula(size, bounds), "free_symbols", ()):
            factor, kind = bounded.as_coeff_Mul()
            if kind not in kinds:
                for symbol in kind.free_symbols:
                    traced[symbol] = joint.sizes.evaluate(symbol, size.node.shape_env)
            kinds[kind] = kinds.get(kind, 0) + factor
    return Footprint(
        not (untiled or spared)
        and _storages(joint, saved).keys() == _storages(joint, default).keys(),
        any(map(is_checkpointed, joint.graph.nodes)),
        has_accumulation(joint),
        (
            total(saved, given, returned) + total(copies),
            total([n for n in default if not is_wide(n)], given),
            _UNTILED_COPIES * total(untiled) + spared,
            0 if drops_outputs else total(joint.outputs, given),
            total(saved, given, returned, at=dict.fromkeys(bounds, 0)) + total(copies),
            *(kind * factor for kind, factor in kinds.items()),
        ),
        traced,
        rereads_inputs=bool(kept & _storages(joint, guarded.exposed).keys()),
    )


def _storages(joint: JointGraph, nodes: Iterable[fx.Node]) -> dict[StorageWeakRef, Any]:
    tensors = (t for node in nodes for t in tensors_of(node))
    storages = (
        t.untyped_storage() for t in tensors if t.device in joint.limited_devices
    )
    return {StorageWeakRef(storage): storage.nbytes() for storage in storages}

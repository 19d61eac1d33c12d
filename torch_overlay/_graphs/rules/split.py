"""Splitting a joint graph so that its two halves meet the constraints."""

from collections.abc import Callable
from typing import Any

from torch import fx

from ..graph.halves import Halves
from ..graph.joint import JointGraph
from . import inputs, replay
from .constraints import Constraints


def split(
    joint: JointGraph,
    constraints: Constraints,
    extract: Callable[..., tuple[fx.GraphModule, fx.GraphModule]],
    saved: list[fx.Node],
    *args: Any,
    **kwargs: Any,
) -> Halves:
    """``extract`` is the partitioner's own split, and takes the further arguments.

    It edits ``saved``, as its caller expects. The joint graph is not changed.
    """
    saved[:] = inputs.without_views_of(constraints.inputs.copied, saved)
    modules = extract(joint.graph.owning_module, saved, *args, **kwargs)
    halves = Halves(*modules, joint.output_count)
    inputs.save_copies(halves, constraints.inputs.copied)
    replay.replay_repeated_draws(halves)
    halves.recompile()
    return halves

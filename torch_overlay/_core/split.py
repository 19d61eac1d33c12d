"""Splitting a joint graph so that its two halves meet the obligations."""

from collections.abc import Callable
from typing import Any

from torch import fx

from .graph.halves import Halves
from .graph.joint import JointGraph
from .rules import inputs, replay
from .rules.obligations import Obligations


def split(
    joint: JointGraph,
    obligations: Obligations,
    extract: Callable[..., tuple[fx.GraphModule, fx.GraphModule]],
    saved: list[fx.Node],
    *args: Any,
    **kwargs: Any,
) -> Halves:
    """``extract`` is the partitioner's own split, and takes the further arguments.

    It edits ``saved``, as its caller expects. The joint graph is not changed.
    """
    saved[:] = inputs.without_views_of(obligations.inputs.copied, saved)
    modules = extract(joint.graph.owning_module, saved, *args, **kwargs)
    halves = Halves(*modules, joint.output_count)
    inputs.save_copies(halves, obligations.inputs.copied)
    replay.replay_repeated_draws(halves)
    halves.recompile()
    return halves

"""Splitting a joint graph so that its two halves meet the obligations."""

from collections.abc import Callable

from torch import fx

from .graph.halves import Halves
from .graph.joint import JointGraph
from .rewrites import accumulation
from .rules import inputs, randomness
from .rules.obligations import Obligations


def split(
    joint: JointGraph,
    obligations: Obligations,
    saved_tensors: list[fx.Node],
    extract: Callable[[list[fx.Node]], Halves],
) -> Halves:
    """``extract`` is the partitioner's own split. The joint graph is not changed."""
    halves = extract(inputs.without_views_of(obligations.inputs.copied, saved_tensors))
    inputs.save_copies(halves, obligations.inputs.copied)
    randomness.replay_repeated_draws(halves)
    accumulation.offer_gradients(halves, joint)
    halves.recompile()
    return halves

"""What the partitioner calls when ``activation_memory_peak_limit`` is set."""

import logging
import warnings
from typing import Any, NamedTuple

from torch import fx
from torch._functorch import partitioners

from ..graph.joint import JointGraph
from ..planner.spending import Solver
from ..prediction.reader import CannotModel
from ..rules.constraints import find_constraints
from ..rules.replay import clear_checkpoint_marks
from ..rules.split import split
from . import limits, setting
from .peak import PeakChoice


_NAME = "activation_memory_peak_limit"


class PeakPlan(NamedTuple):
    choice: PeakChoice

    def extract(
        self, joint_module: fx.GraphModule, *args: Any, **kwargs: Any
    ) -> tuple[fx.GraphModule, fx.GraphModule]:
        """Takes the place of ``_extract_fwd_bwd_modules``."""
        joint, constraints = self.choice.joint, self.choice.constraints
        stock = partitioners._extract_fwd_bwd_modules
        halves = split(joint, constraints, stock, *args, **kwargs)
        clear_checkpoint_marks(joint_module.graph)
        if setting.is_inductor_compiling():
            limits.protect(halves, joint, self.choice.is_default)
        return halves.forward, halves.backward


def plan_for_limit(
    joint: JointGraph, limit: int, budget: float, solve: Solver, may_replay: bool = True
) -> PeakPlan | None:
    """Return None, with a warning, for a graph whose memory cannot be told."""
    if type(limit) not in (int, float) or not 1 <= limit < 2**63:
        raise ValueError(f"{_NAME} must be a number of bytes or None, got {limit!r}")
    limit, stock = int(limit), partitioners.choose_saved_values_set
    devices = setting.replay_devices(joint) if may_replay else frozenset()
    constraints, costs = find_constraints(joint, True, devices), setting.cost_model()
    limiter = limits.Limiter(joint, constraints, budget, stock, costs, solve)
    try:
        choice = limiter.for_limit(limit)
    except CannotModel as cause:
        _warn(f"a graph gets the ordinary plan for its budget, since {cause}.")
        return None
    logging.getLogger(__name__).info(
        "Predicted peak: %d bytes, at sizes up to %s",
        choice.peak,
        limiter.largest_sizes,
    )
    if choice.peak > limit:
        _warn(f"the lowest peak found is {choice.peak} bytes, which is over {limit}.")
    made = [node for node in choice.saved if node.op != "placeholder"]
    allowed = limiter.region_bytes
    if allowed is not None and joint.sizes.total_bytes(made) > allowed:
        _warn("no plan was found that also meets the budget of a region.")
    for message in dict.fromkeys(limiter.warnings):
        _warn(message)
    return PeakPlan(choice)


def _warn(message: str) -> None:
    warnings.warn(f"{_NAME}: {message}", RuntimeWarning, stacklevel=2)

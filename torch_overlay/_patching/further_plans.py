"""Compiling one plan of a traced graph."""

from collections.abc import Callable
from typing import Any

import torch

from .._graphs.policy.requests import Frugal, Request
from .._model.blocks.compiled import cause_of
from .._state import Compiling, state
from .._step.traced import CannotAdd, Plan
from . import traced_frame
from .trace import Trace


def plan_from(compiling: Compiling, compile: Callable[[], Any]) -> Plan:
    token = state.compiling.set(compiling)
    try:
        function = compile()
    finally:
        state.compiling.reset(token)
    # Dynamo disables itself around the dispatcher, and need not again at each run.
    if getattr(function, "_torchdynamo_disable", False):
        function = function._torchdynamo_orig_callable
    name, request, skips = compiling.name, compiling.request, compiling.skips_inductor
    return Plan(name, request, compiling.footprint, function, skips)


def further_plan(trace: Trace, first: Compiling, number: int, request: Request) -> Plan:
    is_needed = isinstance(request, Frugal)
    stance = torch._dynamo.eval_frame._stance.stance
    is_barred = stance in ("eager_on_recompile", "fail_on_recompile")
    if not is_needed and (is_barred or torch._dynamo.config.error_on_recompile):
        raise CannotAdd("the script bars further compiles")
    compiling = Compiling(f"{first.name}.{number}", request, first.inputs)
    try:
        plan = plan_from(compiling, trace.compile)
    except Exception as error:
        # A backend's first failure is the script's to see, as on stock PyTorch.
        if is_needed and not torch._dynamo.config.suppress_errors:
            raise
        traced_frame.raise_if_strict(error)
        raise CannotAdd(cause_of(error)) from None
    if compiling.footprint is None:
        raise CannotAdd("the backend planned nothing when it was called again")
    plan.accepts = trace.further_guards()
    return plan

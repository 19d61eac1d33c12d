"""Putting a graph's partitioning into words, for ``status()``."""

from torch import fx

from .._graphs.graph.halves import Halves
from .._graphs.graph.joint import JointGraph
from .._graphs.graph.nodes import base_of
from .._graphs.policy.budget import BudgetChoice
from .._graphs.policy.peak import PeakChoice
from .._graphs.policy.requests import Frugal, Repeated, Request, Share
from .._graphs.rewrites.accumulation import has_accumulation
from .._graphs.rules.constraints import Constraints
from .._options import Options
from .._report.status import GraphRecord
from .._report.text import format_bytes
from .._state import Partitioning, state
from .compiles import graph_name
from .input_names import names_of
from .valuation import unvalued_op_warnings


def describe(
    current: Partitioning, halves: Halves, peak: int | None, in_backward: set[fx.Node]
) -> GraphRecord:
    choice, saved_bytes = current.choice, _saved_bytes(current.joint, halves)
    is_peak_planned = isinstance(choice, PeakChoice)
    if is_peak_planned:
        reason, warnings = _peak_reason(choice, current.request)
        region_bytes = current.limiter.region_bytes
        largest = current.limiter.largest_sizes.items()
        if largest and isinstance(current.request, Share):
            sizes = " and ".join(f"{name} = {size}" for name, size in largest)
            reason += f", in batches no larger than {sizes}"
        elif largest:
            reason += ", while " + " and ".join(f"{name} <= {n}" for name, n in largest)
        if region_bytes is not None and saved_bytes > region_bytes:
            warnings.append(
                f"a region's budget of {current.budget:g} allows saving "
                f"{format_bytes(region_bytes)}, but the plan for peak_limit "
                f"saves {format_bytes(saved_bytes)}. No plan found meets both."
            )
    else:
        reason, warnings = _budget_reason(current, choice, saved_bytes)
    warnings += dict.fromkeys(current.limiter.warnings if current.limiter else ())
    in_halves = {base_of(node).name for node in halves.saved()}
    rereads = [n for n in current.constraints.inputs.exposed if n.name in in_halves]
    recomputed = filter(current.joint.in_forward, in_backward)
    return GraphRecord(
        name=graph_name(),
        budget=current.budget,
        budget_bytes=region_bytes if is_peak_planned else choice.budget_bytes,
        saved_bytes=saved_bytes,
        predicted_peak=peak,
        solver_ran=current.solver_calls > 0,
        reason=reason,
        warnings=(*warnings, *unvalued_op_warnings(recomputed, is_peak_planned)),
        rereads=names_of(rereads),
        tiling=choice.rewrite if is_peak_planned else "",
    )


def _saved_bytes(joint: JointGraph, halves: Halves) -> int:
    """Return the bytes that the forward keeps for the backward, beyond its inputs."""
    inputs = joint.sizes.storages(halves.forward.graph.find_nodes(op="placeholder"))
    saved = joint.sizes.storages(halves.saved())
    return sum(size for storage, size in saved.items() if storage not in inputs)


def _peak_reason(choice: PeakChoice, request: Request) -> tuple[str, list[str]]:
    options = state.options or Options()
    limit, peak, warnings = choice.limit, choice.peak, []
    if isinstance(request, Share):
        limit = options.peak_limit
    if options.memory_limit is not None and (limit is None or peak <= limit):
        reason = "planned for its share of memory_limit"
        if isinstance(request, Frugal):
            reason = "planned to save little, for steps that are not measured yet"
            if getattr(state.compiling.get(), "skips_inductor", False):
                reason += ", and run without Inductor"
    elif limit is None:
        reason = "planned for that share of the range of peaks"
        if isinstance(request, Repeated) and request.runs > 1:
            reason += f" of {request.runs} runs"
    elif peak <= limit:
        reason = f"planned for a peak of at most {format_bytes(limit)}"
    else:
        reason = f"the lowest plan, since {format_bytes(limit)} is out of reach"
        warnings.append(
            f"peak_limit is {format_bytes(limit)} ({limit} bytes), but the lowest peak "
            f"found is {format_bytes(peak)} ({peak} bytes). That plan is used."
        )
    if choice.is_default:
        reason += ", which gives PyTorch's default plan"
    if isinstance(request, Share) and has_accumulation(choice.joint):
        reason += ", adding gradients in place"
    return reason, warnings


def _budget_reason(
    current: Partitioning, choice: BudgetChoice, saved_bytes: int
) -> tuple[str, list[str]]:
    reason = current.last_solve or f"no solver ran: {_why_no_solver(current, choice)}"
    warnings = []
    if current.unplanned_because:
        unplanned = f"its peak is not planned, since {current.unplanned_because}"
        reason += f"; {unplanned}"
        warnings.append(f"a graph gets the ordinary plan for its budget: {unplanned}.")
    if choice.budget_bytes is not None and saved_bytes > choice.budget_bytes:
        excess = format_bytes(saved_bytes - choice.budget_bytes)
        reason += f"; over the budget by {excess}, {_why_over(current.constraints)}"
    return reason, warnings


def _why_no_solver(current: Partitioning, choice: BudgetChoice) -> str:
    if current.budget == 1:
        return "budget 1 is PyTorch's default plan"
    if current.budget == 0:
        return "budget 0 recomputes all that it can"
    if choice.spendable == 0:
        return "what correctness needs takes the whole budget"
    if choice.budget_bytes is None:
        return "PyTorch's default plan saves no more than the inputs' size"
    return "a min-cut met the budget, or left nothing to choose"


def _why_over(constraints: Constraints) -> str:
    needs = []
    if constraints.random_bytes:
        needs.append("the random draws")
    if constraints.records.keys() - constraints.random_bytes.keys():
        needs.append("the forced saves")
    if constraints.inputs.copied:
        needs.append("copies of inputs")
    if needs:
        return f"since correctness needs {' and '.join(needs)}"
    return "for tensors that are not the solver's items"

"""Which plan a compiled call runs, and when another is compiled."""

import logging
from collections.abc import Callable

from .._graphs.policy.requests import Frugal, Request
from .._graphs.prediction.footprint import Values
from .._measure import allocator
from .._report import step as words
from .._schedule.needs import Sizes
from .._schedule.terms import Way
from .calls import Kind
from .plan_requests import further_request, Wish
from .scheduler import Scheduler
from .traced import Arguments, CannotAdd, Compiled, MOST_PLANS, Plan, Traced


log = logging.getLogger("torch_overlay")

# A quicker plan is compiled once this many passes would have used it.
_PASSES_FOR_A_PLAN = 3
# It is made for a batch that has at least this share of the largest recent one's size.
_NEARLY_THE_LARGEST = 0.9
# A frugal plan runs op by op for so many passes, if this many times its peak would fit.
_MOST_PASSES_OP_BY_OP, _UNFUSED = 6, 1.5
# Trained weights come to have gradients, and Adam's state.
COPIES_TO_COME = 3


def pick(
    scheduler: Scheduler,
    kind: Kind,
    traced: Traced,
    given: tuple[Values, Sizes, Arguments],
    on_compile: Callable[[], None] | None,
) -> tuple[Compiled, Plan | None]:
    """Return no plan for an eager call. Without ``on_compile``, none is compiled."""
    values, sizes, args = given
    current = scheduler.begin(kind, sizes)
    call = Compiled(traced, traced.plans_for(values, args), values, sizes)
    choice = scheduler.choose(kind, call)
    if traced.last_pass != scheduler.passes:
        traced.last_pass = scheduler.passes
        traced.recent.append(sizes[0])
        traced.meets_gradients |= current.opening.has_gradients
        wish = choice and on_compile and _wish(scheduler, kind, call)
        if wish and on_compile:
            _add(scheduler, traced, wish.request, on_compile)
            call = call._replace(plans=traced.plans_for(values, args))
            choice = scheduler.choose(kind, call)
    if choice is not None and choice.option.way is not Way.COMPILED:
        return call, None
    plan = call.lowest if choice is None else choice.option.plan
    assert isinstance(plan, Plan)
    if (
        plan.skips_inductor
        and on_compile
        and not _may_run_op_by_op(scheduler, kind, call)
    ):
        _add(scheduler, traced, plan.request, on_compile)
        call = call._replace(plans=traced.plans_for(values, args))
        choice = scheduler.choose(kind, call)
        plan = traced.plans[0] if choice is None else choice.option.plan
        assert isinstance(plan, Plan)
    if not plan.calls:  # a backward may be compiled when it first runs
        scheduler.watch.compiled(None)
        traced.lessons = scheduler.watch.lessons
    plan.calls += 1
    traced.latest[values] = plan
    return call, plan


def _wish(scheduler: Scheduler, kind: Kind, call: Compiled) -> Wish | None:
    current, traced = scheduler.current, call.traced
    if current is None or (agenda := current.agenda) is None or scheduler.awaits_state:
        return None
    # The passes that add to old gradients have less room, so theirs serves all.
    if traced.meets_gradients and not (
        current.opening.has_gradients or traced.is_a_blocks
    ):
        return None
    if traced not in agenda.wanted:
        spare = allocator.tuning_bytes(scheduler.device)
        agenda.wanted[traced] = further_request(agenda, kind, call, spare)
    if not isinstance(wish := agenda.wanted[traced], Wish):
        return None
    # A plan may take much less than its prediction, so it is measured first. Only a
    # block's first, which was not made for all of its calls, cannot wait for that.
    if wish.is_needed and traced.is_a_blocks and len(traced.requests) == 1:
        return wish
    if traced.lessons in (None, scheduler.watch.lessons):
        return None
    is_last = len(traced.requests) == MOST_PLANS - 1
    if wish.request is not None:
        least = (1 if is_last else _NEARLY_THE_LARGEST) * max(traced.recent)
        is_large = call.sizes[0] >= least
        # What this pass will teach may change the request.
        if not is_large or not scheduler.watch.has_measured(current.opening):
            return None
    traced.passes_wanting += 1
    # Batches may still be growing, so the last plan is in no hurry.
    is_urgent = wish.is_needed or (wish.is_frugal and not is_last)
    return wish if is_urgent or traced.passes_wanting >= _PASSES_FOR_A_PLAN else None


def _may_run_op_by_op(scheduler: Scheduler, kind: Kind, call: Compiled) -> bool:
    plan, traced = call.plans[0], call.traced
    if plan.calls % kind.count:
        return True
    if traced.is_pinned or plan.calls >= _MOST_PASSES_OP_BY_OP * kind.count:
        return False
    footprint, values = plan.footprint, call.values
    need = _UNFUSED * max(
        footprint.peak(each, values) for each in ("forward", "backward")
    )
    need += (kind.count - 1) * (footprint.held(values) + footprint.outputs(values))
    need += (
        kind.count
        * traced.trained
        * (COPIES_TO_COME if scheduler.watch.lacks_state else 1)
    )
    return footprint.runs_alike_uncompiled and need <= scheduler.free()


def _add(
    scheduler: Scheduler,
    traced: Traced,
    request: Request,
    on_compile: Callable[[], None],
) -> None:
    log.debug("graph %s: compiling a plan for %s", traced.plans[0].name, request)
    try:
        plan = traced.compile(request)
    except CannotAdd as cause:
        traced.is_pinned, traced.plans[0].skips_inductor = True, False
        if not traced.is_a_blocks:
            scheduler.watch.warnings.append(words.pinned(str(cause)))
    else:
        traced.requests.append(request)
        traced.tuning = allocator.tuning_bytes(scheduler.device)
        if isinstance(request, Frugal):
            traced.plans[0] = plan
        else:
            traced.plans.append(plan)
    traced.passes_wanting, traced.lessons = 0, scheduler.watch.lessons
    scheduler.agendas.forget()
    on_compile()

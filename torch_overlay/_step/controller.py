"""Following one device's passes: which plan each run gets, and which to measure."""

import enum
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._graphs.policy.requests import Evaluation, Frugal, Request, Share
from .._graphs.prediction.footprint import Values
from .._measure import allocator
from .._measure.monitor import Monitor
from .._report import step as words
from .._runtime.engine import is_in_backward
from .budget import schedule as budget
from .budget.forecast import Estimate, Forecast, NEARLY
from .graphs import CannotAdd, Graph, Plan, Run, Slot


log = logging.getLogger("torch_overlay")

# The share of the limit that is kept free by a plan that has never run.
_FIRST_USE_SLACK = {"cpu": 0, "cuda": 1 / 64}
# A batch this many times smaller than any measured one is measured too.
_MUCH_SMALLER = 1.5
_MOST_PASSES_OP_BY_OP = 6
_PASSES_BEFORE_A_LAST_PLAN = 2
_MOST_CACHED = 4096


class State(enum.Enum):
    IDLE = "no run of this pass has begun"
    PLANNED = "it is like a measured pass, and its runs follow a schedule"
    UNKNOWN = "it is like no measured pass, so its further runs are frugal"
    STALE = "what was measured no longer holds, so all runs are frugal"


@dataclass(eq=False)
class _Decision:
    """What is decided for a pass, until a run has sizes that were not expected."""

    estimate: Estimate
    schedule: budget.Schedule
    peak: int
    needs_measuring: bool
    wanted: dict[Graph, Request] = field(default_factory=dict)


@dataclass(eq=False)
class _Pass:
    """All that is forgotten as a pass ends."""

    plans: dict[Plan, Graph] = field(default_factory=dict)  # that have run
    first_plans: dict[tuple[Graph, Values], Plan] = field(default_factory=dict)
    known: dict[Slot, Values] = field(default_factory=dict)  # the runs' sizes so far
    surplus: int = 0  # live bytes beyond those that were expected
    # These are set once it is PLANNED.
    first_slot: Any = None
    decision: Any = None
    patterns: list[frozenset[Slot]] = field(default_factory=list)  # that it may have
    may_compile: bool = False


class Controller:
    """IDLE moves to PLANNED or UNKNOWN at a pass's first run, PLANNED to UNKNOWN at a
    run that no measured pass had, and both back to IDLE as the pass ends. An
    out-of-memory error or new optimizer state leads to STALE, until a pass is measured.
    """

    def __init__(self, monitor: Monitor, peak_limit: int | None = None) -> None:
        self.monitor, self.state = monitor, State.IDLE
        self._runs, self._forecast = monitor.runs, Forecast()
        self._limit, self._peak_limit = monitor.limit, peak_limit
        self._slack = monitor.allowance.slack
        self._cache: dict[Any, Any] = {}  # of estimates and decisions
        # for each graph that begins passes, sizes that bound all seen so far
        self._tops: dict[Graph, Values] = {}
        self._last_surplus = 0  # of the last pass that was measured
        self._trains_in_backward, self._pass = False, _Pass()

    def first_request(self, expected_runs: int, trained_bytes: int) -> Request:
        """``trained_bytes`` are those of one run's weights."""
        to_come = self.monitor.copies_to_come * expected_runs * trained_bytes
        taken = self.monitor.live_bytes() + to_come
        return Frugal.first(expected_runs, self._limit, taken)

    def evaluation_request(self) -> Request:
        """Return a small room, since an evaluation graph is compiled only once."""
        room = max(min(self._limit // 4, self.room() // 2), self._slack, 1)
        return Evaluation(2 ** room.bit_length() // 2)

    def room(self) -> int:
        """Return the bytes that may still be allocated now, under the limit."""
        return max(self._usable - self.monitor.live_bytes(), 0)

    def run(self, graph: Graph, sizes: Values, args: Sequence[Any]) -> Any:
        """Call one of the graph's plans, and return its outputs."""
        try:
            if (plan := self._repeated_plan(graph, sizes)) is not None:
                return plan.function(*args)
            run = self._admit(graph, sizes, args)
            return self.monitor.call(run, run.plan.function, args)
        except BaseException as error:
            self.monitor.failed(error)
            raise

    def run_without_backward(
        self, function: Callable[..., Any], args: Sequence[Any], is_new: bool
    ) -> Any:
        if not self._trains_in_backward or is_in_backward():
            return self.monitor.call_without_backward(function, args, is_new)
        # Under reentrant checkpoints, this is how a pass begins.
        if self._runs.pass_is_over:
            self._end_pass()
        if self.monitor.is_due:
            self.monitor.start(args)
        return function(*args)

    @property
    def _usable(self) -> int:
        return self.monitor.allowance.usable

    def _repeated_plan(self, graph: Graph, sizes: Values) -> Plan | None:
        """Return the plan that a capture or a checkpoint's rerun must reuse."""
        if self.monitor.is_capturing():
            return graph.latest.get(sizes, graph.plans[0])
        if is_in_backward():
            self.monitor.has_checkpoints = True
            self._trains_in_backward |= sizes not in graph.latest
            return graph.latest.get(sizes)
        if self._runs.pass_is_over:
            self._end_pass()
        return None

    def _admit(self, graph: Graph, sizes: Values, args: Sequence[Any]) -> Run:
        slot = self._runs.slot_for(graph)
        if self.state is State.IDLE:
            self._plan_pass(slot, sizes, args)
        plan = self._scheduled(slot, sizes) if self.state is State.PLANNED else None
        if plan is None:
            self.monitor.start(args)
        if self.monitor.has_checkpoints and (graph, sizes) in self._pass.first_plans:
            plan = self._pass.first_plans[graph, sizes]
        elif (
            plan is None
            or plan.skips_inductor
            or (plan.accepts and not plan.accepts(args))
        ):
            plan = self._frugal(graph, sizes)
        if plan not in self._pass.plans:
            self._note_use(graph, plan, args)
        if not is_in_backward():
            graph.latest[sizes] = self._pass.first_plans[graph, sizes] = plan
        return Run(slot, sizes, plan)

    def _plan_pass(self, slot: Slot, sizes: Values, args: Sequence[Any]) -> None:
        graph, holding = slot[0], self._runs.holding
        self._pass.known = {run.slot: run.sizes for run in holding} | {slot: sizes}
        if (estimate := self._estimate(self._pass.known)) is None:
            return self._move(State.UNKNOWN)
        if graph.growth(top := self._tops.setdefault(graph, sizes), sizes) > 1:
            self._tops[graph] = budget.covering(graph, [top, sizes])
            self._cache.clear()
        expected = estimate.start + sum(run.held for run in holding)
        if self._forecast.old_gradients and self.monitor.may_hold_gradients():
            expected += self._forecast.old_gradients
        surplus = self.monitor.surplus(expected + self._slack // 2)
        self._pass.surplus = surplus + -surplus % (self._slack or 1)
        self._pass.first_slot = slot
        self._move(State.PLANNED)
        if (decision := self._follow(estimate)).needs_measuring or self.monitor.is_due:
            self.monitor.start(args)
        self._pass.patterns = estimate.patterns
        # Wait with new plans if this pass is being measured, which may change them.
        is_learning = decision.needs_measuring and self.monitor.is_recording
        # An unmeasured surplus may be a profiler's events, which soon go again.
        self._pass.may_compile = not (is_learning or self._pass.surplus)

    def _scheduled(self, slot: Slot, sizes: Values) -> Plan | None:
        decision = self._pass.decision
        if len(self._pass.patterns) > 1:
            self._pass.patterns = [each for each in self._pass.patterns if slot in each]
        if not self._pass.patterns or slot not in self._pass.patterns[0]:
            self._move(State.UNKNOWN)
            return None
        if decision.schedule.runs[slot][0] != sizes:
            self._pass.known[slot] = sizes
            if (estimate := self._estimate(self._pass.known)) is None:
                self._move(State.UNKNOWN)
                return None
            decision, self._pass.patterns = self._follow(estimate), estimate.patterns
            self.monitor.is_due |= (
                decision.needs_measuring and not self.monitor.is_recording
            )
        if (
            slot[0] in decision.wanted
            and self._pass.may_compile
            and self.monitor.knows_the_state
            and self._has_waited(slot)
        ):
            wanted = dict(decision.wanted)
            self._add_plan(slot[0], wanted.pop(slot[0]))
            decision = self._follow(decision.estimate, wanted)
        return decision.schedule.runs[slot][1]

    def _has_waited(self, slot: Slot) -> bool:
        """Say whether to compile now. A last plan waits for a batch that recurs."""
        graph, index = slot
        sizes, _ = self._pass.decision.schedule.runs[slot]
        if not (budget.is_last_chance(graph) and sizes):
            return True
        graph.passes_waited += not index
        return not index and graph.passes_waited > _PASSES_BEFORE_A_LAST_PLAN

    def _estimate(self, known: dict[Slot, Values]) -> Estimate | None:
        if (key := tuple(known.items())) not in self._cache:
            self._cache[key] = self._forecast.estimate(known)
        return self._cache[key]

    def _follow(
        self, estimate: Estimate, wanted: dict[Graph, Request] | None = None
    ) -> _Decision:
        """Decide the pass's plans. ``wanted`` has requests still to compile."""
        settled = {run.slot: run.plan for run in self._runs.holding}
        is_uniform = self.monitor.has_checkpoints
        key = (
            *self._pass.known.items(),
            *settled.items(),
            self._pass.surplus,
            is_uniform,
        )
        if (decision := self._cache.get(key)) is None or wanted is not None:
            limit = self._usable - self._pass.surplus
            schedule = budget.schedule(estimate, limit, settled, is_uniform)
            is_near = any(1 / _MUCH_SMALLER <= g <= NEARLY for g in estimate.growths)
            needs_measuring = min(estimate.growths) > NEARLY or bool(self._pass.surplus)
            needs_measuring |= schedule.recomputes and not is_near
            peak = self._usable - schedule.left
            decision = _Decision(
                estimate, schedule, peak, needs_measuring, wanted or {}
            )
            if wanted is None:
                decision.wanted = self._wanted(estimate, schedule, limit)
                self._cache[key] = decision
            if log.isEnabledFor(logging.DEBUG):
                names = [plan.name for _, plan in schedule.runs.values()]
                log.debug("%s", words.scheduled(self._pass.known.values(), names, peak))
        self._pass.decision = decision
        return decision

    def _wanted(
        self, estimate: Estimate, schedule: budget.Schedule, limit: int
    ) -> dict[Graph, Request]:
        """Return the plans that are worth a compile."""
        begun = {run.slot for run in self._runs.holding}
        to_come = {s: run for s, run in schedule.runs.items() if s not in begun}
        if not schedule._replace(runs=to_come).recomputes:
            return {}
        is_dynamic = {graph: bool(s) for (graph, _), s in estimate.sizes.items()}
        requests: dict[Graph, Request] = {}
        # Once compiled, a default plan may prove too large, with its margin.
        if (
            self._peak_limit is None
            and any(budget.may_add(g, None, each) for g, each in is_dynamic.items())
            and budget.default_plans_fit(estimate, limit)
        ):
            requests = dict.fromkeys(is_dynamic)
        elif graphs := budget.graphs_needing_a_plan(schedule):
            first = self._pass.first_slot
            limit -= int(self._limit * _FIRST_USE_SLACK.get(first[0].device.type, 0))
            limit -= allocator.tuning_bytes(first[0].device)
            # For the largest batch so far, unless no plan can fit that.
            top = self._tops[first[0]]
            for sizes in (
                budget.sizes_to_plan_for(first[0], top),
                top,
                self._pass.known[first],
            ):
                held = {run.slot: run.sizes for run in self._runs.holding}
                roomy = self._estimate(held | {first: sizes}) or estimate
                shares, is_within_reach = budget.shares(roomy, limit)
                if is_within_reach:
                    break
            for graph in filter(shares.__contains__, graphs):
                share = shares[graph]._replace(own_limit=self._peak_limit)
                earlier = [o for o in graph.requests if isinstance(o, Share)]
                if is_within_reach or all(o[2:] != share[2:] for o in earlier):
                    for request in budget.instead_of(share, graph, schedule):
                        requests[graph] = request
        return {
            g: o for g, o in requests.items() if budget.may_add(g, o, is_dynamic[g])
        }

    def _frugal(self, graph: Graph, sizes: Values) -> Plan:
        """Return the frugal plan, compiled by Inductor unless op by op safely fits."""
        plan = graph.plans[0]
        if plan.skips_inductor and plan not in self._pass.plans:
            footprint, runs = plan.footprint, graph.expected_runs
            need = max(footprint.peak(each, sizes) for each in ("forward", "backward"))
            others = (runs - 1) * (footprint.held(sizes) + footprint.outputs(sizes))
            is_safe = 1.5 * need + others <= self.room() - self.monitor.bytes_to_come()
            is_safe &= footprint.runs_alike_uncompiled
            if not is_safe or graph.is_pinned or plan.passes >= _MOST_PASSES_OP_BY_OP:
                self._add_plan(graph, plan.request)
        return graph.plans[0]

    def _add_plan(self, graph: Graph, request: Request) -> None:
        if graph.compile is None:
            return
        log.debug("graph %s: compiling a plan for %s", graph.plans[0].name, request)
        try:
            plan = graph.compile(request)
        except CannotAdd as cause:
            graph.is_pinned = len(graph.plans) == 1
            graph.compile = None if isinstance(request, Frugal) else graph.compile
            graph.requests += [request] * budget.MOST_PLANS
            self.monitor.warnings.append(words.pinned(str(cause)))
        else:
            graph.requests.append(request)
            if isinstance(request, Frugal):
                graph.plans[0] = plan
            else:
                graph.plans.append(plan)
        self._cache.clear()
        self.monitor.compiled()

    def _note_use(self, graph: Graph, plan: Plan, args: Sequence[Any]) -> None:
        self._pass.plans[plan] = graph
        self.monitor.has_checkpoints |= plan.footprint.has_checkpoints
        plan.passes += 1
        if plan.passes == 1:
            self.monitor.compiled()  # a backward is compiled when it first runs
            self.monitor.start(args)

    def _move(self, state: State, cause: str = "") -> None:
        log.debug("%s: %s", state.name, cause or state.value)
        self.state = state

    def _end_pass(self) -> None:
        was_planned = self.state is State.PLANNED
        is_frugal = all(
            plan is graph.plans[0] for plan, graph in self._pass.plans.items()
        )
        ending = self.monitor.end_pass()
        if ending.old_gradients > self._forecast.old_gradients:
            self._forecast.old_gradients = ending.old_gradients
            self._cache.clear()
        if ending.observation is not None:
            promised = self._pass.decision.peak if was_planned else self._limit
            refutes = ending.peak > max(promised, self._usable) + self._slack // 2
            # A surplus that lasts is part of every pass, and would bar new plans.
            refutes |= 0 < self._pass.surplus == self._last_surplus
            self._last_surplus = self._pass.surplus
            self._forecast.learn(ending.observation, refutes, self._slack)
            self._cache.clear()
            log.debug("measured a peak of %d bytes", ending.peak)
        if ending.observation is not None or self.state is not State.STALE:
            self._move(State.IDLE)
        if ending.ran_out and not is_frugal:
            self.monitor.allowance.retreat()
            self.monitor.warnings.append(words.RAN_OUT)
        if ending.ran_out or self._runs.logits_got_gradients:
            self._forecast.forget()
            self._cache.clear()
        if ending.ran_out:
            self._move(State.STALE, "the device ran out of memory")
        elif ending.state_grew or self._runs.logits_got_gradients:
            self._move(State.STALE, "an optimizer or a backward holds more than before")
        elif ending.was_cut_short and was_planned:
            self._move(State.STALE, "a pass ended early, as after a failed allocation")
        if len(self._cache) > _MOST_CACHED:
            self._cache.clear()
        self._pass = _Pass()
        self._runs.begin_pass()

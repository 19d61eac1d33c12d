"""Which of its graph's plans each run of a pass gets, and which plans are missing."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from ..._graphs.policy.requests import Request, Share
from ..._graphs.prediction.footprint import Values
from ..graphs import Graph, Plan, Slot
from .assignment import assign, Moment, Option
from .forecast import Estimate, NEARLY
from .observation import Interval
from .shares import Demand, divide, rooms_of


MOST_PLANS = 4
# Until PyTorch's default plan is compiled, it is taken to hold this much more.
_DEFAULT_MARGIN = 1.1
# Rooms are rounded down to about this share of the limit, so that they repeat in the
# next process and its compiles come from the cache. So are sizes, up, to these digits.
_GRAINS, _SIZE_DIGITS = 256, 4
# A graph's last plan allows for this much growth.
_HEADROOM = 1.125
# A plan is worth compiling if frugal ones rerun this share of their graph's forwards.
_WORTH_A_COMPILE = 0.1
# As a share of what the default plan saves.
_NEGLIGIBLE_SAVING = 0.01


class Schedule(NamedTuple):
    runs: dict[Slot, tuple[Values, Plan]]
    left: int  # bytes, at the fullest moment

    @property
    def recomputes(self) -> bool:
        return any(_time(plan, sizes) for sizes, plan in self.runs.values())


def schedule(
    estimate: Estimate, limit: int, settled: Mapping[Slot, Plan], is_uniform: bool
) -> Schedule:
    """``is_uniform`` gives all runs of a graph one plan, as checkpoints need."""
    index = {slot: position for position, slot in enumerate(estimate.sizes)}
    plans = {
        slot: [settled[slot]] if slot in settled else _serving(slot[0], sizes)
        for slot, sizes in estimate.sizes.items()
    }
    options = [
        [Option(p.footprint.held(sizes), _time(p, sizes)) for p in plans[slot]]
        for slot, sizes in estimate.sizes.items()
    ]
    moments = []
    for each in estimate.intervals:
        holding = {index[slot] for slot in each.holding}
        if (slot := each.slot) is None:
            moments.append(Moment(limit - each.peak, holding))
        else:
            needs = [_need(each, p, estimate.sizes[slot]) for p in plans[slot]]
            moments.append(Moment(limit - each.start, holding, index[slot], needs))
    choices, left = assign(options, moments)
    chosen = {slot: plans[slot][choice] for slot, choice in zip(plans, choices)}
    if is_uniform:
        by_held = sorted(chosen, key=lambda s: options[index[s]][choices[index[s]]])
        lowest = {slot[0]: chosen[slot] for slot in reversed(by_held)}
        chosen = {slot: settled.get(slot, lowest[slot[0]]) for slot in chosen}
    return Schedule({s: (estimate.sizes[s], chosen[s]) for s in chosen}, left)


def graphs_needing_a_plan(planned: Schedule) -> list[Graph]:
    """Return those for which a further plan might be much quicker."""
    lost: dict[Graph, float] = Counter()  # type: ignore[assignment]
    for (graph, _), (sizes, plan) in planned.runs.items():
        lost[graph] -= _WORTH_A_COMPILE * plan.footprint.forward_time(sizes)
        is_first = len(graph.requests) == 1
        lost[graph] += _time(plan, sizes) * _is_bare(plan, graph, sizes)
        lost[graph] += math.inf if is_first and _time(plan, sizes) else 0
    return [graph for graph, time in lost.items() if time > 0]


def may_add(graph: Graph, request: Request, is_dynamic: bool) -> bool:
    """Say whether the graph has a plan to spare for this request.

    One is reserved for compiling an op-by-op frugal plan, or for PyTorch's default
    plan.
    """
    has_default = any(
        plan.footprint.is_default and not plan.skips_inductor for plan in graph.plans
    )
    if graph.is_pinned or not graph.compile or request in graph.requests:
        return False
    kept = graph.plans[0].skips_inductor
    if request is None:
        return not has_default and len(graph.requests) + kept < MOST_PLANS
    if graph.plans[0].footprint.is_default:
        return False
    kept |= is_dynamic and not has_default
    return len(graph.requests) + kept < MOST_PLANS


def is_last_chance(graph: Graph) -> bool:
    return len(graph.requests) == MOST_PLANS - 1


def instead_of(share: Share, graph: Graph, planned: Schedule) -> list[Request]:
    """Return what to compile for this share, given what earlier ones came to.

    If an even share was too small to spare anything, some runs may still save all.
    """
    sizes, frugal = share.sizes, graph.plans[0].footprint
    is_futile = any(
        (_is_bare(plan, graph, sizes) or _time(plan, sizes) >= frugal.time(sizes))
        and request.limit * NEARLY > share.limit
        for plan in graph.plans
        if isinstance(request := plan.request, Share)
        and request[2:] == share[2:]
        and graph.growth(sizes, request.sizes) <= 1
    )
    if not is_futile:
        return [share]
    repeats = sum(slot[0] is graph for slot in planned.runs) > 1
    fits = not share.own_limit and _wanted(graph, sizes) <= planned.left
    return [None] if repeats and fits else []


def default_plans_fit(estimate: Estimate, limit: int) -> bool:
    most = {g: _wanted(g, sizes) for g, sizes in _largest(estimate.sizes).items()}
    # PyTorch's own backward holds the gradients that ours adds in place.
    return all(_demand(s, limit).left(most) >= s.spared for s in estimate.intervals)


def shares(estimate: Estimate, limit: int) -> tuple[dict[Graph, Share], bool]:
    """Return a request for each graph, and whether the frugal plans meet the limit."""
    tops, grain = (
        _largest(estimate.sizes),
        2 ** max(limit // _GRAINS, 1).bit_length() // 2,
    )
    least = {g: g.plans[0].footprint.held(sizes) for g, sizes in tops.items()}
    most = {g: max(_wanted(g, sizes), least[g]) for g, sizes in tops.items()}
    # What tiles can spare is not counted in a graph's share.
    untiled = {g: g.plans[0].footprint.untiled(sizes) for g, sizes in tops.items()}
    owed = {g: max(most[g] - untiled[g], least[g]) for g in tops}
    halves: dict[Graph, list[Interval]] = {graph: [] for graph in tops}
    for each in estimate.intervals:
        if each.slot and each.phase == "backward":
            halves[each.slot[0]].append(each)
    # Add gradients in place if that spares most of them, or if two copies cannot fit.
    in_place = {
        graph: all(s.spared > s.unspared for s in own)
        or any(max(_demand(s, limit).left(least), 0) < s.spared for s in own)
        for graph, own in halves.items()
        if own
    }
    demands = []
    for each in estimate.intervals:
        *which, at_start, at_peak = _demand(each, limit)
        if each.slot:
            graph = each.slot[0]
            at_start -= _largest_error(graph, each, tops[graph])
            at_start -= each.unspared if in_place.get(graph) else 0
            at_peak -= 0 if in_place.get(graph) else each.spared
        rounded = at_start // grain * grain, at_peak // grain * grain
        demands.append(Demand._make((*which, *rounded)))
    caps = divide(demands, least, owed, most)
    running = {each.running for each in demands}
    requests = {
        graph: Share(
            sizes,
            tuple(rooms_of(graph, demands, caps)),
            any(each.drops_outputs for each in halves[graph]),
            any(each.retains_graph for each in halves[graph]),
            in_place.get(graph, False),
            logits_get_gradients=graph.logits_get_gradients,
        )
        for graph, sizes in tops.items()
        if graph in running
    }
    return requests, all(demand.left(least) >= 0 for demand in demands)


def covering(graph: Graph, seen: list[Values]) -> Values:
    """Return sizes that bound all of these, in every kind of tensor."""
    top = max(seen, key=graph.volume)
    while any(graph.growth(top, sizes) > 1 for sizes in seen):
        top = _grown(top, 1.05)
    return top


def sizes_to_plan_for(graph: Graph, top: Values) -> Values:
    is_last = any(isinstance(request, Share) for request in graph.requests)
    grown = _grown(top, _HEADROOM) if is_last else top
    grains = (2 ** max(size.bit_length() - _SIZE_DIGITS, 0) for _, size in grown)
    return tuple((s, size + -size % grain) for (s, size), grain in zip(grown, grains))


def _grown(sizes: Values, factor: float) -> Values:
    return tuple((s, math.ceil(n * factor ** (1 / len(sizes)))) for s, n in sizes)


def _largest(sizes: Mapping[Slot, Values]) -> dict[Graph, Values]:
    seen: dict[Graph, dict[Values, None]] = {}
    for (graph, _), each in sizes.items():
        seen.setdefault(graph, {})[each] = None
    return {graph: covering(graph, list(each)) for graph, each in seen.items()}


def _serving(graph: Graph, sizes: Values) -> list[Plan]:
    """Under ``peak_limit``, a share's plan holds only up to the share's sizes.

    A plan with no room for the logits' gradient holds only until they get one.
    """
    frugal, *others = graph.plans[: 1 if graph.is_pinned else None]
    if graph.logits_get_gradients:
        others = [plan for plan in others if not plan.footprint.logits_width]
    return [
        plan
        for plan in (frugal, *others)
        if not (isinstance(request := plan.request, Share) and request.own_limit)
        or graph.growth(request.sizes, sizes) <= 1
    ]


def _is_bare(plan: Plan, graph: Graph, sizes: Values) -> bool:
    """Say whether it saves what the frugal plan does, though perhaps with no tiles."""
    own, frugal = plan.footprint, graph.plans[0].footprint
    gained = own.held(sizes) - frugal.held(sizes)
    return gained <= _NEGLIGIBLE_SAVING * frugal.held_by_default(sizes)


def _time(plan: Plan, sizes: Values) -> float:
    footprint = plan.footprint
    unfused = footprint.forward_time(sizes) + 1 if plan.skips_inductor else 0
    return unfused + (0 if footprint.is_default else footprint.time(sizes) + 1)


def _need(interval: Interval, plan: Plan, sizes: Values) -> int:
    """Return the footprint's prediction, corrected by measured errors.

    An overestimate is trusted only near the sizes at which it was measured.
    """
    assert interval.slot is not None
    graph, errors = interval.slot[0], []
    for (phase, measured_at), error in plan.errors.items():
        if phase == interval.phase:
            growth = graph.growth(measured_at, sizes)
            if error > 0:
                errors.append(error * max(growth, 1))
            elif growth <= NEARLY and not plan.footprint.depends_on_data:
                errors.append(error * min(growth, 1) ** 2)
    return interval.need(plan, sizes) + int(
        max(errors) if errors else _largest_error(graph, interval, sizes)
    )


def _largest_error(graph: Graph, interval: Interval, sizes: Values) -> int:
    """Return the most that any plan of the graph took beyond its prediction."""
    errors = (
        error * max(graph.growth(measured_at, sizes), 1)
        for plan in graph.plans
        for (phase, measured_at), error in plan.errors.items()
        if phase == interval.phase
    )
    return int(max([0, *errors]))


def _demand(interval: Interval, limit: int) -> Demand:
    copies = Counter(graph for graph, _ in interval.holding)
    rooms = limit - interval.start, limit - interval.peak
    return Demand(interval.phase, interval.slot and interval.slot[0], copies, *rooms)


def _wanted(graph: Graph, sizes: Values) -> int:
    footprint = graph.plans[0].footprint
    if graph.is_pinned or footprint.is_default:
        return footprint.held(sizes)
    saved = int(footprint.held_by_default(sizes) * _DEFAULT_MARGIN)
    return saved + footprint.untiled(sizes)

"""The planner on plain data, against a step that is played out tensor by tensor."""

import dataclasses
import itertools
import random

import pytest
from hypothesis import given, settings, strategies as st

from torch_overlay._graphs.planner.checked import checked_within
from torch_overlay._graphs.planner.liveness import simulate
from torch_overlay._graphs.planner.op_graph import Op, OpGraph
from torch_overlay._graphs.planner.other_memory import Load, OtherMemory
from torch_overlay._graphs.planner.search import Planner
from torch_overlay._graphs.planner.sweeps import plan_for_budget
from torch_overlay._graphs.policy.requests import among
from torch_overlay.solver import dp_knapsack_sliding_hirschberg


seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def random_step(seed, length):
    """A chain with skips. Op i makes tensor i, and the backward mirrors the forward."""
    rng = random.Random(seed)
    ops = []
    for index in range(length):
        reads = {index - 1, index - rng.choice([1, 1, 3])} & set(range(index))
        cost = rng.choice([0, 10, 30])
        ops.append(Op(tuple(sorted(reads)), (index,), True, cost, time=cost or 2))
    sizes = [rng.choice([4, 4, 16]) for _ in range(length - 1)] + [1]
    for index in reversed(range(length)):
        gradient = [len(ops) - 1] if len(ops) > length else []
        needed = ops[index].reads if ops[index].cost else (index,)
        ops.append(Op((*gradient, *needed), (len(ops),), False))
        sizes.append(sizes[max(index - 1, 0)])
    return OpGraph(
        sizes=sizes,
        ops=ops,
        backward_start=length,
        outputs=frozenset([length - 1]),
        gradients=frozenset([len(ops) - 1]),
        backward_effects=frozenset(),
        saveable=frozenset(range(length)),
        required=frozenset(),
    )


def with_other_memory(seed, length):
    rng = random.Random(seed)
    copies = rng.choice([0, 1, 5])
    loads = (
        Load("forward", copies, rng.randrange(30)),
        Load("between", copies + 1, rng.randrange(90)),
        Load("backward", copies, rng.randrange(30)),
        Load("backward", 0, rng.randrange(60)),
    )
    other_memory = OtherMemory(loads, rng.random() < 0.5, rng.random() < 0.3)
    return dataclasses.replace(random_step(seed, length), other_memory=other_memory)


def played_out(graph, saved):
    """Return the peak and the cost, by asking at each op what is still to be read."""
    order = [(index, "forward") for index in range(graph.backward_start)]

    def copy_of(tensor, phase):
        return tensor, "forward" if tensor in saved else phase

    def lacking(index):
        missing = [
            t for t in graph.ops[index].reads if copy_of(t, "backward") not in order
        ]
        return {index}.union(*map(lacking, missing))

    for root in range(graph.backward_start, len(graph.ops)):
        order += [(index, "backward") for index in sorted(lacking(root))]
    peak = 0
    for now in range(len(order)):
        wanted = {
            copy_of(t, phase) for i, phase in order[now:] for t in graph.ops[i].reads
        }
        wanted |= {order[now], *((t, "forward") for t in graph.outputs)}
        peak = max(peak, sum(graph.sizes[t] for t, _ in wanted & {*order[: now + 1]}))
    return peak, sum(graph.ops[i].cost for i, phase in order if phase == "backward")


def planner_for(graph):
    return Planner(
        graph, lambda: graph.read_by_backward, dp_knapsack_sliding_hirschberg
    )


@seeded
@given(st.integers(0, 10**6), st.sets(st.integers(0, 9)))
def test_the_simulation_matches_a_played_out_step(seed, saved):
    graph = random_step(seed, 10)
    plan = simulate(graph, saved)
    assert (plan.peak, plan.cost) == played_out(graph, saved)


@pytest.mark.slow
@seeded
@given(st.integers(0, 10**6))
def test_a_lower_budget_never_gives_a_higher_peak(seed):
    planner = planner_for(random_step(seed, 30))
    plans = [plan_for_budget(planner, step / 13) for step in range(14)]
    peaks = [plan.peak for plan in plans]
    assert peaks == sorted(peaks)
    assert (plans[0], plans[-1]) == (planner.lowest, planner.default)


@seeded
@given(st.integers(0, 10**6), st.integers(0, 300))
def test_a_limit_is_met_or_gives_the_lowest_plan(seed, limit):
    planner = planner_for(random_step(seed, 30))
    plan = planner.within(limit)
    assert plan.peak <= max(limit, planner.lowest.peak)
    assert limit < planner.default.peak or plan.cost == 0


@pytest.mark.parametrize("make, spacing", [(random_step, 4), (with_other_memory, 8)])
def test_plans_are_close_to_brute_force(make, spacing):
    peaks, costs = [], []
    for seed in range(25):
        graph = make(seed, 10)
        subsets = (itertools.combinations(range(10), n) for n in range(11))
        plans = [simulate(graph, set(s)) for s in itertools.chain(*subsets)]
        planner = planner_for(graph)
        peaks.append(planner.lowest.peak / min(plan.peak for plan in plans))
        for limit in range(planner.lowest.peak, planner.default.peak, spacing):
            best = min(plan.time for plan in plans if plan.peak <= limit)
            assert planner.within(limit).peak <= limit
            costs.append((planner.within(limit).time - best) / graph.forward_time)
    assert sum(peaks) / len(peaks) < 1.03
    assert sum(costs) / len(costs) < 0.03


@seeded
@given(st.integers(0, 10**6), st.integers(40, 300), st.floats(0.7, 1.4))
def test_a_checked_plan_fits_whenever_the_lowest_does(seed, limit, error):
    def true_peak(plan):
        return int(plan.peak * error) + len(plan.saved) % 3

    planner = planner_for(random_step(seed, 30))
    plan = checked_within(planner, limit, true_peak)
    assert true_peak(plan) <= max(limit, true_peak(planner.lowest))


@seeded
@given(st.integers(0, 10**6), st.sets(st.integers(0, 8)), st.integers(2, 6))
def test_each_further_run_adds_what_it_saves(seed, saved, runs):
    alone = random_step(seed, 10)
    plan = simulate(dataclasses.replace(alone, other_memory=among(runs)), saved)
    held = sum(alone.sizes[tensor] for tensor in plan.saved - alone.outputs)
    assert plan.peak == played_out(alone, saved)[0] + (runs - 1) * held


@seeded
@given(st.integers(0, 10**6), st.sets(st.integers(0, 8)))
def test_a_retained_graph_ends_with_all_that_it_saved(seed, saved):
    alone = random_step(seed, 10)
    graph = dataclasses.replace(alone, other_memory=OtherMemory(retains_graph=True))
    plan, last = simulate(graph, saved), alone.ops[-1]
    live = plan.saved | alone.outputs | {*last.reads, *last.makes}
    assert plan.memory[-1] == sum(alone.sizes[tensor] for tensor in live)


def test_a_check_that_finds_room_spends_it():
    planner = planner_for(random_step(0, 30))
    limit = planner.lowest.peak
    plan = checked_within(planner, limit, lambda plan: plan.peak // 2)
    assert plan.cost < planner.within(limit).cost


def test_a_fused_tensor_takes_no_room_but_keeps_its_operand():
    ops = [
        Op((), (0,), True),
        Op((0,), (1,), True),
        Op((), (2,), True),
        Op((1, 2), (3,), True),
    ]
    graph = dataclasses.replace(
        random_step(0, 4),
        sizes=[1, 10, 100, 1000],
        ops=ops,
        gradients=frozenset(),
    )
    fused = dataclasses.replace(graph, fused_in_forward=frozenset([1]))
    assert simulate(graph, set()).memory == [1, 11, 110, 1110]
    assert simulate(fused, set()).memory == [1, 1, 101, 1101]


def test_the_default_plan_is_checked_when_it_may_truly_be_the_lowest():
    planner = planner_for(random_step(0, 30))
    # One huge gradient dwarfs all that a plan can change.
    sizes = [*planner.graph.sizes[:-1], 10**4]
    planner = planner_for(dataclasses.replace(planner.graph, sizes=sizes))

    def true_peak(plan):
        return plan.peak + 500 * (not planner.is_default(plan))

    assert checked_within(planner, 1, true_peak) is planner.default

"""The arithmetic of sharing a limit, against brute force."""

import itertools
import random

import pytest

from torch_overlay._step.budget.assignment import assign, Moment, Option
from torch_overlay._step.budget.shares import Demand, divide, rooms_of


def a_pass(choices, runs, most_options):
    """Runs that stack up in a forward, and unwind in a backward."""
    options = [
        [
            Option(choices.randint(0, 30), choices.randint(0, 30))
            for _ in range(choices.randint(1, most_options))
        ]
        for _ in range(runs)
    ]
    room = choices.randint(10, 30 * runs)
    moments = [Moment(room - choices.randint(0, 20), range(runs))]
    for run in [*range(runs)] * 2:
        needs = [each.held + choices.randint(0, 15) for each in options[run]]
        moments.append(Moment(room, range(run), run, needs))
    return options, moments


def left_at(options, moments, chosen):
    return [
        room
        - sum(options[run][chosen[run]].held for run in holding)
        - (0 if running is None else needs[chosen[running]])
        for room, holding, running, needs in moments
    ]


def time_of(options, chosen):
    return sum(each[index].time for each, index in zip(options, chosen))


def fitting(options, moments):
    every = itertools.product(*(range(len(each)) for each in options))
    return [each for each in every if min(left_at(options, moments, each)) >= 0]


def test_what_the_frugal_options_fit_is_fitted_and_no_run_could_be_quicker():
    tight = 0
    for seed in range(400):
        options, moments = a_pass(random.Random(seed), 4, 3)
        chosen, left = assign(options, moments)
        assert left == min(left_at(options, moments, chosen))
        frugal = tuple(each.index(min(each)) for each in options)
        if frugal not in (feasible := fitting(options, moments)):
            continue
        assert tuple(chosen) in feasible, seed
        for other in feasible:
            if sum(a != b for a, b in zip(other, chosen)) == 1:
                assert time_of(options, chosen) <= time_of(options, other), seed
        tight += time_of(options, chosen) > sum(min(o.time for o in e) for e in options)
    assert tight > 30


@pytest.mark.parametrize("seed", range(60))
def test_with_two_options_and_one_tight_moment_the_choice_is_the_best(seed):
    choices = random.Random(seed)
    options = [
        [Option(low, choices.randint(1, 99)), Option(low + choices.randint(1, 99), 0)]
        for low in choices.choices(range(20), k=8)
    ]
    moments = [Moment(choices.randint(160, 600), range(8))]
    best = min(time_of(options, each) for each in fitting(options, moments))
    assert time_of(options, assign(options, moments)[0]) == best


def test_of_like_runs_the_last_get_the_quick_option():
    options = [[Option(1, 5), Option(10, 0)]] * 6
    assert assign(options, [Moment(30, range(6))]) == ([0, 0, 0, 0, 1, 1], 6)


def test_a_moment_that_nothing_fits_gets_no_fuller():
    options = [[Option(5, 5), Option(10, 0)]] * 2
    assert assign(options, [Moment(1, [0]), Moment(99, [0, 1])]) == ([0, 1], -4)


def demands_of(choices, graphs):
    runs = [choices.choice(graphs) for _ in range(6)] + graphs
    demands, room = [], choices.randint(100, 900)
    for phase, index in itertools.product(("forward", "backward"), range(len(runs))):
        copies = {g: runs[:index].count(g) for g in graphs if g in runs[:index]}
        at_start = room - choices.randint(0, 30)
        at_peak = at_start - choices.randint(0, 30)
        demands.append(Demand(phase, runs[index], copies, at_start, at_peak))
    everyone = {graph: runs.count(graph) for graph in graphs}
    return [*demands, Demand("between", None, everyone, room, room)]


@pytest.mark.parametrize("seed", range(100))
def test_shares_fit_together_and_their_rooms_imply_every_demand(seed):
    choices, graphs = random.Random(seed), ["a", "b", "c"]
    demands = demands_of(choices, graphs)
    least = {graph: choices.randint(0, 4) for graph in graphs}
    owed = {graph: least[graph] + choices.randint(0, 80) for graph in graphs}
    most = {graph: owed[graph] + choices.randint(0, 80) for graph in graphs}
    caps = divide(demands, least, owed, most)
    assert all(least[graph] <= caps[graph] <= most[graph] for graph in graphs)
    assert demands[-1].left(caps) >= 0
    if all(demand.left(most) >= 0 for demand in demands):
        assert caps == most
    for graph in graphs:
        rooms = rooms_of(graph, demands, caps)
        for held, phase in itertools.product(range(0, 160, 7), ("forward", "backward")):
            planned = (r.bytes - r.copies * held for r in rooms if r.phase == phase)
            true = (
                d.at_start - d.taken({**caps, graph: held})
                for d in demands
                if (d.running, d.phase) == (graph, phase)
            )
            assert min(planned) == min(true)

"""The solver against brute force, a textbook table and published optima."""

import itertools
import json
import math
import pickle
import random
import re
import warnings
from unittest import mock

import pytest
from benchmarks.solver_cases import MODELS
from hypothesis import given, settings, strategies as st
from support import ROOT

from torch_overlay._solver import knapsack_hirschberg as basic
from torch_overlay._solver.knapsack_general import DenseRows, GeneralSolver
from torch_overlay.solver import dp_knapsack_sliding_hirschberg as solve


PUBLIC = ROOT.parent / "shared/instances/public"
seeded = settings(max_examples=250, derandomize=True, deadline=None, database=None)
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def brute_force(memory, runtime, budget):
    return max(
        math.fsum(itertools.compress(runtime, picks))
        for picks in itertools.product((0, 1), repeat=len(memory))
        if math.fsum(itertools.compress(memory, picks)) <= budget * (1 + 1e-12)
    )


def full_table(sizes, values, capacity):
    """Return the best value, and the least size that reaches it."""
    best = [0] * (capacity + 1)
    for size, value in zip(sizes, values):
        best = best[:size] + [max(a, b + value) for a, b in zip(best[size:], best)]
    return best[-1], best.index(best[-1])


def checked(memory, runtime, budget, **options):
    """Solve, and assert everything in the contract but optimality."""
    value, saved, recomputable = solve(memory, runtime, budget, **options)
    assert saved == sorted(saved)
    assert recomputable == sorted(recomputable, reverse=True)
    assert sorted(saved + recomputable) == list(range(len(memory)))
    assert type(value) is float
    assert value == math.fsum(runtime[i] for i in saved)
    assert math.fsum(memory[i] for i in saved) <= budget * (1 + 1e-12)
    assert all(runtime[i] > 0 for i in saved)
    last_saved = {(memory[i], runtime[i]): i for i in saved}
    assert all(i > last_saved.get((memory[i], runtime[i]), -1) for i in recomputable)
    return value, saved


@st.composite
def problems(draw, sizes, runtimes, most_items=10):
    kinds = draw(st.lists(st.tuples(sizes, runtimes), min_size=1, max_size=most_items))
    repeats = st.lists(st.sampled_from(kinds), max_size=most_items - len(kinds))
    memory, runtime = map(list, zip(*draw(st.permutations(kinds + draw(repeats)))))
    subset = sum(size for size in memory if draw(st.booleans()))
    return memory, runtime, subset * draw(st.sampled_from([1, 1, 0.9, 1.1]))


@st.composite
def correlated_problems(draw):
    """Values close to sizes defeat the bound, so that rows get built."""
    rng = random.Random(draw(st.integers(0, 2**32)))
    largest = draw(st.sampled_from([12, 60, 200]))
    kinds = []
    rate, noise = draw(st.sampled_from([(1, 0), (1, 3), (7, 9), (0.2, 1)]))
    for _ in range(draw(st.integers(2, 14))):
        size = rng.randint(largest // 4, largest)
        value = math.ceil(size * rate) + rng.randint(0, noise)
        kinds += [(size, value)] * rng.choice([1, 1, 2, 5])
    sizes, values = map(list, zip(*kinds))
    return sizes, values, rng.randint(0, sum(sizes))


def dense_rows_only():
    return mock.patch.object(GeneralSolver, "most_points", 0)


@seeded
@given(problems(st.integers(0, 30), st.integers(-2, 30)))
def test_small_integers_match_brute_force(problem):
    assert checked(*problem)[0] == brute_force(*problem)


@seeded
@given(problems(st.floats(0, 1), st.sampled_from([1, 2, 10**9, 3 * 10**9, 7 * 10**14])))
def test_flop_like_runtimes_match_brute_force_exactly(problem):
    assert checked(*problem)[0] == brute_force(*problem)


@seeded
@given(problems(st.floats(0, 1e300), st.floats(-1, 1e300)))
def test_any_floats_match_brute_force(problem):
    assert checked(*problem)[0] == pytest.approx(brute_force(*problem), 1e-12, 0)


@seeded
@given(correlated_problems(), st.booleans())
def test_every_row_form_finds_the_best_value_in_the_least_size(problem, dense):
    points = 0 if dense else GeneralSolver.most_points
    with mock.patch.object(GeneralSolver, "most_points", points):
        value, saved = checked(*problem)
    assert (value, sum(problem[0][i] for i in saved)) == full_table(*problem)


@seeded
@given(correlated_problems(), st.floats(1e-9, 1e9))
def test_units_do_not_change_the_plan(problem, unit):
    sizes, values, capacity = problem
    fractions = [size / unit for size in sizes]
    assert checked(fractions, values, capacity / unit) == checked(*problem)


@seeded
@given(correlated_problems(), st.integers(0, 8), st.sampled_from([0, 16, 200]))
def test_a_limited_plan_fits_and_its_stated_gap_is_true(problem, points, cells):
    optimum = full_table(*problem)[0]
    limits = {"most_points": points, "most_cells": cells}
    with mock.patch.multiple(GeneralSolver, **limits):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            value, _ = checked(*problem)
        assert checked(*problem, exact=True)[0] == optimum
    assert len(caught) <= 1
    gap = float(re.search(r"within (\S+)", str(caught[0].message))[1]) if caught else 0
    assert value >= optimum * (1 - gap)


@seeded
@given(problems(st.floats(0, 1e300), st.floats(-1, 1e300)))
def test_the_first_patchs_solver_matches_brute_force(problem):
    value = basic.dp_knapsack_sliding_hirschberg(*problem)[0]
    assert value == pytest.approx(brute_force(*problem), 1e-12, 0)


@seeded
@given(correlated_problems(), st.sampled_from([0, 2, 8, 10**6]))
def test_the_first_patchs_solver_is_exact_or_states_a_true_gap(problem, points):
    with (
        mock.patch.object(basic.Solver, "most_points", points),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        value, saved, _ = basic.dp_knapsack_sliding_hirschberg(*problem)
    size, best = sum(problem[0][i] for i in saved), full_table(*problem)
    gap = float(re.search(r"within (\S+)", str(caught[0].message))[1]) if caught else 0
    assert size <= problem[2] and value >= best[0] * (1 - gap)
    assert points < 10**6 or ((value, size), caught) == (best, [])


@pytest.mark.parametrize("rate, by_size", [(5, True), (0.2, False)])
def test_dense_rows_take_the_narrower_index(rate, by_size):
    sizes = [53, 61, 71, 83, 97, 101, 113]
    values = [int(size * rate) + 1 for size in sizes]
    row = DenseRows._row
    spy = mock.patch.object(DenseRows, "_row", autospec=True, side_effect=row)
    with dense_rows_only(), spy as built:
        assert checked(sizes, values, 300)[0] == brute_force(sizes, values, 300)
    assert built.call_args_list[0].args[0].by_size is by_size


def test_the_main_path_slides_rows_and_splits():
    slide = mock.patch.object(
        basic.Split, "slide", autospec=True, side_effect=basic.Split.slide
    )
    with slide as slid, mock.patch.object(basic, "Split", wraps=basic.Split) as split:
        assert solve([6, 5, 5, 4], [9, 7, 7, 4], 10)[1] == [1, 2]
    assert slid.called
    assert split.call_count > 1


def test_the_work_limit_warns_once_with_a_plan_that_fits():
    rng = random.Random(0)
    sizes = [rng.random() for _ in range(200)]
    with (
        mock.patch.object(GeneralSolver, "work_left", 10**7),
        pytest.warns(RuntimeWarning, match="exact=True") as caught,
    ):
        value, _ = checked(sizes, sizes, 30.0)
    assert len(caught) == 1
    assert value > 29.97


def test_a_plan_just_past_the_slack_is_refused():
    limit = 1 + 1e-12
    assert solve([0.5, limit - 0.5], [1, 1], 1.0)[1] == [0, 1]
    assert solve([0.5, math.nextafter(limit, 2) - 0.5], [1, 1], 1.0)[1] == [0]


def test_runtimes_whose_sum_overflows():
    assert solve([1, 1, 1], [1e308] * 3, 2) == (math.inf, [0, 1], [2])


def instances(folder):
    paths = sorted(folder.glob("*.json"))
    absent = pytest.mark.skip(reason="shared/instances/public is not beside the repo")
    return [pytest.param(p, id=p.stem) for p in paths] or [
        pytest.param(None, marks=absent if folder is PUBLIC else ())
    ]


@pytest.mark.parametrize("path", instances(MODELS))
def test_models_are_optimal_in_fractions_and_in_bytes(path):
    model = json.loads(path.read_text())
    unit = model["bytes"][0] / model["memory"][0]
    for budget, optimum in model["optimum"].items():
        plan = checked(model["memory"], model["runtime"], float(budget))
        assert plan[0] == optimum
        assert plan == checked(model["bytes"], model["runtime"], float(budget) * unit)
        arguments = model["memory"], model["runtime"], float(budget)
        assert basic.dp_knapsack_sliding_hirschberg(*arguments)[0] == optimum


@pytest.mark.parametrize("path", instances(PUBLIC))
def test_published_optima(path):
    problem = json.loads(path.read_text())
    memory = [weight / 10_000 for weight in problem["weights"]]
    arguments = memory, problem["values"], problem["capacity"] / 10_000
    if problem["capacity"] <= 10**6:
        # One optimum is published to four decimals.
        assert checked(*arguments)[0] == pytest.approx(problem["optimum"], 0, 1e-4)
    else:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)
            assert checked(*arguments)[0] >= problem["optimum"] * 0.999


def test_a_pickle_names_the_public_module():
    stored = pickle.dumps(solve, protocol=0)
    assert stored.startswith(b"ctorch_overlay.solver\n")
    assert pickle.loads(stored) is solve

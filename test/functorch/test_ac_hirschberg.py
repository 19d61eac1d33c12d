# Owner(s): ["module: functorch"]
import itertools
import math
import random
from unittest import mock

import torch
from torch._functorch import config, partitioners
from torch._functorch._activation_checkpointing import knapsack
from torch.testing._internal.common_utils import run_tests, TestCase


SOLVER = "dp_knapsack_sliding_hirschberg"


def solve(*problem, **options):
    return getattr(knapsack, SOLVER)(*problem, **options)


def limits(**values):
    solver = getattr(knapsack, SOLVER).__globals__["Solver"]
    return mock.patch.multiple(solver, **values)


class TestHirschbergSolver(TestCase):
    def assertSaves(self, problem, expected):
        value, saved, recomputable = solve(*problem)
        rest = [i for i in reversed(range(len(problem[0]))) if i not in expected]
        self.assertEqual((saved, recomputable), (expected, rest))
        self.assertIs(type(value), float)
        total = math.fsum(problem[1][i] for i in expected)
        self.assertEqual(value, total, atol=0, rtol=0)

    def test_small_sizes_do_not_round_to_zero(self):
        self.assertSaves(([4e-5] * 1000, [1] * 1000, 0.01), list(range(250)))

    def test_sizes_do_not_round_up(self):
        self.assertSaves(([6e-5] * 1000, [1] * 1000, 0.06), list(range(1000)))

    def test_cheap_item_counts_beside_a_costly_one(self):
        self.assertSaves(([0.1, 0.1], [1e12, 1], 0.5), [0, 1])

    def test_sizes_in_bytes(self):
        self.assertSaves(([2e6, 3e6, 4e6], [2, 3, 5], 6e6), [0, 2])

    def test_value_is_that_of_the_saved_items(self):
        self.assertSaves(([0.4, 0.27, 0.04, 0.2], [23, 6, 18, 19], 0.63), [1, 2, 3])

    def test_float_noise_fits(self):
        self.assertSaves(([1 / 6] * 3, [1] * 3, 0.5), [0, 1, 2])
        self.assertSaves(([0.1, 0.2], [1, 1], 0.3), [0, 1])

    def test_ties(self):
        self.assertSaves(([1, 1, 1], [2, 2, 2], 2), [0, 1])
        self.assertSaves(([0.5, 1.5, 2.0], [1, 2, 3], 2.0), [0, 1])
        self.assertSaves(([3, 2], [5, 5], 4), [1])

    def test_extreme_budgets(self):
        self.assertSaves(([], [], 1), [])
        self.assertSaves(([0, 1], [1, 1], 0), [0])
        self.assertSaves(([1, 0, 2, 3], [1, 0, -1, 4], math.inf), [0, 3])

    def test_bad_input_names_its_cause(self):
        for problem, message in [
            (([0.2, 0.3], [2, 3, 5], 0.6), "memory has 2 items but runtime has 3"),
            (([1, math.nan], [1, 1], 1), r"memory\[1\]"),
            (([1, math.inf], [1, 1], 1), r"memory\[1\]"),
            (([1, 1, -1], [1, 1, 1], 1), r"memory\[2\]"),
            (([1, 1], [math.nan, 1], 1), r"runtime\[0\]"),
            (([1, 1], [1, -math.inf], 1), r"runtime\[1\]"),
            (([1], [1], -1), "max_memory"),
            (([1], [1], math.nan), "max_memory"),
        ]:
            with self.assertRaisesRegex(ValueError, message):
                solve(*problem)

    def test_limit_of_work_warns_with_a_plan_that_fits(self):
        rng = random.Random(0)
        sizes = [rng.random() for _ in range(200)]
        with limits(work_left=10**7), self.assertWarnsRegex(RuntimeWarning, "within"):
            value, saved, _ = solve(sizes, sizes, 30.0)
        self.assertLessEqual(math.fsum(sizes[i] for i in saved), 30.0 * (1 + 1e-12))
        self.assertGreater(value, 29.9)

    def test_general_bad_input_names_its_cause(self):
        for problem, message in [
            (([1, "2"], [1, 1], 1), r"memory\[1\]"),
            (([1], [1], None), "max_memory"),
            (([1], [1], "1"), "max_memory"),
            (([1], [1], 10**400), "max_memory"),
            ((torch.ones(2, 2), [1, 1], 1), "memory must have one dimension"),
        ]:
            with self.assertRaisesRegex(ValueError, message):
                solve(*problem)

    def test_general_units_do_not_change_the_plan(self):
        rng = random.Random(0)
        for _ in range(50):
            sizes = [rng.randint(3, 12) for _ in range(12)]
            budget, fractions = rng.randint(1, sum(sizes)), [n / 7 for n in sizes]
            self.assertEqual(
                solve(fractions, sizes, budget / 7), solve(sizes, sizes, budget)
            )

    def test_general_dense_rows_finish_what_sparse_ones_cannot(self):
        sizes = [53, 61, 71, 83, 97, 101, 113]
        # Rows are indexed by size or by value, whichever is narrower.
        for rate in (5, 0.2):
            problem = sizes, [int(size * rate) + 1 for size in sizes], 300
            expected = solve(*problem)
            with limits(most_points=0):
                self.assertEqual(solve(*problem), expected)

    def test_general_exact_lifts_the_limits(self):
        with limits(work_left=0):
            plan = solve([6, 5, 5, 4], [9, 7, 7, 4], 10, exact=True)
        self.assertEqual(plan, (14.0, [1, 2], [3, 0]))

    def test_general_coarsening_narrows_the_gap(self):
        sizes = [10**9 + 1, 6 * 10**8 + 7, 6 * 10**8 + 11]
        values = [11 * 10**8 + 3, 6 * 10**8 + 1, 6 * 10**8 + 2]
        with limits(most_points=0), self.assertWarnsRegex(RuntimeWarning, "e-0"):
            self.assertEqual(solve(sizes, values, 13 * 10**8)[1], [1, 2])

    def test_general_modes_and_defaults_change_nothing(self):
        from torch._subclasses.fake_tensor import FakeTensorMode

        # Even sizes under an odd budget defeat the bound, so tensor rows are built.
        sizes = [*range(100, 400, 2), 5001]
        problem = torch.tensor(sizes), sizes, 5003
        expected = solve(*problem)
        self.assertEqual(expected[0], 5002)
        with FakeTensorMode():
            self.assertEqual(solve(*problem), expected)
        with torch.device("meta"):
            self.assertEqual(solve(*problem), expected)
        self.addCleanup(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float16)
        self.assertEqual(solve(*problem), expected)

    def test_tuples_and_tensors(self):
        for kind in (tuple, torch.tensor, lambda x: torch.tensor(x).numpy()):
            plan = solve(kind([2, 3, 4]), kind([2.0, 3.0, 5.0]), 6)
            self.assertEqual(plan, (7.0, [0, 2], [1]))

    def test_matches_brute_force(self):
        rng = random.Random(0)
        for _ in range(200):
            memory = [rng.random() for _ in range(8)]
            runtime = [rng.choice([1, 10**9 * rng.randint(1, 9)]) for _ in memory]
            budget = rng.random() * sum(memory)
            best = max(
                sum(itertools.compress(runtime, picks))
                for picks in itertools.product((0, 1), repeat=len(memory))
                if sum(itertools.compress(memory, picks)) <= budget
            )
            value, saved, _ = solve(memory, runtime, budget)
            self.assertEqual(value, best, atol=0, rtol=0)
            self.assertLessEqual(sum(memory[i] for i in saved), budget)

    def test_whole_plans_for_a_decoder(self):
        # Two layers of q, k, v, out, gate, up, down and a norm's statistics.
        widths = [64, 16, 16, 64, 224, 224, 64, 1] * 2
        flops = [64, 16, 16, 64, 224, 224, 224, 0] * 2
        memory = [width / sum(widths) for width in widths]
        runtime = [max(count * 2**20, 1) for count in flops]
        plans = [f"{b}: {solve(memory, runtime, b)[1]}" for b in (0.05, 0.12, 0.3, 0.6)]
        self.assertExpectedInline(
            "\n".join(plans),
            """\
0.05: [6, 7, 15]
0.12: [1, 2, 6, 7, 14]
0.3: [0, 1, 3, 6, 7, 8, 11, 14, 15]
0.6: [4, 5, 6, 7, 12, 14, 15]""",
        )


class TestHirschbergInPartitioner(TestCase):
    @config.patch(activation_memory_budget=0.3, activation_memory_budget_solver=SOLVER)
    def test_config_selects_the_solver(self):
        def chain(x, weights):
            for weight in weights:
                x = (x @ weight).cos()
            return x.sum()

        x = torch.randn(64, 8)
        weights = [torch.randn(8, 8, requires_grad=True) for _ in range(8)]
        torch.compiler.reset()
        solver = getattr(partitioners, SOLVER)
        with mock.patch.object(partitioners, SOLVER, wraps=solver) as spy:
            loss = torch.compile(chain, backend="aot_eager")(x, weights)
        spy.assert_called_once()
        self.assertEqual(
            torch.autograd.grad(loss, weights),
            torch.autograd.grad(chain(x, weights), weights),
        )


if __name__ == "__main__":
    run_tests()

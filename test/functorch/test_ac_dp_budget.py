# Owner(s): ["module: functorch"]
import random

from torch._functorch._activation_checkpointing.knapsack import dp_knapsack
from torch.testing._internal.common_utils import run_tests, TestCase


class TestDpBudget(TestCase):
    def test_sizes_that_round_to_zero_are_not_free(self):
        value, saved, recomputable = dp_knapsack([4e-5] * 1000, [1.0] * 1000, 0.01)
        self.assertEqual((value, len(saved), len(recomputable)), (250, 250, 750))

    def test_the_least_valuable_bytes_are_dropped(self):
        memory, runtime = [0.5, 4e-5, 0.0, 4e-5], [100.0, 1e-3, 1.0, 2e-3]
        self.assertEqual(dp_knapsack(memory, runtime, 0.50004)[1:], ([0, 2, 3], [1]))

    def test_an_exact_fit_is_kept(self):
        self.assertEqual(dp_knapsack([0.1, 0.2], [1.0, 1.0], 0.3)[1], [0, 1])

    def test_random_plans_fit(self):
        rng = random.Random(0)
        for _ in range(50):
            memory = [rng.random() * rng.choice([1e-4, 0.05]) for _ in range(40)]
            runtime = [float(rng.randint(1, 20)) for _ in memory]
            budget = rng.random() * sum(memory)
            value, saved, recomputable = dp_knapsack(memory, runtime, budget)
            self.assertLessEqual(sum(memory[i] for i in saved), budget)
            self.assertEqual(sorted(saved + recomputable), list(range(40)))
            self.assertEqual(value, sum(runtime[i] for i in saved))


if __name__ == "__main__":
    run_tests()

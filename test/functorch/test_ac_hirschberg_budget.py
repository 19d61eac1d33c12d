# Owner(s): ["module: functorch"]
import random

from torch._functorch._activation_checkpointing import knapsack
from torch.testing._internal.common_utils import run_tests, TestCase


class TestHirschbergBudget(TestCase):
    def test_split_does_not_add_capacity(self):
        _, saved, recomputable = knapsack.dp_knapsack_sliding_hirschberg(
            [1e-4] * 3, [1.0] * 3, 1e-4
        )
        self.assertEqual((len(saved), len(recomputable)), (1, 2))

    def test_random_plans_fit(self):
        rng = random.Random(0)
        for _ in range(100):
            units = [rng.randint(1, 8) for _ in range(12)]
            runtime = [float(rng.randint(1, 20)) for _ in units]
            capacity = rng.randint(1, sum(units))
            _, saved, _ = knapsack.dp_knapsack_sliding_hirschberg(
                [size / 10_000 for size in units], runtime, capacity / 10_000
            )
            self.assertLessEqual(sum(units[i] for i in saved), capacity)


if __name__ == "__main__":
    run_tests()

# Owner(s): ["module: functorch"]
import torch
import torch.nn.functional as F
from torch._functorch import config
from torch.testing._internal.common_utils import run_tests, TestCase
from torch.utils.checkpoint import checkpoint


NOISES = {
    "dropout": lambda x: F.dropout(x, 0.5),
    "uniform": lambda x: x * torch.rand_like(x),
    "normal": lambda x: x * torch.randn(x.shape),
    "mask": lambda x: x * (torch.rand_like(x) > 0.5),
}


class TestRandomDraws(TestCase):
    def assertBackwardSeesTheDraws(self, noise, budget, backend="aot_eager"):
        def loss(x, weights):
            for weight in weights:
                x = noise(x @ weight)
            return x.sum()

        torch.manual_seed(0)
        x = torch.rand(64, 16, requires_grad=True)
        weights = [torch.rand(16, 16, requires_grad=True) for _ in range(3)]
        torch.compiler.reset()
        with config.patch(activation_memory_budget=budget, enable_autograd_cache=False):
            value = torch.compile(loss, backend=backend)(x, weights)
            value.backward()
        # The loss is linear in each of these, if both halves had the same draws.
        for leaf in (x, *weights):
            self.assertEqual((leaf * leaf.grad).sum(), value, rtol=1e-3, atol=1e-2)

    def test_every_budget(self):
        for name, noise in NOISES.items():
            for budget in (0, 0.2, 0.6):
                with self.subTest(noise=name, budget=budget):
                    self.assertBackwardSeesTheDraws(noise, budget)

    def test_beside_a_checkpoint(self):
        def noise(x):
            return checkpoint(F.dropout, F.dropout(x, 0.2), use_reentrant=False)

        self.assertBackwardSeesTheDraws(noise, 0)

    def test_inductor(self):
        self.assertBackwardSeesTheDraws(NOISES["dropout"], 0, "inductor")


if __name__ == "__main__":
    run_tests()

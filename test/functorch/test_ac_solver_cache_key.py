# Owner(s): ["module: functorch"]
import os
import tempfile
from unittest import mock

import torch
from torch._dynamo.utils import counters
from torch._functorch import config
from torch._inductor import config as inductor_config
from torch.testing._internal.common_utils import run_tests, TestCase


class TestSolverCacheKey(TestCase):
    def hits_cache(self, **settings):
        torch.compiler.reset()
        counters.clear()
        x = torch.randn(8, 8, requires_grad=True)
        with config.patch(settings):
            torch.compile(lambda x: x @ x @ x)(x).sum().backward()
        return counters["aot_autograd"]["autograd_cache_hit"] > 0

    @inductor_config.patch(fx_graph_cache=True, fx_graph_remote_cache=False)
    @config.patch(enable_autograd_cache=True, activation_memory_budget=0.5)
    def test_builtin_names_are_in_the_key(self):
        with (
            tempfile.TemporaryDirectory() as cache,
            mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=cache),
        ):
            self.assertFalse(self.hits_cache(activation_memory_budget_solver="dp"))
            self.assertFalse(self.hits_cache(activation_memory_budget_solver="greedy"))
            self.assertFalse(
                self.hits_cache(activation_memory_budget_runtime_estimator="testing")
            )
            self.assertTrue(self.hits_cache(activation_memory_budget_solver="dp"))


if __name__ == "__main__":
    run_tests()

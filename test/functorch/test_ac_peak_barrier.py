# Owner(s): ["module: functorch"]
import torch
from torch._functorch._activation_checkpointing.planning.inductor import barrier
from torch._inductor import metrics
from torch._inductor.codecache import compiled_fx_graph_hash
from torch._inductor.compile_fx import compile_fx_inner
from torch._inductor.utils import run_and_get_code
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_utils import run_tests, TestCase


def backward(x, weight, tangents_1):
    for wave in (torch.sin, torch.cos, torch.exp):
        tangents_1 = (tangents_1 * (wave(x) @ weight)) @ weight
    return (tangents_1,)


class TestPeakBarrier(TestCase):
    def compiled(self, is_protected):
        """Return the number of kernels, and the code that calls them."""
        inputs = [torch.randn(64, 8), torch.randn(8, 8), torch.randn(64, 8)]
        module = make_fx(backward, tracing_mode="fake")(*inputs)
        module.graph.find_nodes(op="placeholder")[-1].target = "tangents_1"
        if is_protected:
            barrier.protect(module)
        metrics.reset()
        with torch._inductor.config.patch(fx_graph_cache=False):
            result, (code,) = run_and_get_code(
                lambda: compile_fx_inner(module, inputs)(list(inputs))
            )
        self.assertEqual(result[0], backward(*inputs)[0], atol=1, rtol=1e-3)
        return metrics.generated_kernel_count, code

    def test_keeps_bursts_of_recomputation_apart(self):
        self.assertGreater(self.compiled(True)[0], self.compiled(False)[0])

    def test_frees_dead_buffers_instead_of_keeping_them_for_reuse(self):
        reuses = [self.compiled(each)[1].count("# reuse") for each in (True, False)]
        self.assertLess(*reuses)

    def test_is_in_the_cache_key(self):
        module = torch.fx.symbolic_trace(lambda x: x + 1)
        before = compiled_fx_graph_hash(module, [], {}, [])[0]
        barrier.protect(module)
        self.assertNotEqual(compiled_fx_graph_hash(module, [], {}, [])[0], before)


if __name__ == "__main__":
    run_tests()

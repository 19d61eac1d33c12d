# Owner(s): ["module: functorch"]
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._functorch._activation_checkpointing.planning.inductor.lowering import lower
from torch._inductor import metrics
from torch.testing._internal.common_utils import run_tests, TestCase


def lowered(on_lowered):
    def compiler(module, inputs):
        values = [n.meta["val"] for n in module.graph.find_nodes(op="placeholder")]
        lower(module, values, None, on_lowered)
        return boxed_nop(module, inputs)

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=compiler)
    torch.compile(lambda x: (x @ x).sin(), backend=backend)(torch.ones(3, 3))


class TestPeakLowering(TestCase):
    def test_shows_the_graph_and_compiles_nothing(self):
        seen = []
        metrics.reset()
        lowered(lambda graph: seen.extend(graph.buffers))
        self.assertEqual([list(each.get_size()) for each in seen], [[3, 3]] * 2)
        self.assertEqual(metrics.generated_kernel_count, 0)

    def test_leaves_no_mark_and_passes_errors_on(self):
        modules = []

        def fail(graph):
            modules.append(graph.module)
            raise LookupError("from the caller")

        with self.assertRaisesRegex(Exception, "from the caller"):
            lowered(fail)
        self.assertEqual([key for key in modules[0].meta if "lowering" in key], [])


if __name__ == "__main__":
    run_tests()

# Owner(s): ["module: functorch"]
from ac_peak_utils import chain, chain_inputs, run, study, WIDTH

import torch
from torch._functorch import partitioners
from torch._functorch._activation_checkpointing.planning.costs.model import CostModel
from torch._functorch._activation_checkpointing.planning.graph.halves import Halves
from torch._functorch._activation_checkpointing.planning.inductor.dry_run import (
    lowered_phases,
)
from torch._functorch._activation_checkpointing.planning.inductor.heap import (
    Block,
    Heap,
)
from torch._functorch._activation_checkpointing.planning.planner.other_memory import (
    OtherMemory,
)
from torch.testing._internal.common_utils import run_tests, TestCase


def dry_run(joint, saved):
    modules = partitioners._extract_fwd_bwd_modules(
        joint.graph.owning_module, list(saved), [], num_fwd_outputs=1
    )
    for node in (node for half in modules for node in half.graph.nodes):
        node.meta = dict(node.meta)
    costs = CostModel(inductor=True)
    return lowered_phases(joint, Halves(*modules, 1), costs, OtherMemory())


class TestPeakDryRun(TestCase):
    def assertPredicts(self, loss, inputs):
        predicted, compiled = study(dry_run, loss, inputs, "inductor")
        self.assertEqual(predicted.peak, run(compiled, inputs)[0], rtol=0.02, atol=0)

    def test_predicts_the_allocators_peak(self):
        self.assertPredicts(chain, chain_inputs())

    def test_follows_reductions_and_concatenation(self):
        def loss(x, first, second):
            joined = torch.cat([(x @ first).softmax(-1), (x @ second).relu()], 1)
            return torch.layer_norm(joined, [2 * WIDTH]).sin().sum()

        self.assertPredicts(loss, chain_inputs(layers=2))

    def test_a_block_lives_until_its_last_variable_goes(self):
        heap, cpu = Heap(), torch.device("cpu")
        heap.assign("a", [Block(10, cpu)])
        heap.assign("view", heap.blocks_of("a"))
        heap.delete("a")
        heap.touch(1, cpu)
        self.assertEqual(heap.peaks[cpu], 11)
        heap.delete("view")
        heap.forget_peaks()
        self.assertEqual(heap.peaks[cpu], 0)


if __name__ == "__main__":
    run_tests()

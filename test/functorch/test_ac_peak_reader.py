# Owner(s): ["module: functorch"]
from ac_peak_utils import chain, chain_inputs, LAYERS, ROWS, run, study, WIDTH

import torch
import torch.nn.functional as F
from torch._functorch._activation_checkpointing.planning.costs.model import CostModel
from torch._functorch._activation_checkpointing.planning.planner.liveness import (
    simulate,
)
from torch._functorch._activation_checkpointing.planning.prediction.reader import (
    CannotModel,
    GraphReader,
)
from torch._functorch._activation_checkpointing.planning.rules.constraints import (
    find_constraints,
)
from torch.testing._internal.common_utils import run_tests, TestCase


def reader_of(joint, **costs):
    return GraphReader(joint, find_constraints(joint, True), CostModel(**costs))


class TestPeakReader(TestCase):
    def assertPredicts(self, loss, inputs, most_over):
        def peak(joint, saved):
            reader = reader_of(joint, threads=torch.get_num_threads())
            return simulate(reader.graph, reader.tensors_in(saved)).peak

        predicted, compiled = study(peak, loss, inputs)
        measured = run(compiled, inputs)[0]
        self.assertGreaterEqual(predicted, 0.99 * measured)
        self.assertLessEqual(predicted, most_over * measured)

    def test_predicts_the_allocators_peak(self):
        self.assertPredicts(chain, chain_inputs(), 1.02)

    def test_counts_the_scratch_of_attention(self):
        def loss(x, weight):
            heads = (x @ weight).view(2, 2, -1, WIDTH)
            return F.scaled_dot_product_attention(heads, heads, heads).sum()

        self.assertPredicts(loss, chain_inputs(layers=1), 1.5)

    def test_counts_the_scratch_of_a_convolution(self):
        def loss(x, weight):
            return F.conv2d(x, weight, padding=1).square().sum()

        weight = torch.randn(16, 16, 3, 3, requires_grad=True)
        self.assertPredicts(loss, (torch.randn(8, 16, 32, 32), weight), 2)

    def test_a_matmul_costs_its_flops(self):
        graph = study(lambda j, _: reader_of(j).graph, chain, chain_inputs())[0]
        self.assertEqual(graph.forward_cost, LAYERS * 2 * ROWS * WIDTH * WIDTH)

    def test_what_inductor_fuses_takes_no_room(self):
        def fused(joint, _):
            graphs = (reader_of(joint, inductor=each).graph for each in (False, True))
            return [bool(graph.fused_in_backward) for graph in graphs]

        self.assertEqual(study(fused, chain, chain_inputs())[0], [False, True])

    def test_a_gpu_rounds_each_allocation_up(self):
        def sizes(joint, _):
            return reader_of(joint, cpu_stands_for_gpu=True).graph.sizes

        found = study(sizes, chain, chain_inputs(rows=3))[0]
        self.assertEqual({size % 512 for size in found}, {0})

    def test_control_flow_is_refused(self):
        def loss(x, weight):
            return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x @ weight,)).sum()

        def read(joint, _):
            with self.assertRaisesRegex(CannotModel, "holds a graph of its own"):
                reader_of(joint)

        study(read, loss, chain_inputs(layers=1))


if __name__ == "__main__":
    run_tests()

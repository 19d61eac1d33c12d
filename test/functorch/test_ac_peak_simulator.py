# Owner(s): ["module: functorch"]
import dataclasses

from torch._functorch._activation_checkpointing.planning.planner.liveness import (
    simulate,
)
from torch._functorch._activation_checkpointing.planning.planner.op_graph import (
    Op,
    OpGraph,
)
from torch._functorch._activation_checkpointing.planning.planner.other_memory import (
    Load,
    OtherMemory,
)
from torch.testing._internal.common_utils import run_tests, TestCase


def op_chain(length, **more):
    """Op i makes tensor i, of one byte. Each op of the backward reads one of those."""
    ops = [Op((i - 1,)[:i], (i,), True, cost=1, time=1) for i in range(length)]
    for index in reversed(range(length)):
        gradient = (len(ops) - 1,) if len(ops) > length else ()
        ops.append(Op((*gradient, index), (len(ops),), False))
    return OpGraph(
        sizes=[1] * len(ops),
        ops=ops,
        backward_start=length,
        outputs=frozenset(),
        gradients=frozenset([len(ops) - 1]),
        backward_effects=frozenset(),
        saveable=frozenset(range(length)),
        required=frozenset(),
        **more,
    )


class TestPeakSimulator(TestCase):
    def test_saving_everything_reruns_nothing(self):
        plan = simulate(op_chain(4), {0, 1, 2, 3})
        self.assertEqual(plan.memory, [1, 2, 3, 4, 5, 5, 4, 3])
        self.assertEqual((plan.cost, plan.phases), (0, (4, 4, 5)))

    def test_saving_nothing_lowers_nothing(self):
        plan = simulate(op_chain(4), set())
        self.assertEqual(plan.memory, [1, 2, 2, 2, 1, 2, 3, 4, 5, 5, 4, 3])
        self.assertEqual(plan.cost, 4)

    def test_a_cut_lowers_the_peak(self):
        graph = op_chain(8)
        self.assertLess(simulate(graph, {3, 7}).peak, simulate(graph, set()).peak)

    def test_scratch_is_held_only_while_its_op_runs(self):
        graph = op_chain(3)
        graph.ops[1] = graph.ops[1]._replace(scratch=10)
        self.assertEqual(simulate(graph, {0, 1, 2}).memory[:3], [1, 12, 3])

    def test_a_required_tensor_is_saved_unasked(self):
        graph = dataclasses.replace(op_chain(3), required=frozenset([1]))
        self.assertEqual(simulate(graph, set()).saved, {1})

    def test_a_fused_tensor_takes_no_room_and_keeps_its_operand(self):
        graph = op_chain(3, fused_in_forward=frozenset([1]))
        self.assertEqual(simulate(graph, set()).memory[:3], [1, 1, 2])

    def test_other_runs_of_the_graph_add_what_it_saves(self):
        others = OtherMemory((Load("backward", 2, 100),))
        plan = simulate(op_chain(4, other_memory=others), {0, 1, 2, 3})
        self.assertEqual(plan.peak, 5 + 2 * 4 + 100)

    def test_a_retained_graph_frees_nothing_that_was_saved(self):
        graph = op_chain(4, other_memory=OtherMemory(retains_graph=True))
        self.assertEqual(simulate(graph, {0, 1, 2, 3}).memory[4:], [5, 6, 6, 6])


if __name__ == "__main__":
    run_tests()

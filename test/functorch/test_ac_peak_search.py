# Owner(s): ["module: functorch"]
import itertools
import random

from test_ac_peak_simulator import op_chain

from torch._functorch._activation_checkpointing.knapsack import greedy_knapsack
from torch._functorch._activation_checkpointing.planning.planner.checked import (
    checked_within,
)
from torch._functorch._activation_checkpointing.planning.planner.cuts import Cuts
from torch._functorch._activation_checkpointing.planning.planner.liveness import (
    simulate,
)
from torch._functorch._activation_checkpointing.planning.planner.range_minimum import (
    RangeMinimum,
)
from torch._functorch._activation_checkpointing.planning.planner.search import Planner
from torch._functorch._activation_checkpointing.planning.planner.spending import (
    costly_ops,
    spend,
)
from torch.testing._internal.common_utils import run_tests, TestCase


def layers(count):
    """Each makes a tensor of two bytes, and from that one of one byte."""
    graph = op_chain(2 * count)
    graph.sizes[: 2 * count : 2] = [2] * count
    return graph


def planner_for(length):
    return Planner(op_chain(length), lambda: set(range(length)), greedy_knapsack)


class TestPeakSearch(TestCase):
    def test_matches_brute_force(self):
        planner = planner_for(9)
        subsets = (itertools.combinations(range(9), n) for n in range(10))
        plans = [simulate(planner.graph, set(s)) for s in itertools.chain(*subsets)]
        self.assertEqual(planner.lowest.peak, min(plan.peak for plan in plans))
        for limit in range(planner.lowest.peak, 11):
            best = min(plan.time for plan in plans if plan.peak <= limit)
            self.assertLessEqual(planner.within(limit).peak, limit)
            self.assertLessEqual(planner.within(limit).time, best + 1)

    def test_the_lowest_peak_grows_as_the_root_of_the_depth(self):
        planner = Planner(layers(100), lambda: set(range(200)), greedy_knapsack)
        self.assertGreater(planner.default.peak, 300)
        self.assertLess(planner.lowest.peak, 30)

    def test_the_ends_of_the_range_are_the_lowest_and_the_default_plan(self):
        planner = planner_for(9)
        self.assertIs(planner.within(0), planner.lowest)
        self.assertTrue(planner.is_default(planner.within(100)))

    def test_each_cut_of_a_chain_is_one_tensor(self):
        cuts = Cuts(layers(6))
        self.assertEqual(cuts.widths(), [0, *[1] * (len(cuts) - 2), 0])
        self.assertGreater(len(cuts), 2)

    def test_room_goes_to_the_slowest_op(self):
        graph = op_chain(9)
        graph.ops[1] = graph.ops[1]._replace(cost=50, time=50)
        start = simulate(graph, {4, 8})
        plan = spend(graph, start, start.peak + 1, costly_ops, greedy_knapsack)
        self.assertIn(1, plan.saved)
        self.assertLessEqual(plan.peak, start.peak + 1)

    def test_an_empty_tensor_is_never_an_item_for_the_solver(self):
        graph = op_chain(9)
        graph.sizes[1] = 0
        start = simulate(graph, {4, 8})
        plan = spend(graph, start, start.peak, costly_ops, greedy_knapsack)
        self.assertIn(1, plan.saved)

    def test_a_check_that_finds_more_moves_the_aim(self):
        plan = checked_within(planner_for(40), 30, lambda plan: plan.peak + 5)
        self.assertEqual(plan.peak, 25)

    def test_out_of_reach_the_bare_cuts_are_checked_too(self):
        planner = Planner(layers(20), lambda: set(range(40)), greedy_knapsack)
        plan = checked_within(planner, 1, lambda plan: plan.peak + plan.phases.held)
        self.assertLess(plan.phases.held, planner.lowest.phases.held)

    def test_range_minimum_matches_a_list(self):
        rng, tree, numbers = random.Random(0), RangeMinimum(9), [0] * 9
        for slot in range(9):
            tree.put(slot, 0)
        for _ in range(200):
            slot, change = rng.randrange(9), rng.randint(-9, 9)
            tree.add_before(slot, change)
            numbers[:slot] = [number + change for number in numbers[:slot]]
            least, place = tree.least()
            self.assertEqual((least, numbers[place]), (min(numbers),) * 2)


if __name__ == "__main__":
    run_tests()

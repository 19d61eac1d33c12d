# Owner(s): ["module: functorch"]
from unittest import mock

from ac_peak_utils import chain, chain_inputs, LIMIT, ROWS, study

import torch
from torch._functorch._activation_checkpointing.knapsack import greedy_knapsack
from torch._functorch._activation_checkpointing.planning.policy import limits
from torch._functorch._activation_checkpointing.planning.policy.entry import (
    plan_for_limit,
)
from torch.testing._internal.common_utils import run_tests, TestCase


def choice_for(limit, inputs=None, backend="aot_eager"):
    def plan(joint, _):
        return plan_for_limit(joint, limit, 1, greedy_knapsack).choice

    return study(plan, chain, inputs or chain_inputs(), backend)[0]


class TestPeakChoice(TestCase):
    def test_a_limit_is_met_by_recomputing(self):
        choice = choice_for(LIMIT)
        self.assertLessEqual(choice.peak, LIMIT)
        self.assertGreater(choice.time, 0)

    def test_an_ample_limit_gets_the_default_plan(self):
        self.assertTrue(choice_for(2**30).is_default)

    def test_a_limit_out_of_reach_gets_the_lowest_plan_and_a_warning(self):
        with self.assertWarnsRegex(RuntimeWarning, "lowest peak found"):
            self.assertLess(choice_for(1).peak, 0.7 * choice_for(2**30).peak)

    def test_a_dynamic_size_is_planned_at_its_largest(self):
        inputs = chain_inputs(rows=ROWS // 8)
        self.assertTrue(choice_for(LIMIT, inputs).is_default)
        torch._dynamo.mark_dynamic(inputs[0], 0, min=2, max=ROWS)
        self.assertFalse(choice_for(LIMIT, inputs).is_default)

    def test_a_dry_run_that_fails_leaves_a_margin_and_a_warning(self):
        with (
            mock.patch.object(limits, "lowered_phases", side_effect=RuntimeError),
            self.assertWarnsRegex(RuntimeWarning, "Inductor could not be asked"),
        ):
            self.assertLessEqual(
                choice_for(2 * LIMIT, None, "inductor").peak, 2 * LIMIT
            )


if __name__ == "__main__":
    run_tests()

# Owner(s): ["module: functorch"]
from ac_peak_utils import chain, chain_inputs, study, WIDTH

import torch
from torch._functorch import partitioners
from torch._functorch._activation_checkpointing.planning.rules.constraints import (
    find_constraints,
)
from torch._functorch._activation_checkpointing.planning.rules.split import split
from torch.testing._internal.common_utils import run_tests, TestCase


def noisy(x, weight):
    return (x @ weight * torch.rand_like(x)).sum()


def constraints_of(loss, *inputs, **options):
    def find(joint, _):
        return joint, find_constraints(joint, True, **options)

    return study(find, loss, inputs)[0]


class TestPeakRules(TestCase):
    def test_a_plain_graph_has_no_constraint(self):
        _, found = constraints_of(chain, *chain_inputs(layers=2))
        self.assertEqual((found.records, found.random_bytes), ({}, {}))

    def test_a_small_draw_is_saved(self):
        def loss(x, weight):
            return (x @ weight * torch.rand(WIDTH)).sum()

        joint, found = constraints_of(loss, *chain_inputs(layers=1))
        (draw,) = found.records
        self.assertIs(draw.target, torch.ops.aten.rand.default)
        self.assertIn(draw, found.added_to([], joint))

    def test_a_large_draw_is_replayed_where_that_is_possible(self):
        _, found = constraints_of(noisy, *chain_inputs(layers=1))
        state = torch.get_rng_state().nbytes
        self.assertEqual((found.records, [*found.random_bytes.values()]), ({}, [state]))
        _, found = constraints_of(noisy, *chain_inputs(layers=1), replay_devices=())
        self.assertEqual(len(found.records), 1)

    def test_the_split_hands_the_generators_state_to_the_backward(self):
        def ops(joint, _):
            found = find_constraints(joint, True)
            extract, saved = partitioners._extract_fwd_bwd_modules, list(joint.inputs)
            halves = split(joint, found, extract, saved, [], num_fwd_outputs=1)
            return halves.forward.code, halves.backward.code

        forward, backward = study(ops, noisy, chain_inputs(layers=1))[0]
        self.assertIn("run_and_save_rng_state", forward)
        self.assertIn("run_with_rng_state", backward)

    def test_an_input_that_the_forward_updates_is_copied(self):
        def loss(x, weight, count):
            y = (x * count) @ weight
            count.add_(1)
            return y.sum()

        joint, found = constraints_of(loss, *chain_inputs(layers=1), torch.ones(1))
        copied = [joint.sizes.shape(n.meta["val"]) for n in found.inputs.copied]
        self.assertIn([1], copied)

    def test_the_users_clone_is_never_made_again(self):
        def loss(queue, weight):
            return (weight @ queue.clone()).sin().sum()

        inputs = torch.randn(WIDTH, 2048), chain_inputs()[1]
        (clone,) = constraints_of(loss, *inputs)[1].records
        self.assertIs(clone.target, torch.ops.aten.clone.default)


if __name__ == "__main__":
    run_tests()

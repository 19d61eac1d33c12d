"""Telling which input each gradient belongs to."""

from unittest import mock

import pytest

import torch
import torch_overlay
from torch._functorch import partitioners
from torch._higher_order_ops import effects
from torch.testing._internal.two_tensor import TwoTensor
from torch_overlay._graphs.costs.handover import handover_bytes
from torch_overlay._graphs.graph.joint import JointGraph


def joint_of(function, *inputs):
    def split(module, *args, num_fwd_outputs, **kwargs):
        found.append(JointGraph(module.graph, choose.call_args[0][1], num_fwd_outputs))
        return stock(module, *args, num_fwd_outputs=num_fwd_outputs, **kwargs)

    found, stock = [], partitioners._extract_fwd_bwd_modules
    name = "choose_saved_values_set"
    with (
        mock.patch.object(partitioners, name, wraps=vars(partitioners)[name]) as choose,
        mock.patch.object(partitioners, "_extract_fwd_bwd_modules", split),
    ):
        torch.compile(function, backend="aot_eager", fullgraph=True)(*inputs)
    return found[0]


def trained(*shape):
    return torch.ones(shape, requires_grad=True)


def frozen_pair(*shape):
    return TwoTensor(torch.ones(shape), torch.ones(shape))


def test_frozen_inputs_and_sizes_have_none():
    x = torch.ones(7, 3)
    torch._dynamo.mark_dynamic(x, 0)
    joint = joint_of(lambda x, a, b: (x @ a @ b).sum(), x, trained(3, 4), trained(4, 5))
    shapes = [[n.meta["val"].shape for n in pair] for pair in joint.gradient_of.items()]
    assert shapes == [[(3, 4), (3, 4)], [(4, 5), (4, 5)]]
    assert len(joint.inputs) == 4


def test_a_frozen_subclass_shifts_gradients_of_like_shape():
    def loss(pair, a, b):
        return pair * 2, (a @ b).sum()

    joint = joint_of(loss, frozen_pair(4, 4), trained(4, 4), trained(4, 4))
    assert len(joint.gradients) == 2
    assert joint.gradient_of == {}


def test_a_token_in_each_half_shifts_gradients_of_like_number():
    @torch.library.custom_op("overlay_test::noted", mutates_args=())
    def noted(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    noted.register_fake(torch.empty_like)
    noted.register_autograd(lambda context, gradient: noted(gradient))
    op = torch.ops.overlay_test.noted.default
    effects._register_effectful_op(op, effects._EffectType.ORDERED)

    step = (lambda a, b: op(a @ b).sum()), trained(4, 4), trained(4, 4)
    joint = joint_of(*step)
    assert len(joint.gradients) == len(joint.inputs) == 3
    assert joint.gradient_of == {}
    assert [w.shape for w in torch_overlay.explain(*step).trained] == [(4, 4)] * 2


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_copy_for_a_leaf_is_counted_behind_a_subclass(is_transposed):
    def loss(pair, x, weight):
        return pair * 2, (x * weight).sum()

    # The weight's gradient is laid out like this, and stands at its position.
    x = torch.ones(8, 8).T if is_transposed else torch.ones(8, 8)
    joint = joint_of(loss, frozen_pair(2), x, weight := trained(8, 8))
    assert handover_bytes(joint).total() == weight.nbytes * is_transposed

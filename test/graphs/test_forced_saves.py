"""What the user or PyTorch says must not run twice."""

import functools
import math

import pytest
from support import BACKENDS, chain, chain_inputs, compiled_step, gradients, last_plan

import torch
import torch_overlay
from torch._higher_order_ops import effects
from torch.utils.checkpoint import (
    checkpoint,
    CheckpointPolicy,
    create_selective_checkpoint_contexts,
)


def count_calls(name, work):
    with torch.profiler.profile() as profiler:
        work()
    return sum(event.name == name for event in profiler.events())


@pytest.mark.parametrize("budget", [0, 0.05])
@pytest.mark.parametrize("op", ["mm", "native_layer_norm"])
def test_must_save_is_honoured(planner, op, budget):
    def policy(context, called, *args, **kwargs):
        if called is getattr(torch.ops.aten, op).default:
            return CheckpointPolicy.MUST_SAVE
        return CheckpointPolicy.PREFER_RECOMPUTE

    def block(x, weight):
        return torch.layer_norm(x @ weight, [16]).sin()

    def loss(x, *weights):
        contexts = functools.partial(create_selective_checkpoint_contexts, policy)
        for weight in weights:
            x = checkpoint(block, x, weight, use_reentrant=False, context_fn=contexts)
        return x.sum()

    torch_overlay.apply(planner=planner)
    inputs = chain_inputs(3)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        result = torch.compile(loss, backend="aot_eager")(*inputs)
    in_backward = count_calls(f"aten::{op}", result.backward)
    assert in_backward == {"mm": 6, "native_layer_norm": 0}[op]
    assert planner == "peak" or "needs the forced saves" in last_plan().reason


def test_an_effectful_op_runs_once(planner):
    calls = []

    @torch.library.custom_op("overlay_test::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return x * len(calls)

    counted.register_fake(torch.empty_like)
    op = torch.ops.overlay_test.counted.default
    effects._register_effectful_op(op, effects._EffectType.ORDERED)

    torch_overlay.apply(planner=planner)
    x = torch.randn(8, requires_grad=True)
    _, (gradient,) = compiled_step(lambda x: (op(x.detach()) * x).sum(), [x], 0)
    assert len(calls) == 1
    assert torch.equal(gradient, x)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("budget", [0, 0.5])
@pytest.mark.parametrize("needs_grad", [False, True])
def test_an_input_updated_in_place(planner, backend, budget, needs_grad):
    hidden_on = "inductor" if needs_grad else "aot_eager_decomp_partition"
    if backend == hidden_on and torch.__version__ < "2.9":
        pytest.skip("the graph does not show this update, and autograd raises")

    def loss(scale, x, *weights):
        before = (scale[0] + 1).cos()
        scale.mul_(2)
        return chain(x * before * scale, *weights)

    torch_overlay.apply(planner=planner)
    leaf, inputs = torch.rand(256, 16, requires_grad=needs_grad), chain_inputs(3)
    scales = leaf.clone(), leaf.clone()
    expected = gradients(loss(scales[0], *inputs), [leaf, *inputs])
    with torch._functorch.config.patch(activation_memory_budget=budget):
        result = torch.compile(loss, backend=backend)(scales[1], *inputs)
    torch.testing.assert_close(gradients(result, [leaf, *inputs]), expected)
    torch.testing.assert_close(*scales)
    assert last_plan().budget == budget


def test_a_buffer_updated_by_the_backward_is_still_updated(planner):
    class Counting(torch.autograd.Function):
        @staticmethod
        def forward(context, x, count):
            context.save_for_backward(count)
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            context.saved_tensors[0].add_(1)
            return gradient, None

    def loss(count, x, *weights):
        return chain(Counting.apply(x, count), *weights)

    torch_overlay.apply(planner=planner)
    count = torch.zeros(1)
    compiled_step(loss, [count, *chain_inputs(3)], 0)
    assert (count.item(), len(torch_overlay.status().graphs)) == (1, 1)


@pytest.mark.parametrize("solver", ["dp", "greedy"])
def test_a_nan_budget_is_named(solver):
    torch_overlay.apply()
    with pytest.raises(Exception, match="activation_memory_budget must be .* got nan"):
        compiled_step(
            chain, chain_inputs(), math.nan, activation_memory_budget_solver=solver
        )

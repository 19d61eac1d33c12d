"""Inputs that change between the forward and the backward."""

import re

import pytest
from support import BACKENDS, chain, chain_inputs, gradients, held_bytes, last_plan

import torch
import torch_overlay
from torch import nn
from torch._functorch import config


UPDATES = {
    "in place": lambda buffer: buffer.add_(1),
    "unversioned": lambda buffer: buffer.data.add_(1),
}


def assert_survives(loss, buffer, update, backend, budget):
    """Update the buffer after the forward, and compare the gradients with eager's."""
    inputs, results = chain_inputs(3), []
    for function in (loss, torch.compile(loss, backend=backend)):
        own = buffer.clone()
        with config.patch(activation_memory_budget=budget):
            value = function(own, *inputs)
        update(own)
        results.append(gradients(value, inputs))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)
    assert last_plan().rereads == ()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("update", UPDATES)
def test_a_small_buffer_is_copied(planner, backend, update):
    def loss(mean, x, *weights):
        return chain(x - mean[None, :], *weights)

    torch_overlay.apply(planner=planner)
    assert_survives(loss, torch.randn(16), UPDATES[update], backend, 0)


SNAPSHOTS = {
    "clone": lambda t: t.clone(),
    "torch.clone of a view": lambda t: torch.clone(t.T).T,
    "to": lambda t: t.to(copy=True),
    "copy_": lambda t: torch.empty_like(t).copy_(t),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("budget", [0, 1])
@pytest.mark.parametrize("snapshot", SNAPSHOTS)
def test_the_users_clone_of_a_large_buffer_is_kept(backend, budget, snapshot):
    def loss(queue, x, *weights):
        return (x @ SNAPSHOTS[snapshot](queue)).sin().mean() + chain(x, *weights)

    torch_overlay.apply()
    assert_survives(
        loss, torch.randn(16, 2048), UPDATES["unversioned"], backend, budget
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_clone_of_a_buffer_that_the_forward_updates(planner, backend):
    def loss(queue, x, *weights):
        result = (x @ queue.clone()).sin().mean()
        queue.mul_(0.5)
        return result + chain(x, *weights)

    torch_overlay.apply(planner=planner)
    assert_survives(loss, torch.randn(16, 2048), lambda _: None, backend, 1)


def test_a_copy_is_counted():
    def loss(mean, x, *weights):
        return chain(x - mean, *weights)

    torch_overlay.apply()
    inputs = [torch.randn(16), *chain_inputs(3)]
    inputs[1] = torch.randn(4096, 16, requires_grad=True)
    with config.patch(activation_memory_budget=0):
        held = held_bytes(torch.compile(loss, backend="aot_eager"), inputs)
    assert held == last_plan().saved_bytes == 16 * 4
    assert "copies of inputs" in last_plan().reason


class Quantized(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer(
            "codes", torch.randint(-8, 8, (512, 512), dtype=torch.int8)
        )

    def forward(self, x):
        return (x @ (self.codes.float() / 64)).sin()


def test_a_large_input_that_is_reread_is_named(planner):
    model, x = (
        nn.Sequential(*(Quantized() for _ in range(4))),
        torch.randn(8, 512, requires_grad=True),
    )
    torch_overlay.apply(planner=planner)
    with config.patch(activation_memory_budget=0):
        torch.compile(lambda: model(x).sum(), backend="aot_eager")()
    name, *_ = names = last_plan().rereads
    assert all(re.fullmatch(r"model\.\d\.codes", each) for each in names)
    assert f"the backward rereads {name}" in str(torch_overlay.status())

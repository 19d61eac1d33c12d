"""transformers models, and the things that real training scripts do."""

import copy
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import (
    assert_step_matches_eager,
    chain,
    chain_inputs,
    compiled_step,
    gradients,
    INDUCTOR,
    last_plan,
    needs_data_dependent_shapes,
    needs_transformers,
    slow,
)

import torch
import torch_overlay
from torch import nn
from torch._functorch import config


@pytest.fixture
def overlay(planner):
    torch_overlay.apply(planner=planner)
    yield
    assert torch_overlay.status().graphs


def seeded_gradients(model, step, batch):
    torch.manual_seed(1)
    model.zero_grad()
    step(*batch).backward()
    return torch.cat(
        [w.grad.flatten() for w in model.parameters() if w.grad is not None]
    )


@pytest.mark.parametrize(
    "architecture, budget, planner, backend",
    [
        ("gpt2", 0.1, "default", "aot_eager"),
        ("bert", 0, "peak", "aot_eager"),
        ("llama", 0.5, "peak", "aot_eager"),
        ("t5", 0.1, "default", "aot_eager"),
        ("vit", 0, "default", "aot_eager_decomp_partition"),
        slow("gpt2", 0, "peak", "aot_eager_decomp_partition"),
        slow("llama", 0.1, "peak", "inductor"),
    ],
)
@needs_transformers
def test_transformers_models_with_dropout(planner, architecture, budget, backend):
    from benchmarks.transformers_models import build

    model, batch = build(architecture, layers=2, dropout=0.1)
    # The reference draws the same numbers and repeats none of them: it is eager where
    # the backend draws as eager does, and otherwise stock PyTorch at budget 1.
    reference = torch.compile(model, backend=backend, disable=backend == "aot_eager")
    expected = seeded_gradients(model, reference, batch)
    torch.compiler.reset()
    torch_overlay.apply(planner=planner)
    with config.patch(activation_memory_budget=budget):
        actual = seeded_gradients(model, torch.compile(model, backend=backend), batch)
    assert last_plan().budget == budget
    assert (actual - expected).abs().max() <= 1e-4 * expected.abs().max()


@pytest.mark.parametrize("budget", [0, 0.3])
def test_bf16_autocast(overlay, budget):
    def loss(x, *weights):
        with torch.autocast("cpu", torch.bfloat16):
            for weight in weights:
                x = torch.dropout(x @ weight, 0.2, True).cos()
        return x.float().sum()

    inputs = chain_inputs()
    torch.manual_seed(1)
    _, actual = compiled_step(loss, inputs, budget)
    torch.manual_seed(1)
    torch.testing.assert_close(actual, gradients(loss(*inputs), inputs))


@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
@pytest.mark.parametrize("budget", [0, 0.3])
def test_dynamic_shapes_with_dropout(overlay, backend, budget):
    def loss(x, *weights):
        for weight in weights:
            x = torch.dropout(x @ weight, 0.2, True)
        return x.abs().sum() / len(x)

    compiled = torch.compile(loss, backend=backend, dynamic=True)
    for rows in (300, 400):
        inputs = chain_inputs(4, rows)
        with config.patch(activation_memory_budget=budget):
            result = compiled(*inputs)
        torch.testing.assert_close(
            (inputs[0] * gradients(result, inputs)[0]).sum(), result
        )
    assert len(torch_overlay.status().graphs) == 1


@pytest.mark.filterwarnings("ignore:.*depends on data")
@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
@pytest.mark.parametrize("budget", [0, 0.3])
@needs_data_dependent_shapes
def test_data_dependent_shapes(overlay, backend, budget):
    def loss(x, *weights):
        rows = (x[:, 0] > 0).nonzero()[:, 0]
        return chain(x[rows], *weights)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_step_matches_eager(loss, chain_inputs(4), budget, backend)


def test_graph_breaks(overlay):
    def loss(x, *weights):
        first = chain(x, *weights[:4])
        torch._dynamo.graph_break()
        return chain(x * first / 4096, *weights[4:])

    assert_step_matches_eager(loss, chain_inputs(), 0.3)
    assert len({plan.name for plan in torch_overlay.status().graphs}) == 2


@pytest.mark.parametrize("budget", [0, 0.3])
def test_zero_size_tensors(overlay, budget):
    def loss(x, *weights):
        nothing = torch.dropout(x[:0] @ weights[0], 0.5, True)
        return chain(x, *weights) + chain(nothing, *weights)

    assert_step_matches_eager(loss, chain_inputs(4), budget)
    assert_step_matches_eager(loss, chain_inputs(4, rows=0), budget)


@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
@pytest.mark.parametrize("budget", [0, 0.3])
def test_batch_norm_updates_its_buffers_once(overlay, backend, budget):
    layers = [(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.Tanh()) for _ in range(3)]
    model = nn.Sequential(*itertools.chain(*layers))
    reference, x = copy.deepcopy(model), torch.randn(4, 4, 16, 16)
    with config.patch(activation_memory_budget=budget):
        for step in (torch.compile(model, backend=backend), reference) * 2:
            step(x).square().mean().backward()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    for ours, theirs in zip(model.parameters(), reference.parameters()):
        torch.testing.assert_close(ours.grad, theirs.grad)


def test_compiling_from_another_thread(overlay):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(assert_step_matches_eager, chain, chain_inputs(), 0.3).result()
    assert last_plan().solver_ran

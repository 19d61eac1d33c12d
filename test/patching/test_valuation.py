"""Ops that PyTorch cannot value."""

import warnings

import pytest
from support import assert_step_matches_eager, chain_inputs, compiled_step

import torch
import torch.nn.functional as F
import torch_overlay
from torch._functorch import config
from torch.utils.flop_counter import FlopCounterMode, register_flop_formula
from torch_overlay._patching import dispatch


@pytest.fixture
def runtimes(monkeypatch):
    """The runtimes of all items that reach the solver."""
    seen, solve = [], dispatch.dp_knapsack_sliding_hirschberg

    def spy(memory, runtime, max_memory):
        seen.extend(runtime)
        return solve(memory, runtime, max_memory)

    monkeypatch.setattr(dispatch, "dp_knapsack_sliding_hirschberg", spy)
    torch_overlay.apply()
    return seen


def attention_chain(x, *weights):
    for weight in weights:
        heads = (x @ weight).view(1, 1, -1, 16)
        x = F.scaled_dot_product_attention(heads, heads, heads).view(-1, 16)
    return x.sum()


@pytest.mark.parametrize("dynamic", [False, True])
def test_cpu_attention_is_an_item_with_its_flops(runtimes, dynamic):
    inputs = chain_inputs(4)
    if dynamic:
        torch._dynamo.mark_dynamic(inputs[0], 0)
    assert_step_matches_eager(attention_chain, inputs, 0.3)
    assert runtimes.count(4 * 256 * 256 * 16) == 4


def test_the_users_flop_counter_is_unchanged():
    def counted():
        with FlopCounterMode(display=False) as counter:
            attention_chain(*chain_inputs(2))
        return counter.get_total_flops()

    stock = counted()
    torch_overlay.apply()
    compiled_step(attention_chain, chain_inputs(2), 0.3)
    assert counted() == stock


def test_grouped_mm_is_an_item_with_its_flops(runtimes):
    def experts(x, *weights):
        for weight in weights:
            x = torch._grouped_mm(x, weight, offsets).cos()
        return x.sum()

    offsets = torch.tensor([64, 256], dtype=torch.int32)
    shapes = [(256, 16)] + [(2, 16, 16)] * 4
    inputs = [torch.randn(s, dtype=torch.bfloat16, requires_grad=True) for s in shapes]
    try:
        experts(*inputs)
    except (AttributeError, NotImplementedError):
        pytest.skip("this release has no _grouped_mm on the CPU")
    compiled_step(experts, inputs, 0.4)
    assert runtimes.count(2 * 256 * 16 * 16) == 4


def custom_chain(name):
    @torch.library.custom_op(f"overlay_test::{name}", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    op.register_fake(torch.empty_like)
    op.register_autograd(lambda context, gradient: 2 * gradient)

    def loss(x, *weights):
        for weight in weights:
            x = op(x @ weight).cos()
        return x.sum()

    return loss


def overlay_warnings(function, *budgets, **settings):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for budget in budgets:
            compiled_step(function, chain_inputs(4), budget, **settings)
    return [str(w.message) for w in caught if "torch_overlay" in str(w.message)]


def test_a_recomputed_custom_op_warns_once_with_the_remedy():
    torch_overlay.apply()
    function = custom_chain("unvalued")
    assert not overlay_warnings(function, 1)
    (message,) = overlay_warnings(function, 0.3, 0.2)
    assert "overlay_test::unvalued" in message
    assert "MUST_SAVE" in message


@pytest.mark.skipif(
    not hasattr(config, "is_non_builtin_to_include"), reason="not in this release"
)
def test_the_remedy_works(runtimes):
    function = custom_chain("valued")
    register_flop_formula(torch.ops.overlay_test.valued)(lambda *_, **__: 10**9)
    assert not overlay_warnings(function, 0.3, is_non_builtin_to_include=True)
    assert runtimes.count(10**9) == 4

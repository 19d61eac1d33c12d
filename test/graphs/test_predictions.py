"""Predicted peaks against the allocator, on the ops and models that are hard."""

import pytest
from support import chain, chain_inputs, last_plan

import torch
import torch.nn.functional as F
import torch_overlay
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_overlay._cli.models import build
from torch_overlay._cli.probe import observe
from torch_overlay._graphs.inductor import dry_run


pytestmark = pytest.mark.filterwarnings("ignore:torch_overlay.*lowest peak")


def predicted_over_measured(loss, leaves, limit, backend):
    def step():
        compiled().backward()
        for leaf in leaves:
            leaf.grad = None

    torch_overlay.apply(peak_limit=limit)
    compiled = torch.compile(loss, backend=backend)
    step()
    return last_plan().predicted_peak / observe(step)[0]


def updated_bank(x, w, bank):
    scaled = x * bank[:2048].sigmoid()
    bank.mul_(0.9)
    return ((scaled @ w).tanh() @ w).tanh().sum()


OPS = {
    "a view of an updated buffer": updated_bank,
    "a convolution of a transpose": lambda x, w, bank: F.conv1d(
        (x @ w).view(4, 512, 32).transpose(1, 2),
        w[..., None].repeat(1, 1, 3),
        padding=1,
    ).sum(),
    "attention": lambda x, w, bank: F.scaled_dot_product_attention(
        *[(x @ w)[None, None]] * 3
    ).sum(),
    "logsumexp": lambda x, w, bank: (
        x @ w * (x @ bank[:512].T).logsumexp(1, True)
    ).sum(),
    "a small strided convolution": lambda x, w, bank: F.conv_transpose2d(
        x[:32].view(2, 32, 4, 4), w[..., None, None].repeat(1, 1, 3, 3), stride=2
    ).sum(),
    "an op with no rule": lambda x, w, bank: (x @ w).logcumsumexp(0).sum(),
    "a gradient that is only a broadcast": lambda x, w, bank: (x + w[0].sum()).sum(),
}


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("op", OPS)
def test_aot_eager_is_never_predicted_too_low(op, threads):
    x, w = (
        torch.randn(2048, 32, requires_grad=True),
        torch.randn(32, 32).requires_grad_(),
    )
    bank = torch.randn(8192, 32)
    torch.set_num_threads(threads)
    try:
        ratio = predicted_over_measured(
            lambda: OPS[op](x, w, bank), [x, w], 1, "aot_eager"
        )
    finally:
        torch.set_num_threads(1)
    assert 0.99 <= ratio <= 1.3


@pytest.mark.slow
def test_inductor_with_checkpoints_in_bf16():
    blocks = (
        nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU()) for _ in range(3)
    )
    layers, x = nn.Sequential(*blocks).bfloat16(), torch.randn(4096, 64).bfloat16()

    def loss():
        hidden = x
        for layer in layers:
            hidden = checkpoint(layer, hidden, use_reentrant=False)
        return hidden.sum()

    ratio = predicted_over_measured(loss, list(layers.parameters()), "6MiB", "inductor")
    assert 0.999 <= ratio <= 1.1
    assert not last_plan().warnings


@pytest.mark.parametrize("returns_logits", [False, True])
@pytest.mark.slow
def test_inductor_with_a_wide_vocabulary(returns_logits):
    head, x = nn.Linear(32, 8192), torch.randn(512, 32, requires_grad=True)
    labels, outputs = torch.randint(8192, (512,)), []

    @torch.compile
    def forward():
        logits = head(x)
        return F.cross_entropy(logits, labels), logits if returns_logits else None

    def step():
        outputs[:] = forward()
        outputs[0].backward()
        outputs.clear()
        head.zero_grad()
        x.grad = None

    torch_overlay.apply(peak_limit="1GiB")
    step()
    assert 0.999 <= last_plan().predicted_peak / observe(step)[0] <= 1.1


@pytest.mark.slow
def test_inductor_meets_a_limit_that_the_simulation_alone_would_pass():
    model, batch = build("llama", 2)
    limit = 8_000_000
    ratio = predicted_over_measured(
        lambda: model(*batch), list(model.parameters()), limit, "inductor"
    )
    assert 0.999 <= ratio <= 1.1
    assert 0.85 * limit <= last_plan().predicted_peak <= limit


def test_a_dry_run_that_fails_warns_and_keeps_a_margin(monkeypatch):
    monkeypatch.setattr(dry_run, "lower", lambda *_: [][0])
    monkeypatch.delenv("_TORCH_OVERLAY_STRICT")
    inputs = chain_inputs(3)
    with pytest.warns(RuntimeWarning, match="could not be asked.*IndexError"):
        ratio = predicted_over_measured(
            lambda: chain(*inputs), inputs, "1G", "inductor"
        )
    assert ratio >= 1


@pytest.mark.parametrize("is_transposed", [False, True])
def test_tiles_in_half_precision_make_no_second_total(is_transposed):
    x, labels = torch.randn(384, 128).bfloat16(), torch.randint(4096, (384,))
    weight = torch.randn((4096, 128) if is_transposed else (128, 4096)).bfloat16()

    def loss():
        logits = x @ (weight.T if is_transposed else weight)
        return F.cross_entropy(logits.float(), labels)

    ratio = predicted_over_measured(loss, [weight.requires_grad_()], 1, "aot_eager")
    assert "runs in tiles" in last_plan().tiling
    assert 1 <= ratio < 1.5

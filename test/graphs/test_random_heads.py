"""Whatever keeps rows apart is tiled, and gives eager's results."""

import math

import pytest
from random_heads import make_inputs, random_loss
from support import EAGER_BACKENDS, last_plan

import torch
import torch_overlay
from torch_overlay._graphs.policy import variants


pytestmark = pytest.mark.filterwarnings("ignore:torch_overlay. peak_limit is")


def outcome(loss, inputs, scale):
    result = loss(*inputs)
    tangent = scale * torch.linspace(1, 2, result.numel()).view(result.shape)
    return result, *torch.autograd.grad(result, inputs[:3], tangent.double())


@pytest.mark.seeds(*range(16))
def test_a_random_head_matches_eager(seed, monkeypatch):
    check(seed, EAGER_BACKENDS[seed % 2], monkeypatch)


@pytest.mark.slow
@pytest.mark.seeds(16)
def test_a_random_head_matches_eager_on_inductor(seed, monkeypatch):
    check(seed, "inductor", monkeypatch)


def check(seed, backend, monkeypatch):
    monkeypatch.setattr(variants, "_WORTHWHILE", 1)
    loss, inputs = random_loss(seed), make_inputs()
    torch_overlay.apply(peak_limit=1)
    compiled = torch.compile(loss, backend=backend, fullgraph=True)
    for scale in (7, 0):
        actual, expected = (outcome(f, inputs, scale) for f in (compiled, loss))
        torch.testing.assert_close(actual, expected)
    assert "runs in tiles" in last_plan().tiling and "not" not in last_plan().tiling
    for scale in (math.inf, math.nan):
        actual, expected = (outcome(f, inputs, scale) for f in (compiled, loss))
        for ours, eagers in zip(actual, expected):
            assert ours.isfinite().all() == eagers.isfinite().all()

"""Dynamic sizes: a plan serves only those for which it holds."""

import pytest
from support import gradients, last_plan

import torch
import torch_overlay
from torch._dynamo.utils import counters
from torch._functorch import config
from torch_overlay._cli.probe import observe


LIMIT = 4_300_000


@pytest.fixture
def layers():
    return torch.nn.ParameterList(torch.randn(32, 32) / 6 for _ in range(12))


def chain(x, layers):
    for weight in layers:
        x = (x @ weight).tanh()
    return x.sum()


def step(compiled, x, layers):
    """Return the peak of a warm step, and whether it ran any matmul again."""
    weights = list(layers)
    expected = gradients(chain(x, layers), weights)
    actual = gradients(compiled(x, layers), weights)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-2)
    peak, flops = observe(lambda: gradients(compiled(x, layers), weights))
    return peak, flops > (3 * len(layers) - 1) * 2 * x.numel() * 32


def graphs():
    return len(torch_overlay.status().graphs)


@pytest.mark.parametrize(
    "batches", [(4096, 64, 4000, 100), (30, 40, 4000, 50), (4000, 3900, 64, 4096)]
)
def test_every_batch_fits_and_small_ones_recompute_nothing(layers, batches):
    torch_overlay.apply(peak_limit=LIMIT)
    compiled = torch.compile(chain, backend="aot_eager")
    for rows in batches:
        peak, recomputes = step(compiled, torch.randn(rows, 32), layers)
        assert peak <= LIMIT
        assert recomputes == (rows > 1000)
    assert graphs() == 3
    assert "size()[0] <= " in last_plan().reason


def test_two_sizes_that_vary(layers):
    torch_overlay.apply(peak_limit=LIMIT)
    compiled = torch.compile(chain, backend="aot_eager", dynamic=True)
    for batch, length in [(4, 50), (8, 500), (100, 40), (3, 1300)]:
        assert step(compiled, torch.randn(batch, length, 32), layers)[0] <= LIMIT


def test_ever_longer_batches_stay_compiled_and_warn_once_out_of_reach(layers, recwarn):
    def warned():
        return any("lowest peak found" in str(w.message) for w in recwarn)

    torch_overlay.apply(peak_limit=LIMIT)
    compiled = torch.compile(chain, backend="aot_eager", fullgraph=True)
    for power in range(20):
        rows = int(500 * 1.17**power)
        peak, _ = step(compiled, torch.randn(rows, 32), layers)
        assert warned() == (peak > LIMIT), rows
    assert warned()
    assert graphs() < torch._dynamo.config.cache_size_limit


def test_the_last_compiles_that_dynamo_allows_serve_the_widest_range(layers):
    torch_overlay.apply(peak_limit=4 * LIMIT)
    with torch._dynamo.config.patch(cache_size_limit=4):
        compiled = torch.compile(chain, backend="aot_eager", fullgraph=True)
        for rows in (100, 200, 11_000, 14_000, 18_000):
            assert step(compiled, torch.randn(rows, 32), layers)[0] <= 4 * LIMIT
    assert graphs() == 2


def test_the_cache_serves_a_plan_only_within_its_range(layers, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    layers, limit, hits = layers[:8], 3_700_000, []
    torch_overlay.apply(peak_limit=limit)
    for rows in (200, 4000, 3900, 300):
        torch.compiler.reset()
        counters.clear()
        with config.patch(enable_autograd_cache=True):
            compiled = torch.compile(chain, dynamic=True)
            assert step(compiled, torch.randn(rows, 32), layers)[0] <= limit
        hits.append(counters["aot_autograd"]["autograd_cache_hit"])
    # Older releases keep only the latest entry for a key.
    assert hits[:3] == [0, 0, 1]
    assert hits[3] == 1 or torch.__version__ < "2.8"


def test_a_declared_range_is_planned_at_its_top(layers):
    torch_overlay.apply(peak_limit=LIMIT)
    compiled = torch.compile(chain, backend="aot_eager")
    for rows in (64, 4096):
        x = torch.randn(rows, 32)
        torch._dynamo.mark_dynamic(x, 0, min=2, max=4096)
        assert step(compiled, x, layers)[0] <= LIMIT
    assert graphs() == 1


def test_a_declared_range_with_no_top_warns(layers):
    torch_overlay.apply(peak_limit=LIMIT)
    x = torch.randn(64, 32)
    torch._dynamo.mark_dynamic(x, 0, min=8, max=2**40)
    with pytest.warns(RuntimeWarning, match=r"holds only until L\['x'\].size\(\)\[0\]"):
        torch.compile(chain, backend="aot_eager")(x, layers)

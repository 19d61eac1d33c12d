"""Peak plans, judged by the allocator."""

import pytest
from benchmarks.probe import Probe
from support import (
    assert_step_matches_eager,
    chain,
    chain_inputs,
    compiled_step,
    held_bytes,
    last_plan,
    needs_data_dependent_shapes,
    needs_transformers,
)

import torch
import torch_overlay
from torch._dynamo.utils import counters
from torch._functorch import config
from torch_overlay._cli.models import build, checkpointed
from torch_overlay._graphs.costs.model import CostModel


def measure(probe, budget=1, backend="aot_eager"):
    torch.compiler.reset()
    with config.patch(activation_memory_budget=budget):
        step = probe.measure(torch.compile(probe.model, backend=backend))
    assert step.gradient_error < 1e-5
    return step


@pytest.mark.parametrize("architecture", ["llama", "bert"])
def test_the_lowest_plan_beats_checkpointing_by_hand(architecture):
    probe = Probe(*build(architecture, 4))
    by_hand = probe.measure(checkpointed(probe.model))
    torch_overlay.apply(planner="peak")
    ours = measure(probe, 0)
    assert ours.peak <= by_hand.peak
    assert ours.recomputed < by_hand.recomputed
    assert ours.peak == pytest.approx(last_plan().predicted_peak, rel=0.01)


@pytest.mark.parametrize("architecture, layers", [("t5", 2), ("vit", 3), ("resnet", 3)])
@needs_transformers
@pytest.mark.slow
def test_within_stocks_peak_with_no_more_recomputation(architecture, layers):
    from benchmarks import transformers_models

    probe = Probe(*transformers_models.build(architecture, layers))
    stock = measure(probe, 0.2)
    torch_overlay.apply(peak_limit=stock.peak)
    ours = measure(probe)
    assert ours.peak <= stock.peak * 1.01
    assert ours.recomputed <= stock.recomputed
    assert last_plan().predicted_peak <= stock.peak


def test_the_budget_runs_up_to_pytorchs_default_plan():
    probe = Probe(*build("gpt2", 3))
    default = measure(probe)
    torch_overlay.apply(planner="peak")
    steps = [measure(probe, budget) for budget in (0, 0.2, 1)]
    assert steps[0].peak < steps[1].peak < steps[2].peak
    assert steps[2] == default


def test_an_unreachable_limit_warns_once_with_both_numbers():
    torch_overlay.apply(peak_limit=1000)
    with pytest.warns(RuntimeWarning, match="1000 bytes") as caught:
        assert_step_matches_eager(chain, chain_inputs(), 1)
    (warning,) = (w for w in caught if "torch_overlay" in str(w.message))
    lowest = last_plan().predicted_peak
    assert f"{lowest} bytes" in str(warning.message)
    torch.compiler.reset()
    torch_overlay.apply(planner="peak")
    compiled_step(chain, chain_inputs(), 0)
    assert last_plan().predicted_peak == lowest


@needs_data_dependent_shapes
def test_a_graph_that_cannot_be_modelled_says_so():
    def loss(x, *weights):
        return chain(x.repeat_interleave((x[:, 0] > 0) + 1, 0), *weights)

    torch_overlay.apply(peak_limit="1MiB")
    with (
        torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True),
        pytest.warns(RuntimeWarning, match="ordinary plan.*depends on data"),
    ):
        assert_step_matches_eager(loss, chain_inputs(), 0.5)
    assert last_plan().predicted_peak is None


def test_a_bug_in_the_reader_fails_the_tests_but_not_a_users_compile(monkeypatch):
    monkeypatch.setattr(CostModel, "scratch_bytes", lambda *_: [][0])
    torch_overlay.apply(peak_limit="1MiB")
    with pytest.raises(Exception, match="cannot be read.*IndexError"):
        compiled_step(chain, chain_inputs(2), 1)
    monkeypatch.delenv("_TORCH_OVERLAY_STRICT")
    with pytest.warns(RuntimeWarning, match="ordinary plan.*IndexError"):
        assert_step_matches_eager(chain, chain_inputs(2), 1)


def test_a_reset_forgets_the_graphs_before_it(recwarn):
    torch_overlay.apply(peak_limit="1MiB")
    compiled_step(chain, chain_inputs(2), 1)
    torch.compiler.reset()
    torch.compile(lambda x: x + 1, backend="aot_eager")(torch.ones(1))
    torch.compile(chain, backend="aot_eager")(*chain_inputs(2))
    assert [record.name for record in torch_overlay.status().graphs] == ["0/0", "1/0"]
    assert not [w for w in recwarn if "each compiled graph" in str(w.message)]


def test_several_graphs_warn_but_a_recompile_does_not(recwarn):
    def broken(x, *weights):
        first = chain(x, *weights)
        torch._dynamo.graph_break()
        return chain(x * first, *weights)

    def warned():
        return sum("each compiled graph" in str(w.message) for w in recwarn)

    torch_overlay.apply(peak_limit="1MiB")
    compiled = torch.compile(chain, backend="aot_eager")
    for rows in (100, 200):
        compiled(*chain_inputs(2, rows))
    assert (len(torch_overlay.status().graphs), warned()) == (2, 0)
    compiled_step(broken, chain_inputs(2), 1)
    assert warned() == 1


@pytest.mark.slow
def test_the_options_are_in_the_cache_key(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    hits = []
    limited = {"peak_limit": "150KiB"}
    for options in [limited, {"peak_limit": "1GiB"}, {}, {"planner": "peak"}, limited]:
        counters.clear()
        torch.compiler.reset()
        torch_overlay.apply(**options)
        compiled_step(chain, chain_inputs(), 1, "inductor", enable_autograd_cache=True)
        hits.append(counters["aot_autograd"]["autograd_cache_hit"])
    assert hits == [0, 0, 0, 0, 1]


@pytest.mark.parametrize(
    "backend", ["eager", "cudagraphs", "aot_eager_default_partitioner"]
)
def test_a_backend_that_ignores_the_limit_is_named(backend):
    torch_overlay.apply(peak_limit="1MiB")
    with pytest.warns(RuntimeWarning, match=f"peak_limit is unused.*'{backend}'"):
        torch.compile(chain, backend=backend)(*chain_inputs(2))


def test_a_graph_with_no_backward_does_not_call_the_limit_unused(recwarn):
    torch_overlay.apply(peak_limit="1MiB")
    inputs = chain_inputs(2)
    torch.compile(lambda x: x.T[:2], backend="aot_eager")(inputs[0])
    with torch.no_grad():
        torch.compile(chain, backend="aot_eager")(*inputs)
    compiled_step(chain, inputs, 1)
    assert not [w for w in recwarn if "is unused" in str(w.message)]


@pytest.mark.skipif(
    not hasattr(torch.autograd.graph, "region_activation_memory_budget"),
    reason="not in this release",
)
@pytest.mark.parametrize("budget, limit", [(0.3, "1GiB"), (0.8, "250KiB"), (0, "1GiB")])
def test_a_regions_budget_and_the_limit_both_hold(budget, limit):
    def loss(*inputs):
        with torch.autograd.graph.region_activation_memory_budget(budget):
            return chain(*inputs)

    inputs = chain_inputs(12)
    whole = held_bytes(torch.compile(chain, backend="aot_eager"), inputs)
    torch.compiler.reset()
    torch_overlay.apply(peak_limit=limit)
    assert (
        held_bytes(torch.compile(loss, backend="aot_eager"), inputs) <= budget * whole
    )
    assert last_plan().predicted_peak <= torch_overlay.status().options["peak_limit"]
    assert not last_plan().warnings


@pytest.mark.skipif(
    not hasattr(torch.autograd.graph, "region_activation_memory_budget"),
    reason="not in this release",
)
def test_a_regions_budget_that_the_limit_rules_out_warns():
    def loss(*inputs):
        with torch.autograd.graph.region_activation_memory_budget(0.0):
            return chain(*inputs)

    torch_overlay.apply(peak_limit="250KiB")
    with pytest.warns(RuntimeWarning, match="No plan found meets both"):
        compiled_step(loss, chain_inputs(12), 1)
    assert last_plan().predicted_peak <= 250 * 1024

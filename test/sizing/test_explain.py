import functools
import json

import pytest
from benchmarks.probe import Probe
from support import chain, chain_inputs

import torch
import torch.nn.functional as F
import torch_overlay
from torch.testing._internal.two_tensor import TwoTensor
from torch_overlay._cli.models import build
from torch_overlay._cli.probe import observe
from torch_overlay._report.text import typed_size


@pytest.fixture(scope="module")
def frontier():
    model, batch = build("llama", 3)
    return torch_overlay.explain(model, *batch)


def test_a_point_is_what_that_limit_measures(frontier):
    point = frontier.points[len(frontier.points) // 2]
    probe = Probe(*build("llama", 3))
    torch_overlay.apply(peak_limit=point.peak)
    step = probe.measure(torch.compile(probe.model, backend="aot_eager"))
    assert step.peak == pytest.approx(point.peak, rel=0.01)
    assert step.recomputed == pytest.approx(point.recomputed, abs=0.01)


def test_the_table_the_data_and_the_plot(frontier, tmp_path):
    peaks = [point.peak for point in frontier.points]
    assert peaks == sorted(set(peaks))
    assert "blocks.*.up" in str(frontier)
    data = frontier.to_dict()
    assert json.loads(json.dumps(data)) == data
    assert [max(point["memory"]) for point in data["points"]] == peaks
    pytest.importorskip("matplotlib")
    assert len(frontier.plot(tmp_path / "plot.png").axes) == 2
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("as_function", [False, True])
def test_a_meta_model_gives_the_same_frontier(frontier, as_function, capsys):
    with torch.device("meta"):
        model, batch = build("llama", 3)
    step = (lambda *inputs: model(*inputs)) if as_function else model
    assert torch_overlay.explain(step, *batch) == frontier
    assert all(weight.is_meta for weight in model.parameters())
    assert "explain: tracing" in capsys.readouterr().err


def test_terabytes_are_not_allocated_and_nothing_is_left_behind():
    with torch.device("meta"):
        inputs = chain_inputs(3, rows=2**36)
    torch_overlay.apply()
    before = torch_overlay.status()
    for _ in range(10):  # more than Dynamo's recompile limit
        assert torch_overlay.explain(chain, *inputs).points[0].peak > 2**42
    assert torch_overlay.status() == before


def test_the_model_is_not_run():
    model = torch.nn.BatchNorm1d(4)
    torch_overlay.explain(model, input=torch.randn(8, 4))
    assert model.num_batches_tracked == 0
    assert not torch_overlay.status().active


def broken(x):
    torch._dynamo.graph_break()
    return x.sum()


@pytest.mark.parametrize(
    "function, cause",
    [(broken, "one graph"), (lambda x: x.detach() + 1, "no backward")],
)
def test_errors_name_their_cause(function, cause):
    with pytest.raises(ValueError, match=cause):
        torch_overlay.explain(function, torch.randn(4, requires_grad=True))


def test_it_says_what_it_modelled_and_what_is_live_at_the_peak(frontier):
    model, batch = build("llama", 3)
    assert "Modelled for cpu under aot_eager" in str(frontier)
    assert frontier.weight_bytes == sum(t.nbytes for t in (*model.parameters(), *batch))
    for point in frontier.points:
        assert sum(tensor.bytes for tensor in point.at_peak) == point.peak
        assert (
            sum(t.bytes for t in point.at_peak if t.op == "scratch") < point.peak / 10
        )
    assert "live at its peak" in str(frontier)


def attend(x, weight):
    with torch.autocast("cuda", torch.bfloat16):
        heads = F.layer_norm(x @ weight, [64])[None, None]
        return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.1).sum()


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_cuda_is_modelled_without_a_gpu_or_a_compiler(backend):
    inputs = torch.randn(4096, 64), torch.randn(64, 64, requires_grad=True)
    with torch._inductor.config.patch({"cpp.cxx": ("/no/compiler",)}):
        frontier = torch_overlay.Target("cuda", backend).explain(attend, *inputs)
    assert f"cuda under {backend}" in str(frontier)
    default = frontier.points[-1]
    # The CPU would hold all 4096 x 4096 scores.
    assert default.peak < 4096 * 4096
    sizes = {t.op: t.bytes for t in default.saved if t.shape[-2:] == (4096, 64)}
    assert sizes["_scaled_dot_product_flash_attention"] == 4096 * 64 * 2


def test_cudas_autocast_is_modelled_and_then_undone():
    def loss(x, weight):
        return (x @ weight).softmax(-1).sum()

    def saved_bytes(device):
        target = torch_overlay.Target(device, "aot_eager", autocast=torch.bfloat16)
        saved = target.explain(loss, *inputs).points[-1].saved
        return next(tensor.bytes for tensor in saved if "softmax" in tensor.op)

    inputs = chain_inputs(1)
    assert (saved_bytes("cuda"), saved_bytes("cpu")) == (256 * 16 * 4, 256 * 16 * 2)
    with torch.autocast("cpu", torch.bfloat16):
        assert loss(*inputs).dtype == torch.bfloat16


@pytest.mark.parametrize(
    "settings", [{"device": "tpu"}, {"backend": "eager"}, {"autocast": torch.float32}]
)
def test_an_unknown_target_is_named(settings):
    with pytest.raises(ValueError, match=f"{next(iter(settings))} must be one of"):
        torch_overlay.Target(**settings)


@pytest.mark.parametrize(
    "optimizer, given",
    [
        (torch.optim.AdamW, "adamw"),
        (torch.optim.SGD, torch.optim.SGD),
        (
            functools.partial(torch.optim.SGD, momentum=0.9),
            torch.optim.SGD([torch.ones(1)], momentum=0.9),
        ),
    ],
)
def test_a_plan_that_fits_is_what_training_takes(frontier, optimizer, given):
    size = frontier.fit("1GiB", given).total * 2 // 3
    fit = frontier.fit(size, given)
    assert f'memory_limit="{typed_size(size)}"' in str(fit)
    assert fit and 0 < fit.point.recomputed < frontier.points[0].recomputed

    def train():
        model, batch = build("llama", 3)
        stepper = optimizer(model.parameters())
        for _ in range(2):
            compiled(model, batch).backward()
            stepper.step()
            stepper.zero_grad()

    torch_overlay.apply(peak_limit=fit.point.peak)
    compiled = torch.compile(lambda model, batch: model(*batch), backend="aot_eager")
    train()
    assert observe(train)[0] == pytest.approx(fit.total, rel=0.02)
    assert fit.total <= size


def test_a_device_that_is_too_small_says_what_is_missing(frontier):
    fit = frontier.fit("1MiB")
    assert not fit and fit.point is frontier.points[0]
    assert frontier.fit(2**20 + fit.missing) and not frontier.fit(
        2**20 + fit.missing - 1
    )
    assert "is missing" in str(fit)
    with pytest.raises(ValueError, match="optimizer must be.*adamw.*'lion'"):
        frontier.fit("1GiB", "lion")


def test_a_frozen_subclass_does_not_shift_which_weights_are_trained():
    def loss(pair, first, second):
        return pair * 2, (first @ second).sum()

    pair = TwoTensor(torch.ones(2), torch.ones(2))
    weights = [torch.ones(shape, requires_grad=True) for shape in [(3, 4), (4, 5)]]
    frontier = torch_overlay.explain(loss, pair, *weights)
    assert [weight.shape for weight in frontier.trained] == [(3, 4), (4, 5)]

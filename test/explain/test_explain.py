import json

import pytest
from support import chain, chain_inputs

import torch
import torch_overlay
from torch_overlay._cli.models import build
from torch_overlay._cli.probe import Probe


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

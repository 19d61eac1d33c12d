"""Tiles beyond a training head: evaluation, rows that data picks, MLPs and experts."""

import re

import pytest
from support import INDUCTOR, last_plan, needs_data_dependent_shapes

import torch
import torch.nn.functional as F
import torch_overlay
from torch_overlay._cli.probe import observe


ROWS, WIDTH, CLASSES = 512, 8, 1000
LOGITS_BYTES = ROWS * CLASSES * 4
BACKENDS = ["aot_eager", INDUCTOR]

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch_overlay. (peak_limit is|memory_limit is unused)",
    "error:tiles run op by op",
)


def leaves(*shapes):
    return [torch.randn(shape).mul(0.3).requires_grad_() for shape in shapes]


def head_inputs(rows=ROWS):
    return *leaves((rows, WIDTH), (CLASSES, WIDTH)), torch.randint(CLASSES, (rows,))


def step(function, inputs):
    result = function(*inputs)
    wanted = [each for each in inputs if each.requires_grad]
    return result, torch.autograd.grad(result.square().sum(), wanted)


def assert_tiled(function, compiled, inputs, most):
    actual, expected = (step(f, inputs) for f in (compiled, function))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
    assert "runs in tiles" in last_plan().tiling
    assert observe(lambda: step(compiled, inputs))[0] <= most


def scores(x, weight, labels):
    logits = (x @ weight.T).float()
    return F.cross_entropy(logits, labels), (logits.argmax(-1) == labels).sum()


@torch.no_grad()
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("option", ["peak_limit", "memory_limit"])
def test_evaluation_is_tiled_for_any_batch(backend, option):
    torch_overlay.apply(**{option: LOGITS_BYTES // 2})
    compiled = torch.compile(scores, backend=backend)
    for rows in (ROWS, 5, 2 * ROWS):
        inputs = head_inputs(rows)
        torch.testing.assert_close(compiled(*inputs), scores(*inputs))
        assert observe(lambda i=inputs: compiled(*i))[0] <= LOGITS_BYTES // 2
    graphs = torch_overlay.status().graphs
    assert ["runs in tiles" in each.tiling for each in graphs] == [True, True]


@torch.no_grad()
@pytest.mark.parametrize("option", ["peak_limit", "memory_limit"])
def test_evaluation_that_fits_or_returns_its_logits_is_left_alone(option):
    torch_overlay.apply(**{option: "1GiB"})
    torch.compile(scores, backend="aot_eager")(*head_inputs())
    torch.compiler.reset()
    torch_overlay.apply(**{option: "1MiB"})
    x, weight, _ = head_inputs()
    torch._dynamo.maybe_mark_dynamic(x, 0)
    torch.compile(F.linear, backend="aot_eager")(x, weight)
    assert not torch_overlay.status().graphs


@torch.no_grad()
def test_evaluation_that_cannot_be_tiled_says_where():
    torch_overlay.apply(peak_limit=1)
    torch.compile(lambda x, w, _: (x @ w.T).softmax(0).sum(), backend="aot_eager")(
        *head_inputs()
    )
    said = rf"since aten::_softmax at {re.escape(__file__)}:\d+ works across rows"
    assert re.search(said, last_plan().tiling)


def masked(x, weight, labels):
    wanted = labels >= 0
    return F.cross_entropy(x.tanh()[wanted] @ weight.T, labels[wanted], reduction="sum")


@needs_data_dependent_shapes
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("is_dynamic", [False, True])
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_rows_that_data_picks_are_planned_for_all_of_them(backend, is_dynamic):
    torch_overlay.apply(peak_limit=LOGITS_BYTES // 2)
    compiled = torch.compile(masked, backend=backend, fullgraph=True)
    *inputs, labels = head_inputs()
    for count in (3, 0, 1, ROWS):
        given = *inputs, labels.where(torch.arange(ROWS) < count, -1)
        for each in given[::2] * is_dynamic:
            torch._dynamo.maybe_mark_dynamic(each, 0)
        assert_tiled(masked, compiled, given, last_limit())
    assert len(torch_overlay.status().graphs) == 1


def last_limit():
    return torch_overlay.status().options["peak_limit"]


def gated(x, gate, up, down):
    return x + (F.silu(x @ gate) * (x @ up)) @ down


def fused(x, both, bias, down):
    gate, up = torch.addmm(bias, x, both).chunk(2, -1)
    return (F.gelu(gate) * up) @ down


def adapted(x, up, down, a, b):
    wide = (x @ up.detach() + x @ a @ b).relu()
    return wide @ down + up.sum()


def experts(x, up, down):
    return torch.bmm(torch.bmm(x, up).tanh(), down)


def grouped_experts(x, up, down):
    ends = torch.tensor([200, 200, 411, ROWS], dtype=torch.int32)
    return torch._grouped_mm(torch._grouped_mm(x, up, ends).tanh(), down, ends)


WIDE = 7 * WIDTH
MLPS = {
    gated: [(ROWS, WIDTH), (WIDTH, WIDE), (WIDTH, WIDE), (WIDE, WIDTH)],
    fused: [(ROWS, WIDTH), (WIDTH, WIDE), (WIDE,), (WIDE // 2, WIDTH)],
    adapted: [(ROWS, WIDTH), (WIDTH, WIDE), (WIDE, WIDTH), (WIDTH, 2), (2, WIDE)],
    experts: [(3, ROWS, WIDTH), (3, WIDTH, WIDE), (3, WIDE, WIDTH)],
    grouped_experts: [(ROWS, WIDTH), (4, WIDTH, WIDE), (4, WIDE, WIDTH)],
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("mlp", MLPS)
def test_an_mlp_never_holds_two_of_its_wide_tensors(mlp, backend):
    inputs = leaves(*MLPS[mlp])
    if mlp is grouped_experts:
        if torch.__version__ < "2.10":
            pytest.skip("it has no kernel for the CPU")
        inputs = [each.detach().bfloat16().requires_grad_() for each in inputs]
    torch_overlay.apply(peak_limit=1)
    compiled = torch.compile(mlp, backend=backend)
    actual, expected = (step(f, inputs) for f in (compiled, mlp))
    for ours, eagers in zip((actual[0], *actual[1]), (expected[0], *expected[1])):
        tolerance = 0.03 if ours.dtype == torch.bfloat16 else 1e-5
        assert (ours - eagers).norm() <= tolerance * eagers.norm()
    assert "runs in tiles" in last_plan().tiling
    assert observe(lambda: step(compiled, inputs))[0] <= 2 * 7 * inputs[0].nbytes


def test_an_mlp_is_tiled_only_below_what_recomputing_reaches():
    def stack(x, *weights):
        for _ in range(12):
            x = gated(x, *weights) / 2
        return x

    inputs, said = leaves(*MLPS[gated]), []
    for limit in (90, 30):
        torch.compiler.reset()
        torch_overlay.apply(peak_limit=limit * inputs[0].nbytes)
        compiled = torch.compile(stack, backend="aot_eager")
        torch.testing.assert_close(step(compiled, inputs), step(stack, inputs))
        assert observe(lambda f=compiled: step(f, inputs))[0] <= last_limit()
        said.append(last_plan().tiling)
    assert said[0] == "" and said[1].endswith("as do 11 more")

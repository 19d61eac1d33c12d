"""Tiled losses, against eager's gradients and the allocator."""

import itertools
import re

import pytest
from support import EAGER_BACKENDS, gradients, INDUCTOR, last_plan, slow

import torch
import torch.nn.functional as F
import torch_overlay
from torch_overlay._cli.probe import observe
from torch_overlay._graphs.rewrites import alignment, own_costs
from torch_overlay._graphs.rewrites.program import parse, Program


BATCH, TOKENS, WIDTH, CLASSES = 3, 171, 8, 1000
LOGITS_BYTES = BATCH * TOKENS * CLASSES * 4

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch_overlay. peak_limit is", "error:tiles run op by op"
)


def make_inputs(tokens=TOKENS, batch=BATCH, width=WIDTH, classes=CLASSES):
    shapes = (batch, tokens, width), (classes, width), (classes,)
    labels = torch.randint(classes, (batch, tokens))
    labels[0, :9] = -100
    return *(torch.randn(shape).mul(0.5).requires_grad_() for shape in shapes), labels


def entropy(logits, labels, **settings):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **settings)


def plain(x, weight, bias, labels):
    return entropy(x @ weight.T, labels)


def with_a_bias(x, weight, bias, labels):
    return entropy(F.linear(x, weight, bias), labels, reduction="sum") / 100


def shifted(x, weight, bias, labels):
    return entropy(F.linear(x, weight, bias)[:, :-1], labels[:, 1:])


def without_a_prompt(x, weight, bias, labels):
    return entropy(F.linear(x, weight, bias)[:, 5:-2], labels[:, 7:])


def smoothed_and_weighted(x, weight, bias, labels):
    weights = bias.detach().abs() + 0.1
    return entropy(x @ weight.T, labels, weight=weights, label_smoothing=0.1)


def tied_and_capped(x, weight, bias, labels):
    hidden = x + F.embedding(labels.clamp(0), weight)
    return entropy((hidden @ weight.T / 3).tanh() * 3, labels)


def padded_vocabulary(x, weight, bias, labels):
    return entropy((x @ weight.T)[..., :-24], labels.clamp(max=CLASSES - 25))


def with_a_z_loss(x, weight, bias, labels):
    logits = x @ weight.T
    return entropy(logits, labels) + logits.logsumexp(-1).square().mean() / 100


def per_token(x, weight, bias, labels):
    losses = entropy(x @ weight.T, labels, reduction="none")
    return (losses * losses.detach().sigmoid()).mean()


def preference(x, weight, bias, labels):
    scores = (x @ weight.T)[:, :-1].log_softmax(-1)
    picked = scores.gather(-1, labels[:, 1:, None].clamp(0)).squeeze(-1).mean(1)
    return -F.logsigmoid(picked[0] - picked[1:]).sum()


def distillation(x, weight, bias, labels):
    teacher = (x.detach().flip(0) @ weight.detach().T / 2).softmax(-1)
    student = (F.linear(x, weight, bias) / 2).log_softmax(-1)
    return F.kl_div(student, teacher, reduction="batchmean")


def squared_error(x, weight, bias, labels):
    return (x @ weight.T - bias).square().mean()


def two_heads(x, weight, bias, labels):
    return plain(x, weight, bias, labels) - plain(x.cos(), weight * 2, bias, labels) / 2


def with_an_accuracy(x, weight, bias, labels):
    logits = x @ weight.T
    return entropy(logits, labels) + (logits.argmax(-1) == labels).float().mean()


def clipped_gradient(x, weight, bias, labels):
    """Its backward is not linear in the tangent, so it cannot be scaled afterwards."""
    return entropy(Clipped.apply(x @ weight.T), labels)


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient.clamp(-1e-3, 1e-3)


LOSSES = [
    *(plain, with_a_bias, shifted, without_a_prompt, smoothed_and_weighted),
    *(tied_and_capped, padded_vocabulary, with_a_z_loss, per_token, preference),
    *(distillation, squared_error, two_heads, with_an_accuracy, clipped_gradient),
]
ON_INDUCTOR = (
    shifted,
    squared_error,
    two_heads,
)


def on_backends(losses):
    yield from itertools.product(losses, EAGER_BACKENDS)
    yield from (slow(loss, "inductor") for loss in losses if loss in ON_INDUCTOR)


def step(loss, inputs, scale=7.0):
    """A tangent other than 1 shows gradients that were not scaled."""
    result = loss(*inputs)
    wanted = [x for x in inputs if x.requires_grad]
    return result, torch.autograd.grad(result * scale, wanted, allow_unused=True)


def assert_tiled(loss, compiled, inputs, most=0.5 * LOGITS_BYTES, **tolerances):
    tolerances = tolerances or {"rtol": 1e-4, "atol": 1e-5}
    torch.testing.assert_close(step(compiled, inputs), step(loss, inputs), **tolerances)
    assert "runs in tiles" in last_plan().tiling and "not" not in last_plan().tiling
    peak, _ = observe(lambda: step(compiled, inputs))
    assert peak <= min(most, 1.01 * last_plan().predicted_peak)


@pytest.mark.parametrize("loss, backend", list(on_backends(LOSSES)))
def test_a_tiled_loss_matches_eager(loss, backend):
    torch_overlay.apply(peak_limit=1)
    assert_tiled(loss, torch.compile(loss, backend=backend), make_inputs())


@pytest.mark.parametrize("loss, backend", list(on_backends([shifted, squared_error])))
def test_one_compile_serves_changing_sizes(loss, backend):
    torch_overlay.apply(peak_limit=1)
    compiled = torch.compile(loss, backend=backend)
    for batch, tokens in [(3, 171), (2, 12), (4, 100), (2, 33)]:
        inputs = make_inputs(tokens, batch)
        for tensor in (inputs[0], inputs[3]):
            torch._dynamo.maybe_mark_dynamic(tensor, [0, 1])
        assert_tiled(loss, compiled, inputs)
    assert len(torch_overlay.status().graphs) == 1


@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
@pytest.mark.parametrize("uses_logits", [False, True])
def test_returned_logits_cost_one_copy(backend, uses_logits):
    def model(x, weight, bias, labels):
        logits = F.linear(x, weight, bias)
        return entropy(logits[:, :-1], labels[:, 1:]), logits

    def loss_of(model):
        def loss(*inputs):
            own, logits = model(*inputs)
            return own + logits[1, 2].sum() if uses_logits else own

        return loss

    torch_overlay.apply(peak_limit=1)
    compiled = loss_of(torch.compile(model, backend=backend))
    inputs, most = make_inputs(), (1.5 + 0.4 * uses_logits) * LOGITS_BYTES
    assert_tiled(loss_of(model), compiled, inputs, most)


@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
def test_a_tangent_that_is_not_finite_spares_the_rows_that_eager_spares(backend):
    """A sum that is divided by a count of zero outside the graph gets such a one."""
    *leaves, labels = make_inputs()
    torch_overlay.apply(peak_limit=1)
    compiled = torch.compile(with_a_bias, backend=backend)
    for scale in (float("inf"), float("nan"), 0.0):
        for each in (labels, torch.full_like(labels, -100)):
            ours, eager = (
                step(f, (*leaves, each), scale)[1] for f in (compiled, with_a_bias)
            )
            for actual, expected in zip(ours, eager):
                assert torch.equal(actual == 0, expected == 0)
                assert torch.equal(actual.isfinite(), expected.isfinite())
    assert "runs in tiles" in last_plan().tiling


def test_rows_that_a_shift_drops_do_not_divide_by_zero():
    def loss(x, weight, bias, labels):
        is_kept = torch.arange(CLASSES) % (labels[:, 3:, None].abs() + 1) == 0
        return ((x @ weight.T)[:, 1:-2] * is_kept).logsumexp(-1).mean()

    torch_overlay.apply(peak_limit=1)
    compiled = torch.compile(loss, backend="aot_eager")
    assert_tiled(loss, compiled, make_inputs(), most=4 * LOGITS_BYTES)


def test_several_tangents_at_once():
    def losses(x, weight, bias, labels):
        return entropy(F.linear(x, weight, bias), labels, reduction="none")

    inputs, tangents = make_inputs(), torch.randn(3, BATCH * TOKENS)
    torch_overlay.apply(peak_limit=1)
    ours, eager = (
        torch.autograd.grad(f(*inputs), inputs[:3], tangents, is_grads_batched=True)
        for f in (torch.compile(losses, backend="aot_eager"), losses)
    )
    assert "runs in tiles" in last_plan().tiling
    torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("loss, limit", [(with_a_bias, "1G"), (per_token, 1)])
def test_a_padded_head_matches_eager(loss, limit, monkeypatch):
    """Only a GPU's heads are padded, and the CPU stands in for one."""
    monkeypatch.setattr(alignment, "_DEVICES", ("cpu",))
    inputs, compiled = make_inputs(classes=1001), torch.compile(loss)
    torch_overlay.apply(peak_limit=limit)
    with torch._functorch.config.patch(enable_autograd_cache=False):
        actual = step(compiled, inputs)
    torch.testing.assert_close(actual, step(loss, inputs), rtol=1e-4, atol=1e-5)
    assert bool(re.search("x 1024 .* runs in tiles", last_plan().tiling)) == (
        limit == 1
    )


def test_the_forwards_tiles_never_run_again():
    """They would make the returned logits again, for the sake of each row's maximum."""

    def model(x, weight, bias, labels):
        logits = x.sin() @ weight.T
        return entropy(logits, labels), logits

    torch_overlay.apply(memory_limit="100GiB")
    loss, _ = torch.compile(model, backend="aot_eager_decomp_partition")(*make_inputs())
    with torch.profiler.profile() as profiler:
        loss.backward()
    # A tangent that takes no memory makes the op dispatch again, within itself.
    runs = [
        event
        for event in profiler.events()
        if event.name == "torch_overlay::run_in_tiles"
    ]
    assert sum(run.cpu_parent.name != run.name for run in runs) == 1


def test_nothing_is_tiled_where_inductor_fits_the_default_plan():
    inputs = make_inputs()
    stock = torch.compile(plain)
    step(stock, inputs)
    peak, _ = observe(lambda: step(stock, inputs))
    torch.compiler.reset()
    torch_overlay.apply(peak_limit=int(1.05 * peak))
    step(torch.compile(plain), inputs)
    assert "default plan" in last_plan().reason and not last_plan().tiling


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast_tiles_add_up_no_worse_than_eager(dtype):
    def loss(x, weight, bias, labels):
        with torch.autocast("cpu", dtype):
            return entropy(F.linear(x, weight, bias).float(), labels)

    def errors(function):
        _, actual = step(function, inputs, scale=1024)
        return [((a - e).norm() / e.norm()).item() for a, e in zip(actual, exact)]

    inputs = make_inputs()
    _, exact = step(lambda x, w, b, t: entropy(F.linear(x, w, b), t), inputs, 1024)
    torch_overlay.apply(peak_limit=1)
    ours = errors(torch.compile(loss, backend="aot_eager"))
    assert "runs in tiles" in last_plan().tiling
    assert all(a <= 1.5 * e for a, e in zip(ours, errors(loss)))


@pytest.mark.parametrize("loss", [plain, shifted, tied_and_capped, distillation])
@pytest.mark.parametrize("backend", ["aot_eager", "aot_eager_decomp_partition"])
def test_a_scalar_loss_reruns_no_matmul(loss, backend):
    inputs = make_inputs()
    torch_overlay.apply(peak_limit=LOGITS_BYTES // 2)
    compiled = torch.compile(loss, backend=backend)
    assert_tiled(loss, compiled, inputs)
    ours, eager = (observe(lambda f=f: step(f, inputs))[1] for f in (compiled, loss))
    assert ours <= 1.01 * eager


def test_more_room_gives_larger_tiles_and_enough_gives_none():
    said = []
    for limit in (LOGITS_BYTES // 4, 2 * LOGITS_BYTES, 8 * LOGITS_BYTES):
        torch.compiler.reset()
        torch_overlay.apply(peak_limit=limit)
        step(
            torch.compile(plain, backend="aot_eager"), make_inputs(tokens=342, batch=1)
        )
        said.append(last_plan().tiling)
    small, large = (int(each.split()[-2]) for each in said[:2])
    assert small < large and said[2] == ""


def test_the_peak_planners_range_reaches_down_to_tiles():
    peaks = []
    for budget in (0, 0.3, 0.95, 1):
        torch.compiler.reset()
        torch_overlay.apply(planner="peak")
        with torch._functorch.config.patch(activation_memory_budget=budget):
            step(torch.compile(plain, backend="aot_eager"), make_inputs())
        peaks.append(last_plan().predicted_peak)
    assert peaks == sorted(peaks) and peaks[0] < LOGITS_BYTES / 2 < peaks[-1] / 4


@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda logits: logits - logits.mean(0), "across rows"),
        (lambda logits: logits / logits.abs().sum(), "rows"),
        (lambda logits: logits.softmax(1), "across rows"),
        (lambda logits: logits.cumsum(1), "aten::cumsum"),
        (lambda logits: logits.flip(0), "flip|rev"),
        (lambda logits: logits.roll(1, 1), "roll"),
        (
            lambda logits: F.pad(logits[:, 1:] - logits[:, :-1], (0, 0, 1, 0)),
            "shift|pad",
        ),
        (lambda logits: logits.transpose(1, 2).reshape(logits.shape), "rows|columns"),
    ],
)
def test_what_mixes_rows_is_left_alone(change, cause):
    def loss(x, weight, bias, labels):
        return entropy(change(F.linear(x, weight, bias)), labels)

    inputs = make_inputs()
    torch_overlay.apply(peak_limit=1)
    actual = step(torch.compile(loss, backend="aot_eager"), inputs)
    torch.testing.assert_close(actual, step(loss, inputs))
    assert re.search(f"is not tiled, since .*({cause})", str(last_plan()))


@pytest.mark.parametrize(
    "draw, words",
    [
        (lambda logits: F.dropout(logits, 0.5), "runs in tiles"),
        (
            lambda logits: logits * torch.rand_like(logits),
            "not tiled, since .* is random",
        ),
    ],
)
def test_a_draw_on_the_logits_is_eagers(draw, words, monkeypatch):
    def loss(x, weight, bias, labels):
        return draw(x @ weight.T).abs().sum()

    def outcome(function):
        torch.manual_seed(0)
        return (result := function(*inputs)), gradients(result, inputs[:2])

    monkeypatch.setattr("torch_overlay._graphs.policy.variants._WORTHWHILE", 100)
    inputs = make_inputs()
    torch_overlay.apply(peak_limit=1)
    actual = outcome(torch.compile(loss, backend="aot_eager"))
    torch.testing.assert_close(actual, outcome(loss), rtol=1e-4, atol=1e-4)
    assert re.search(words, last_plan().tiling)


@pytest.mark.parametrize("loss", [plain, with_a_bias, smoothed_and_weighted])
def test_as_many_rows_as_classes_or_as_features(loss):
    """Shapes alone then do not say which dimension is which."""
    torch_overlay.apply(peak_limit=1)
    for rows, classes in [(512, 512), (64, 512)]:
        torch.compiler.reset()
        inputs = make_inputs(rows, 1, 64, classes)
        actual = step(torch.compile(loss, backend="aot_eager"), inputs)
        torch.testing.assert_close(actual, step(loss, inputs), rtol=1e-4, atol=1e-4)


def test_adapters_are_not_taken_for_heads():
    def loss(x, weight, down, up):
        return (x @ weight + x @ down @ up).cos().sum()

    shapes = (512, 64), (64, 96), (64, 4), (4, 96)
    torch_overlay.apply(peak_limit=1)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    step(torch.compile(loss, backend="aot_eager"), inputs)
    assert last_plan().tiling == ""


def test_explain_shows_the_tiled_plans_that_a_limit_gets():
    inputs = make_inputs()
    frontier = torch_overlay.explain(shifted, *inputs)
    lowest, default = frontier.points[0], frontier.points[-1]
    assert lowest.is_tiled and not default.is_tiled
    assert "runs in tiles" in str(frontier) and "(tiled)" in str(frontier)
    torch_overlay.apply(peak_limit=1)
    assert_tiled(shifted, torch.compile(shifted, backend="aot_eager"), inputs)
    assert lowest.peak == last_plan().predicted_peak


def test_a_tiled_plan_comes_from_the_cache():
    torch_overlay.apply(peak_limit=1)
    for _ in range(2):
        torch.compiler.reset()
        assert_tiled(with_a_bias, torch.compile(with_a_bias), make_inputs())
    assert last_plan().from_cache or torch.__version__ < "2.7"


def test_a_tile_that_would_give_another_type_is_refused(monkeypatch):
    run_tile = Program.run_tile
    monkeypatch.setattr(
        Program, "run_tile", lambda *a: [part.double() for part in run_tile(*a)]
    )
    torch_overlay.apply(peak_limit=1)
    torch.compile(plain, backend="aot_eager")(*make_inputs())
    assert "another shape or type" in last_plan().tiling


@pytest.mark.parametrize("loss", [squared_error, preference])
def test_a_half_precision_tile_is_not_predicted_too_low(loss):
    *leaves, labels = make_inputs(classes=2048)
    inputs = [*(each.detach().bfloat16().requires_grad_() for each in leaves), labels]
    torch_overlay.apply(peak_limit=1)
    compiled = torch.compile(loss, backend="aot_eager")
    step(compiled, inputs)
    assert "runs in tiles" in last_plan().tiling
    assert observe(lambda: step(compiled, inputs))[0] <= last_plan().predicted_peak


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_only_the_cpu_is_charged_for_widening_a_tile(device, monkeypatch):
    def lowest(widening):
        monkeypatch.setattr(
            own_costs, "parse", lambda t: parse(t)._replace(widening_per_row=widening)
        )
        target = torch_overlay.Target(device, "aot_eager")
        point = target.explain(plain, *make_inputs()).points[0]
        assert point.is_tiled
        return point.peak

    assert (lowest(4 * CLASSES) > lowest(0)) == (device == "cpu")

"""Deferred logits against eager's, however they are used."""

import copy
import io
import math
import pickle
import re
import warnings

import pytest
from hypothesis import given, settings, strategies as st

import torch
import torch.nn.functional as F
import torch_overlay
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_overlay._cli.probe import observe
from torch_overlay._graphs.rewrites.tile_kernels import CompiledTile
from torch_overlay._model.head import cross_entropy, linear, tile_parts
from torch_overlay._model.head.deferred import Deferred
from torch_overlay._model.head.snapshots import Snapshots
from torch_overlay._model.head.tile_size import rows_in_a_tile


BATCH, TOKENS, WIDTH, WORDS = 4, 32, 8, 600


def setting(dtype=torch.float64):
    torch.manual_seed(0)
    head = nn.Linear(WIDTH, WORDS, dtype=dtype)
    hidden = torch.randn(BATCH, TOKENS, WIDTH, dtype=dtype, requires_grad=True)
    return head, hidden, torch.randint(WORDS - 8, (BATCH, TOKENS))


def outcome(use, dtype=torch.float64):
    """Return what ``use`` gave, the gradients, and what read all of the logits."""
    head, hidden, labels = setting(dtype)
    result = use(head, hidden, labels)
    if result.requires_grad:
        weights = torch.linspace(1, 2, result.numel()).view(result.shape)
        (result * weights).sum().backward()
    models = torch_overlay.status().models
    read_by = models[0].heads[0].read_by if models else None
    return (result + 0, hidden.grad, head.weight.grad, head.bias.grad), read_by


def compare(use, dtype=torch.float64, **tolerances):
    expected, _ = outcome(use, dtype)
    with torch_overlay.applied(memory_limit=1):
        actual, read_by = outcome(use, dtype)
        actual = [each if each is None else each.detach() + 0 for each in actual]
    torch.testing.assert_close(actual, list(expected), equal_nan=True, **tolerances)
    assert read_by is not None
    return read_by


def on_logits(function):
    return lambda head, hidden, labels: function(head(hidden), labels)


def entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten(), **options)


def picked(logits, labels):
    return logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0]


def with_classes_barred(logits, labels):
    logits[..., -8:] = float("-inf")
    logits[:, :, [WORDS - 9]] = 2
    logits[..., 0] = -1.5
    return entropy(logits, labels)


def class_weights():
    return torch.linspace(0.5, 2, WORDS, dtype=torch.float64)


TILED = {
    "plain": entropy,
    "sum": lambda x, y: entropy(x, y, reduction="sum"),
    "each token": lambda x, y: entropy(x, y, reduction="none"),
    "ignored": lambda x, y: entropy(x, y.where(y % 3 > 0, -100)),
    "all ignored": lambda x, y: entropy(x, y * 0 - 100),
    "all ignored, over zero": lambda x, y: entropy(x, y * 0 - 100, reduction="sum") / 0,
    "weights": lambda x, y: entropy(
        x, y.where(y % 3 > 0, -100), weight=class_weights(), label_smoothing=0.1
    ),
    "soft labels": lambda x, y: F.cross_entropy(
        x.flatten(0, 1), F.one_hot(y.flatten(), WORDS) * 0.9 + 0.1 / WORDS
    ),
    "module": lambda x, y: nn.NLLLoss()(x.log_softmax(-1).view(-1, WORDS), y.view(-1)),
    "shifted": lambda x, y: entropy(x[..., :-1, :].contiguous(), y[:, 1:]),
    "capped": lambda x, y: entropy((x / 3).tanh() * 3, y),
    "classes in the middle": lambda x, y: F.cross_entropy(x.transpose(1, 2), y),
    "two slices": lambda x, y: picked(x[:, :-1][:, -20:], y[:, -20:]),
    "each sequence": lambda x, y: torch.stack([picked(*row) for row in zip(x, y)]),
    "pieces": lambda x, y: sum(map(entropy, x.chunk(4, 1), y.chunk(4, 1))),
    "masked rows": lambda x, y: entropy(x[y % 3 > 0], y[y % 3 > 0]),
    "repeated rows": lambda x, y: entropy(x[[0, 0, 2]], y[:3]),
    "trimmed vocabulary": lambda x, y: entropy(x[..., : WORDS - 8], y),
    "temperature by row": lambda x, y: entropy(x / (1 + y[..., None] % 3), y),
    "masked classes": lambda x, y: entropy(
        x.masked_fill(class_weights() > 1.99, -9), y
    ),
    "a blank": lambda x, y: torch.logaddexp(picked(x, y), x.log_softmax(-1)[..., 0]),
    "a margin": lambda x, y: x[:, :, 3] - x.select(-1, -1),
    "a few classes": lambda x, y: x[..., [0, 5, -1, 5]],
    "selected classes": lambda x, y: x.index_select(2, y[0, :4]),
    "first classes": lambda x, y: x[..., :2] * picked(x, y)[..., None],
    "z loss": lambda x, y: entropy(x, y) + x.logsumexp(-1).square().mean(),
    "entropy": lambda x, y: -(x.softmax(-1) * x.log_softmax(-1)).sum(-1),
    "stopped gradient": lambda x, y: (x.detach().softmax(-1) * x).sum(dim=2),
    "divergence": lambda x, y: F.kl_div(
        x.log_softmax(-1), (2 * x).detach().softmax(-1), reduction="batchmean"
    ),
    "barred classes": with_classes_barred,
    "scaled in place": lambda x, y: picked(x[:, :-1].div_(0.7).tanh_(), y[:, 1:]),
    "added to in place": lambda x, y: entropy(x.add_(x.detach().cos()), y),
    "mixture": lambda x, y: torch.stack([x, 2 * x.detach()]).logsumexp(dim=0).mean(),
    "sum of a stack": lambda x, y: entropy(torch.stack([x, x.cos()], -1).sum(-1), y),
    "squared error": lambda x, y: F.mse_loss(x, x.detach().cos()),
    "huber": lambda x, y: F.smooth_l1_loss(x, x.detach().cos(), reduction="sum"),
    "many labels": lambda x, y: F.binary_cross_entropy_with_logits(
        x, F.one_hot(y, WORDS).double()
    ),
    "mean": lambda x, y: x.square().mean(),
    "checks": lambda x, y: x.isnan().any() + x.detach().max() + (x < 9).all(),
    "argmax": lambda x, y: x.argmax(-1),
    "max": lambda x, y: torch.max(x, 2, keepdim=True).values,
    "topk": lambda x, y: x.topk(3).values + x.detach().topk(k=3, dim=-1).indices,
    "checkpointed": lambda x, y: checkpoint(entropy, x, y, use_reentrant=False),
}


@pytest.mark.any_device
@pytest.mark.parametrize("name", TILED)
def test_a_narrow_result_never_makes_the_logits(name):
    assert compare(on_logits(TILED[name])) == ""


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return 2 * logits

    @staticmethod
    def backward(ctx, gradient):
        return 7 * gradient  # so that skipping it shows


def written_to(logits, labels):
    earlier, view = logits * 2, logits[:, 1:]
    logits[..., -8:] = -5
    view.mul_(3)
    return entropy(logits, labels) + entropy(view, labels[:, 1:]) + earlier.mean()


def operand_changes_later(logits, labels):
    scale = torch.ones(WORDS)
    scaled = logits + scale
    scale += 1
    return scaled.flip(0)


def saved(logits):
    torch.save(logits, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


READ = {
    "across rows": lambda x, y: x.softmax(0).sum(-1),
    "written to": written_to,
    "reshaped in place": lambda x, y: x.detach().unsqueeze_(0).flip(2),
    "operand changes later": operand_changes_later,
    "custom function": lambda x, y: entropy(Doubled.apply(x), y),
    "trained by row": lambda x, y: entropy(x - x.logsumexp(-1, keepdim=True) / 2, y),
    "written through a view": lambda x, y: (x[:, 1:].div_(2), entropy(x, y))[1],
    "written aside": lambda x, y: (x.detach().mul_(2), entropy(x, y))[1],
    "written to later": lambda x, y: (x * 2, x.add_(1))[0].flip(0) + x.flip(1),
    "numpy": lambda x, y: torch.tensor(x.detach().numpy()),
    "list": lambda x, y: torch.tensor(x[0, :2].tolist()),
    "pickle": lambda x, y: pickle.loads(pickle.dumps(x.detach())),
    "saved": lambda x, y: saved(x).detach(),
    "deepcopy": lambda x, y: copy.deepcopy(x.detach()),
    "printed": lambda x, y: torch.tensor(list(str(x.detach()).encode())),
    "pointer": lambda x, y: torch.tensor(x[1].data_ptr() - x.data_ptr()),
    "for an extension": lambda x, y: x.flip(()),
    "legacy reduction": lambda x, y: F.kl_div(
        x, x.detach().exp(), size_average=False, reduction="batchmean"
    ),
    "stacked": lambda x, y: torch.stack([x, x.exp()]).sum(1),
    "stacked, then written to": lambda x, y: (
        torch.stack([x, x * 2]),
        x.add_(1),
    )[0].sum(0),
    "joined": lambda x, y: torch.cat([x, x.exp()]),
    "dropout": lambda x, y: entropy(F.dropout(x), y),
}


@pytest.mark.parametrize("name", READ)
def test_any_other_use_gets_eagers_values_and_gradients(name):
    assert compare(on_logits(READ[name]))


def test_a_write_to_a_small_view_without_gradients():
    def use(logits, _):
        with torch.no_grad():
            logits[:1, :1].neg_()
        return logits.detach().sum(-1)

    compare(on_logits(use))


STEPS = [
    lambda x: x[1:],
    lambda x: x[..., 1:, :],
    lambda x: x.transpose(0, -2),
    lambda x: x.transpose(0, -1).sin().transpose(0, -1),
    lambda x: x.flatten(0, -2),
    lambda x: x.unsqueeze(0),
    lambda x: x.contiguous(),
    lambda x: x[..., :-3],
    lambda x: x.split(2)[-1],
    lambda x: x + x.detach().cos(),
    lambda x: x.log_softmax(-1),
    lambda x: x - x.amax(-1, keepdim=True),
    lambda x: x * torch.arange(x.shape[-1]).cos(),
    lambda x: x.clone().mul_(2),
    lambda x: (y := x + 0, y[1:].add_(1))[0],
    lambda x: (y := x + 0, z := y * 2, y.neg_())[0] * z,
    lambda x: x.where(x > 0, 0.1 * x),
    lambda x: x.float().double(),
]
ENDS = [lambda x: x.sum(-1), torch.mean, lambda x: x.logsumexp(-1), lambda x: x.sum(0)]


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(STEPS), max_size=5), st.sampled_from(ENDS))
def test_random_uses_match_eager(steps, end):
    def use(logits, labels):
        for step in steps:
            logits = step(logits)
        return end(logits)

    compare(on_logits(use), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("shape", [(), (1,), (WORDS,), (1, WORDS)])
@pytest.mark.parametrize("loss", [entropy, picked])
@pytest.mark.parametrize("is_written_to", [False, True])
def test_an_operand_that_all_rows_share_may_be_trained(shape, loss, is_written_to):
    def use(head, hidden, labels):
        scale = head.bias[: math.prod(shape)].view(shape).exp() + 0
        logits = head(hidden) + scale if is_written_to else scale * head(hidden) - scale
        if is_written_to:
            scale.mul_(3)
        return loss(logits, labels)

    assert bool(compare(use)) == is_written_to


def test_ignored_rows_get_zeros_from_a_gradient_that_is_not_finite():
    head, hidden, labels = setting()
    labels[:2] = -100
    with torch_overlay.applied(memory_limit=1):
        (entropy(head(hidden), labels) * math.inf).backward()
    assert not hidden.grad[:2].any() and not hidden.grad[2:].isfinite().any()


def test_what_reads_all_of_the_logits_is_named_with_its_line():
    read_by = compare(on_logits(lambda x, y: x.flip(0)))
    assert re.fullmatch(rf"aten.flip.default at {re.escape(__file__)}:\d+", read_by)


def by_an_optimizer(head):
    torch.optim.SGD(head.parameters(), lr=10).step()


def through_data(head):
    for each in head.parameters():
        each.data.mul_(2)


@pytest.mark.parametrize("update", [by_an_optimizer, through_data])
@pytest.mark.parametrize("is_shared", [False, True])
def test_logits_keep_their_values_after_an_update(update, is_shared):
    def use(head, hidden, labels):
        head = head.share_memory() if is_shared else head
        logits = head(hidden)
        entropy(logits, labels).backward()
        update(head)
        hidden.data.zero_()
        return logits.detach().flip(0)

    compare(use)


def test_logits_smaller_than_the_weight_do_not_keep_it():
    head, hidden = nn.Linear(128, WORDS), torch.randn(64, 128)
    expected = head(hidden).detach()
    with torch_overlay.applied(memory_limit=1):
        logits = head(hidden)
        logits.sum().backward()
        by_an_optimizer(head)
        assert "outlived an update" in str(torch_overlay.status())
    torch.testing.assert_close(logits.detach() + 0, expected)


@pytest.mark.parametrize("keeps_logits", [False, True])
def test_the_weights_storage_may_be_freed_and_refilled_as_fsdp_does(keeps_logits):
    def use(head, hidden, labels):
        values, logits = head.weight.detach().clone(), head(hidden)
        entropy(logits, labels).backward()
        logits = logits.detach() if keeps_logits else 0
        head.weight.untyped_storage().resize_(0)
        head.weight.untyped_storage().resize_(values.nbytes)
        head.weight.data.copy_(2 * values)
        return entropy(head(hidden), labels) + logits

    compare(use)


def test_an_update_leaves_the_weight_where_it_was():
    head, hidden, labels = setting()
    address = head.weight.data_ptr()
    with torch_overlay.applied(memory_limit=1):
        logits = head(hidden)
        entropy(logits, labels).backward()
        by_an_optimizer(head)
    assert isinstance(logits, Deferred)
    assert head.weight.data_ptr() == address


@pytest.mark.parametrize("is_early", [True, False], ids=["before the loss", "after"])
@pytest.mark.parametrize("how", ["hook", "retain", "grad"])
def test_the_logits_own_gradient_is_eagers(how, is_early):
    def use(head, hidden, labels):
        logits, seen = head(hidden), []
        loss = None if is_early else entropy(logits * 2, labels)
        if how == "hook":
            logits.register_hook(lambda g: seen.append(g) or 3 * g)
        elif how == "retain":
            logits.retain_grad()
        loss = entropy(logits * 2, labels) if is_early else loss
        if how == "grad":
            return torch.autograd.grad(loss, logits)[0]
        loss.backward()
        return seen[0] if seen else logits.grad

    compare(use)


def twice(head, hidden, labels):
    loss = entropy(head(hidden), labels)
    (3 * loss).backward(retain_graph=True)
    return loss


def second_order(head, hidden, labels):
    loss = entropy(head(hidden), labels)
    return torch.autograd.grad(loss, hidden, create_graph=True)[0].square()


def batched(head, hidden, labels):
    losses = entropy(head(hidden), labels, reduction="none")
    seeds = torch.randn(3, len(losses), dtype=losses.dtype)
    return torch.autograd.grad(losses, head.weight, seeds, is_grads_batched=True)[0]


def distilled(head, hidden, labels):
    with torch.no_grad():
        teacher = head(hidden.flip(0))
    student = head(hidden).log_softmax(-1)
    return F.kl_div(student, teacher.log_softmax(-1), reduction="sum", log_target=True)


def frozen(head, hidden, labels):
    return entropy(head.requires_grad_(False)(hidden), labels)


def evaluated(head, hidden, labels):
    with torch.inference_mode():
        logits = head(hidden)[:, 1:].float().contiguous()
        results = entropy(logits, labels[:, 1:]), logits.reshape(-1)[5]
    return sum(results) + logits.flip(0)[0, 0]


@pytest.mark.parametrize(
    "use", [twice, second_order, batched, distilled, frozen, evaluated]
)
def test_other_kinds_of_pass(use):
    compare(use)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype):
    def use(head, hidden, labels):
        with torch.autocast("cpu", dtype):
            logits = head(hidden)
            assert logits.dtype == dtype
            return 100 * entropy(logits, labels)

    assert compare(use, torch.float32, rtol=0.05, atol=0.02) == ""


def test_a_second_order_gradient_refuses_logits_that_were_written_to():
    head, hidden, labels = setting()
    with torch_overlay.applied(memory_limit=1):
        loss = entropy(logits := head(hidden), labels)
        logits.mul_(2)
        with pytest.raises(RuntimeError, match="changed in place"):
            torch.autograd.grad(loss, hidden, create_graph=True)


def test_a_scripts_compiled_loss_takes_them():
    assert compare(on_logits(torch.compile(entropy, backend="aot_eager"))) is not None


def test_a_bad_call_raises_as_in_eager():
    head, hidden, labels = setting()
    with torch_overlay.applied(memory_limit=1):
        with pytest.raises(ValueError, match="batch_size"):
            entropy(head(hidden), labels[1:])
        with pytest.raises(IndexError, match="out of bounds"):
            entropy(head(hidden), labels + WORDS)
        loss = entropy(head(hidden), labels)
        loss.backward()
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()


def test_a_total_reruns_nothing_and_holds_less_than_the_logits():
    head, hidden, labels = setting(torch.float32)
    hidden, labels = hidden.repeat(8, 1, 1), labels.repeat(8, 1)

    def step():
        entropy(head(hidden), labels).backward(inputs=[head.weight, hidden])

    _, flops = observe(step)
    with torch_overlay.applied(memory_limit=1):
        peak, own_flops = observe(step)
    assert own_flops == flops
    assert peak < labels.numel() * WORDS * 4 / 4


def test_compiled_tiles_serve_every_length(monkeypatch):
    monkeypatch.setattr(linear, "FEWEST_TO_COMPILE", 0)
    compiles, stock = [], CompiledTile._compile
    monkeypatch.setattr(
        CompiledTile, "_compile", lambda *given: compiles.append(1) or stock(*given)
    )

    def use(head, hidden, labels):
        return sum(entropy(head(hidden[:, :n]), labels[:, :n]) for n in (32, 21, 18))

    expected, _ = outcome(use, torch.float32)
    with torch_overlay.applied(compile=True, memory_limit=1):
        torch.testing.assert_close(outcome(use, torch.float32)[0], expected)
    assert len(compiles) == 1


@pytest.mark.parametrize("name", ["weights", "entropy", "argmax"])
def test_a_vocabulary_that_is_padded_for_a_gpu_gives_the_same(name, monkeypatch):
    monkeypatch.setattr(tile_parts, "padding_for", lambda source: 7)
    assert compare(on_logits(TILED[name])) == ""


def test_a_gpus_tiles_are_large_and_few():
    per_row, total = 4 * 128_256, 4 * 128_256 * 2048
    assert rows_in_a_tile(8192, per_row, 2**40, True, total) == 1024
    assert rows_in_a_tile(16384, per_row, 2**40, True, total) == 2048
    # More tiles would need a total in fp32, which outweighs what they spare.
    assert rows_in_a_tile(8192, per_row, 0, True, total) == 1024
    assert rows_in_a_tile(8192, per_row, 0, True) == 256
    assert rows_in_a_tile(2**17, per_row, 0, True, total) == 256
    assert rows_in_a_tile(8192, per_row, 100 * per_row, False) == 64


def test_logits_that_fit_are_made_as_on_stock():
    head, hidden, _ = setting()
    with torch_overlay.applied(memory_limit="1GiB"):
        assert type(head(hidden)) is torch.Tensor


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Tagged(torch.Tensor):
    pass


def with_other_data(logits, labels):
    logits.data = logits.data.clamp(-0.1, 0.1)
    return entropy(logits, labels)


def as_anothers_data(logits, labels):
    kept = torch.zeros((), dtype=logits.dtype)
    kept.data = logits.detach()
    return kept.sum() + entropy(logits, labels)


def gradient_after_a_read(logits, labels):
    total = entropy(logits, labels) + logits.var()
    return torch.autograd.grad(total, logits)[0]


@pytest.mark.parametrize(
    "use",
    [
        *(with_other_data, as_anothers_data, gradient_after_a_read),
        lambda x, y: entropy(Reversed.apply(x), y),
        lambda x, y: x.as_subclass(Tagged).sum().as_subclass(torch.Tensor),
        lambda x, y: x.transpose(1, 2).topk(3, 1).values.view(-1),
    ],
)
def test_uses_that_run_no_op_match_eager(use):
    compare(on_logits(use))


@torch.no_grad()
def test_a_running_mean_does_not_grow_for_ever():
    def use(head, hidden, labels):
        mean = 0
        for _ in range(400):
            mean = 0.9 * mean + 0.1 * head(hidden).softmax(-1)
        return mean.amax(-1)

    expected, _ = outcome(use)
    with torch_overlay.applied(memory_limit=1):
        torch.testing.assert_close(outcome(use)[0][0], expected[0])


def test_a_row_that_is_kept_does_not_keep_the_weight():
    head, hidden, labels = setting()
    with torch_overlay.applied(memory_limit=1):
        kept = head(hidden)[0, -1].detach().clone()
        assert type(kept) is torch.Tensor
        assert not torch_overlay.status().models[0].heads[0].read_by
    torch.testing.assert_close(kept, head(hidden)[0, -1])


def test_an_embedding_that_is_frozen_before_the_backward_gets_no_gradient():
    model, tokens = nn.Sequential(nn.Embedding(600, 8), nn.Tanh()), torch.arange(8)
    torch_overlay.apply(memory_limit="1GiB")
    model(tokens).sum().backward()
    before, loss = model[0].weight.grad.clone(), model(tokens).sum()
    model.requires_grad_(False)
    loss.backward()
    assert torch.equal(model[0].weight.grad, before)


def test_logits_kept_across_updates_by_hand_do_not_each_keep_a_weight():
    head, kept = nn.Linear(128, WORDS), []
    with torch_overlay.applied(memory_limit=1):
        for _ in range(3):
            kept.append(head(torch.randn(64, 128)).detach())
            head.weight.data.mul_(0.9)
    assert [each._recipe.values is None for each in kept] == [False, False, True]


def test_a_weight_that_is_gathered_anew_is_copied_and_not_shared():
    weight = nn.Parameter(torch.ones(4, 4))
    snapshots = Snapshots(weight, False)
    assert snapshots.can_share(weight)
    weight.data = weight.data.clone()
    assert not snapshots.can_share(weight)


@pytest.mark.any_device
def test_sharing_ends_with_the_last_logits():
    head = nn.Linear(8, 600).requires_grad_(False)
    torch_overlay.apply(memory_limit=1)
    (hidden := torch.randn(64, 8)).requires_grad_()
    head(hidden).mean().backward()
    assert torch._C._is_cow_tensor(head.weight)
    torch.optim.SGD([hidden]).step()
    assert not torch._C._is_cow_tensor(head.weight)


@pytest.mark.any_device
def test_a_learnt_scalar_temperature():
    def use(head, hidden, labels):
        return 3 * entropy(head(hidden) / head.bias[0].exp(), labels)

    assert compare(use) == ""


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("padding", [0, 8])
def test_plain_cross_entropy_has_tiles_of_its_own(
    dtype, reduction, padding, monkeypatch
):
    """Some labels are so unlikely that their shares round to zero."""

    def script():
        head, hidden, labels = setting(dtype)
        labels[0, :5] = -100
        scale = torch.tensor([1, 1, 1, 300], dtype=dtype).view(-1, 1, 1)
        logits = head(hidden * scale).float().flatten(0, 1)
        loss = F.cross_entropy(logits, labels.flatten(), reduction=reduction)
        loss.backward(torch.rand(loss.shape) if loss.dim() else None)
        return loss, hidden.grad, head.weight.grad, head.bias.grad

    tiles, stock = [], cross_entropy._to_shares
    monkeypatch.setattr(tile_parts, "padding_for", lambda source: padding)
    monkeypatch.setattr(
        cross_entropy, "_to_shares", lambda *a: tiles.append(1) or stock(*a)
    )
    expected = script()
    with torch_overlay.applied(memory_limit=1000), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        actual = script()
    assert tiles
    torch.testing.assert_close(actual[0], expected[0])
    for ours, theirs in zip(actual[1:], expected[1:]):
        error = (ours - theirs).abs().max() / theirs.abs().max()
        assert error < 2 * torch.finfo(dtype).eps + 1e-6

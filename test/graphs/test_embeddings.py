"""A large embedding's gradient under Inductor, against eager's and the allocator."""

import pytest
from support import last_plan

import torch
import torch.nn.functional as F
import torch_overlay
from torch_overlay._cli.probe import observe
from torch_overlay._graphs.policy import variants


WORDS, WIDTH, PADDING = 8192, 128, 3

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch_overlay. peak_limit is", "error:tiles run op by op"
)


def make_inputs(length=64, dtype=torch.bfloat16):
    """A few words make up most of the tokens, as in text."""
    tokens = (torch.rand(4, length) ** 12 * WORDS).long()
    tokens[0, :5], tokens[1, 0] = PADDING, WORDS - 1
    return (torch.randn(WORDS, WIDTH) / 8).to(dtype).requires_grad_(), tokens


def untied(table, tokens):
    return F.embedding(tokens, table, PADDING).float().exp().sum()


def tied(table, tokens):
    logits = (F.embedding(tokens, table, PADDING) * 4).tanh() @ table.T
    return F.cross_entropy(logits.float().flatten(0, 1), tokens.roll(1).flatten())


def by_frequency(table, tokens):
    return F.embedding(tokens, table, scale_grad_by_freq=True).float().exp().sum()


def twice_and_from_the_end(table, tokens):
    return (table[tokens - 9] * table[tokens.flip(1)].exp()).float().sum()


def gradient(loss, table, tokens):
    return torch.autograd.grad(loss(table, tokens) * 3, table)[0]


def assert_as_close_as_eager(loss, compiled, table, tokens):
    exact = gradient(loss, table.detach().double().requires_grad_(), tokens)
    ours, eager = (gradient(f, table, tokens) for f in (compiled, loss))
    assert "summed by token" in last_plan().tiling
    # Both are rounded at least once, to half of this.
    floor = torch.finfo(table.dtype).eps * exact.norm()
    assert (ours - exact).norm() <= max((eager - exact).norm(), floor)
    assert torch.equal(ours.any(1), exact.any(1))


@pytest.mark.slow
@pytest.mark.parametrize("loss", [untied, tied])
def test_the_gradient_is_held_once(loss, monkeypatch):
    # Whether so small a head is worth tiles depends on the processor's bf16 kernels.
    monkeypatch.setattr(variants, "_WORTHWHILE", 1.05)
    inputs, compiled = make_inputs(), torch.compile(loss)
    torch_overlay.apply(peak_limit=1)
    assert_as_close_as_eager(loss, compiled, *inputs)
    peak, _ = observe(lambda: gradient(compiled, *inputs))
    # The CPU adds up a head's tiles in fp32. Without a head, stock takes three copies.
    copies = 3.6 if loss is tied else 1.2
    assert peak <= min(copies * inputs[0].nbytes, 1.01 * last_plan().predicted_peak)


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss, dtype",
    [
        (tied, torch.float32),
        (by_frequency, torch.bfloat16),
        (twice_and_from_the_end, torch.float32),
    ],
)
def test_other_lookups_match_eager(loss, dtype):
    inputs = make_inputs(dtype=dtype)
    torch_overlay.apply(peak_limit=1)
    ours = gradient(torch.compile(loss), *inputs)
    exact = gradient(loss, inputs[0].detach().double().requires_grad_(), inputs[1])
    assert (ours - exact).norm() <= 10 * torch.finfo(dtype).eps * exact.norm()
    assert "summed by token" in last_plan().tiling


@pytest.mark.slow
def test_one_compile_serves_changing_lengths():
    torch_overlay.apply(peak_limit=1)
    compiled = torch.compile(untied)
    for length in (64, 9, 50):
        table, tokens = make_inputs(length)
        torch._dynamo.maybe_mark_dynamic(tokens, 1)
        assert_as_close_as_eager(untied, compiled, table, tokens)
    assert len(torch_overlay.status().graphs) == 1


@pytest.mark.slow
def test_a_step_goes_back_to_the_default_plan_only_if_the_table_fits():
    """The first steps run op by op, and so are measured without it."""
    table, tokens = make_inputs()
    limit = int(3.2 * table.nbytes)
    for each, is_compact in [(limit, True), (4 * limit, False)]:
        torch.compiler.reset()
        with torch_overlay.applied(memory_limit=each):
            compiled, optimizer = torch.compile(untied), torch.optim.SGD([table], 0)
            for _ in range(9):
                compiled(table, tokens).backward()
                optimizer.step()
                optimizer.zero_grad()
            assert ("summed by token" in last_plan().tiling) == is_compact
            assert torch_overlay.status().step.peak <= each

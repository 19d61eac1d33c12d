"""Random blocks and random uses of them, in every way, against stock PyTorch."""

import random
import re

import pytest
from uses import assert_as_on_stock, batch, blocks_of, NO_ROOM, WIDTH

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_overlay._offload.store import Copy


pytestmark = pytest.mark.any_device


def counted(block, x, y):
    block.calls += 1
    return x * (1 + 1 / block.calls)


def kept_aside(block, x, y):
    block.aside = x.tanh()
    return block.aside + y


def written_in_part(block, x, y):
    result = x + 1
    result[:, ::2] *= 3
    result[1].zero_()
    return result


def with_a_buffer(block, x, y):
    result = x + block.total
    block.total.add_(y.detach().mean(0))
    return result


def normed(block, x, y):
    return block.norm(x)


def selected(block, x, y):
    rows = (x[:, 0] > 0).nonzero()[:, 0]
    return y.index_add(0, rows, x[rows].sin())


def hooked(block, x, y):
    result = x.cos()
    result.register_hook(lambda gradient: gradient * 2)
    return result


# Each takes the block and two earlier values. The first group can be compiled.
PLAIN = [
    lambda b, x, y: b.first(x),
    lambda b, x, y: b.second(x).relu_(),
    lambda b, x, y: x * y.sigmoid(),
    lambda b, x, y: (x + y).mul_(0.5),
    lambda b, x, y: F.layer_norm(x, [WIDTH]),
    lambda b, x, y: (x @ y.T).softmax(-1) @ y,
    lambda b, x, y: torch.cat(x.chunk(2, 1)[::-1], 1).tanh(),
    lambda b, x, y: x.T.contiguous().T.sin(),
    lambda b, x, y: F.dropout(x, 0.25),
    written_in_part,
]
UNUSUAL = [
    *(counted, kept_aside, with_a_buffer, selected, hooked),
    lambda b, x, y: x * torch.rand(x.shape, generator=b.generator),
    lambda b, x, y: x + torch.randn(x.shape) * y,
    lambda b, x, y: x.roll(random.randint(0, 3), 0),
    normed,
    lambda b, x, y: checkpoint(lambda z: b.first(z).sin(), x, use_reentrant=False),
]


class RandomBlock(nn.Module):
    def __init__(self, program):
        super().__init__()
        self.program, self.calls = program, 0
        self.generator = torch.Generator(torch.empty(0).device).manual_seed(2)
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norm = nn.BatchNorm1d(WIDTH)
        self.register_buffer("total", torch.zeros(WIDTH))

    def forward(self, x):
        values = [self.first(x * 0.5).tanh()]
        for op, first, second in self.program:
            values.append(op(self, values[first], values[second]))
        return values[-1] + values[0], self.second(values[len(values) // 2]).tanh()


class Model(nn.Module):
    def __init__(self, program, is_checkpointed, depth, between):
        super().__init__()
        self.stem, self.is_checkpointed = nn.Linear(WIDTH, WIDTH), is_checkpointed
        self.blocks = nn.ModuleList(RandomBlock(program) for _ in range(depth))
        self.between = between

    def forward(self, x, use=""):
        x, side = self.stem(x), 0
        first = x * 1
        for block in self.blocks:
            if self.is_checkpointed:
                result, other = checkpoint(block, x, use_reentrant=False)
            else:
                result, other = block(x)
            if use == "in place" and not self.is_checkpointed:
                x += result
            else:
                x = self.between(x, result, first)
            side = side if use == "idle" else side + other.mean()
        return x.square().mean() + side


def clamped_unseen(x, result, first):
    result.data.clamp_(-1, 1)
    return result


# Each takes a block's input and result, and the first block's input.
BETWEEN = [
    lambda x, result, first: x + result,
    lambda x, result, first: result,
    lambda x, result, first: (result + first).tanh(),
    lambda x, result, first: F.dropout(result, 0.1) * x.sigmoid(),
    lambda x, result, first: result.mul_(0.5),
    lambda x, result, first: result.T.contiguous().T + random.random(),
    lambda x, result, first: result.detach().requires_grad_() + x / 9,
    clamped_unseen,
]
USES = ["", "idle", "in place", "twice", "double", "two forwards", "hook", "longer"]


def step(model, use):
    model.zero_grad()
    x = batch(48 if use == "longer" else 16).requires_grad_()
    if use == "hook":
        model.blocks[1].first.register_forward_hook(lambda _, __, y: y * 0.9)
    loss = model(x, use)
    if use == "two forwards":
        loss = loss + model(batch(16))
    elif use == "twice":
        loss.backward(retain_graph=True)
    elif use == "double":
        loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
    loss.backward()
    state = [each.clone() for each in model.buffers()], model.blocks[0].calls
    return loss, x.grad, [each.grad for each in model.parameters()], state


def check(seed, ops, options, depth=3):
    """Return the status, or None if work was rightly left to a checkpoint."""
    rng = random.Random(seed)
    program = [
        (rng.choice(ops), rng.randint(max(n - 1, 0), n), rng.randint(0, n))
        for n in range(rng.randint(3, 7))
    ]
    uses, is_checkpointed = ["", "", *rng.sample(USES, 3)], rng.random() < 0.3
    # The script's checkpoint may run some calls again, which would repeat such effects.
    unusual = {op for op, *_ in program if op in UNUSUAL}
    is_checkpointed &= unusual.isdisjoint([counted, UNUSUAL[5], UNUSUAL[7]])
    if is_checkpointed:
        uses = [each for each in uses if each != "in place"]

    between = BETWEEN[seed % len(BETWEEN) if depth > 3 else 0]

    def script(is_checkpointed=is_checkpointed):
        model = Model(program, is_checkpointed, depth, between)
        return [step(model, use) for use in uses], torch.rand(1), random.random()

    # A checkpoint that writes stays.
    writes = not unusual.isdisjoint([with_a_buffer, normed])
    stays = is_checkpointed and writes
    status = assert_as_on_stock(
        script, options, lambda: script(stays), **tolerances(options)
    )
    if stays:
        assert "a checkpoint of it stays" in str(status)
    return None if stays or (writes and UNUSUAL[-1] in unusual) else status


def tolerances(options):
    return {"rtol": 1e-3, "atol": 1e-4} if "compile" in options else {}


@pytest.fixture
def copies(monkeypatch):
    fetched, stock = [], Copy.fetch
    monkeypatch.setattr(Copy, "fetch", lambda self: fetched.append(1) or stock(self))
    return fetched


@pytest.mark.seeds(*range(40))
def test_all_is_replayed(seed, only_the_guard):
    status = check(seed, PLAIN + UNUSUAL, {"memory_limit": NO_ROOM})
    assert not status or blocks_of(status)[0].recomputed


@pytest.mark.seeds(*range(40, 80))
def test_some_is_replayed(seed, drops_at_random):
    status = check(seed, PLAIN + UNUSUAL, {"memory_limit": "1GiB"})
    assert not status or blocks_of(status)[0].recomputed


@pytest.mark.seeds(*range(80, 90))
def test_all_is_kept(seed):
    status = check(seed, PLAIN + UNUSUAL, {"memory_limit": "1GiB"})
    assert not (status and blocks_of(status)[0].recomputed)


@pytest.mark.seeds(*range(90, 96))
def test_compiled_calls_are_run_again(seed, drops_at_random):
    assert check(seed, PLAIN, {"compile": "aot_eager"}).graphs


@pytest.mark.seeds(*range(96, 104))
def test_a_kind_is_compiled_unless_its_trace_would_differ(seed, only_the_guard):
    limit = NO_ROOM if seed % 2 else "auto"
    options = {"compile": "aot_eager", "memory_limit": limit}
    if status := check(seed, PLAIN * 3 + UNUSUAL, options):
        kind, *_ = blocks_of(status)
        assert bool(status.graphs) or re.match("it|compiling|this", kind.reason)


@pytest.mark.parametrize("between", range(len(BETWEEN)))
def test_spans_under_the_floor(between, drops_at_random, reruns):
    for seed in range(104 + between, 136, len(BETWEEN)):
        check(seed, PLAIN + UNUSUAL, {"memory_limit": "1GiB", "offload": False}, 6)
    assert reruns or between in (4, 7)  # these write to a block's result


@pytest.mark.seeds(*range(152, 176))
def test_offloading_under_the_floor(seed, drops_at_random, slow_copies, place, copies):
    options = {"memory_limit": "1GiB", "offload": place}
    assert not check(seed, PLAIN + UNUSUAL, options, depth=6) or copies


@pytest.mark.seeds(*range(184, 188))
@pytest.mark.parametrize("offloads", [False, True])
def test_compiled_calls_under_the_floor(seed, offloads, drops_at_random, place):
    options = {"compile": "aot_eager", "offload": offloads and place}
    assert check(seed, PLAIN, options, depth=6).graphs

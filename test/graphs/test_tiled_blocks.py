"""Tiles over all of a block that keeps rows apart, around the ops that do not."""

import copy
import random

import pytest
import random_programs as steps
from support import EAGER_BACKENDS, INDUCTOR, last_plan

import torch
import torch.nn.functional as F
import torch_overlay
from torch import nn
from torch_overlay._cli.probe import observe
from torch_overlay._graphs.policy import variants
from torch_overlay._graphs.rewrites.grouped import GROUPED_MM
from torch_overlay._graphs.rewrites.tiling import TileOptions


WIDTH, WHOLE = 32, "as do the block's other ops"
BACKENDS = ["aot_eager", INDUCTOR]

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch_overlay. peak_limit is", "error:tiles run op by op"
)


class Adapted(nn.Module):
    """Its adapter computes in a wider type, as PEFT's does."""

    def __init__(self, width, result):
        super().__init__()
        self.base = nn.Linear(width, result, bias=False).requires_grad_(False)
        self.down, self.up = nn.Linear(width, 2).double(), nn.Linear(2, result).double()

    def forward(self, x):
        return (self.base(x) + 2 * self.up(self.down(x.double()))).float()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (Adapted(WIDTH, WIDTH) for _ in range(4))
        self.gate, self.up = (Adapted(WIDTH, 3 * WIDTH) for _ in range(2))
        self.down = Adapted(3 * WIDTH, WIDTH)

    def rotated(self, heads, cos):
        return heads * cos

    def forward(self, x, cos):
        normed = steps.rms_norm(None, x)
        heads = (f(normed).unflatten(-1, (2, -1)) for f in (self.q, self.k, self.v))
        q, k, v = (each.transpose(1, 2) for each in heads)
        q, k = (self.rotated(each, cos) for each in (q, k))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        normed = steps.rms_norm(None, x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def outcome(module, call, *inputs):
    torch.manual_seed(1)
    result = call(*inputs)
    trained = [t for t in (inputs[0], *module.parameters()) if t.requires_grad]
    tangent = torch.arange(result.numel()).view(result.shape).sin()
    gradients = torch.autograd.grad(result, trained, tangent, materialize_grads=True)
    return result, *gradients, *module.buffers()


def assert_close(actual, expected):
    scale = max(each.norm() for each in expected)
    for ours, eagers in zip(actual, expected, strict=True):
        assert (ours - eagers).norm() <= 1e-3 * eagers.norm() + 1e-5 * scale


def block_inputs(batch, length):
    return torch.randn(batch, length, WIDTH).requires_grad_(), torch.rand(length, 16)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_block_with_adapters_gives_eagers_results(backend, is_dynamic):
    torch_overlay.apply(peak_limit=1)
    block = Block()
    compiled = torch.compile(block, backend=backend, dynamic=is_dynamic)
    for sizes in [(3, 700), (5, 411)][: 1 + is_dynamic]:
        inputs = block_inputs(*sizes)
        assert_close(*(outcome(block, f, *inputs) for f in (compiled, block)))
        assert WHOLE in last_plan().tiling


@pytest.mark.parametrize("backend", BACKENDS)
def test_its_result_can_be_changed_in_place(backend):
    torch_overlay.apply(peak_limit=1)
    block, inputs = Block(), block_inputs(3, 700)
    calls = torch.compile(block, backend=backend), block
    assert_close(
        *(outcome(block, lambda *a, f=f: f(*a).mul_(2), *inputs) for f in calls)
    )
    assert WHOLE in last_plan().tiling
    assert calls[0](*inputs)._base is None


def test_it_takes_less_than_with_its_mlp_alone_in_tiles(monkeypatch):
    block, inputs, peaks = Block(), block_inputs(16, 256), []
    for is_allowed in (True, False):
        if not is_allowed:
            monkeypatch.setattr(
                variants, "TileOptions", lambda *a, **_: TileOptions(*a)
            )
        torch.compiler.reset()
        torch_overlay.apply(peak_limit=1)
        compiled = torch.compile(block, backend="aot_eager")
        compiled(*inputs).sum().backward()
        peaks.append(observe(lambda f=compiled: f(*inputs).sum().backward())[0])
        assert (WHOLE in last_plan().tiling) == is_allowed
        assert peaks[-1] <= 1.01 * last_plan().predicted_peak
    assert peaks[0] < 0.85 * peaks[1]


def test_a_block_whose_input_gets_no_gradient_takes_no_more():
    block, (x, cos), peaks = Block(), block_inputs(16, 256), []
    torch_overlay.apply(peak_limit=1)
    for given in (x, x.detach()):
        torch.compile(block, backend="aot_eager")(given, cos)
        peaks.append(last_plan().predicted_peak)
    assert peaks[1] <= peaks[0]


def test_an_empty_slice_is_tiled_too(monkeypatch):
    """A rotary embedding that may cover part of a head leaves one."""

    class Partial(Block):
        def rotated(self, heads, cos):
            return torch.cat([heads[..., :16] * cos, heads[..., 16:]], -1)

    monkeypatch.setattr(variants, "_WORTHWHILE", 100)
    torch_overlay.apply(peak_limit=1)
    block, inputs = Partial(), block_inputs(2, 256)
    compiled = torch.compile(block, backend="aot_eager")
    assert_close(*(outcome(block, f, *inputs) for f in (compiled, block)))
    assert WHOLE in last_plan().tiling


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_loop_runs_again_where_its_result_is_too_much_to_save(backend):
    """As with experts, whose results the router's gradient needs."""
    layer = steps.Layer(steps.mlp, WIDTH, False, False)

    def block(x):
        return layer(x).cumsum(1).sin()

    compiled = torch.compile(block, backend=backend)
    torch_overlay.apply(memory_limit="3MiB")
    x = torch.randn(8, 256, WIDTH, requires_grad=True)
    assert_close(*(outcome(layer, f, x) for f in (compiled, block)))
    plan = torch_overlay.status().graphs[0]
    assert "runs in tiles" in plan.tiling and not plan.warnings
    assert plan.saved_bytes < x.nbytes


def test_a_graph_of_several_blocks_tiles_only_their_mlps(monkeypatch):
    monkeypatch.setattr(variants, "_WORTHWHILE", 100)
    block, inputs = Block(), block_inputs(2, 256)
    torch_overlay.apply(peak_limit=1)
    torch.compile(lambda x, c: block(block(x, c), c), backend="aot_eager")(*inputs)
    assert last_plan().tiling.endswith("as do 1 more")


class Grouped(Block):
    def __init__(self, keys, mask):
        super().__init__()
        self.k, self.v = (Adapted(WIDTH, 8 * keys) for _ in range(2))
        self.mask = mask

    def forward(self, x, _):
        heads = (f(x).unflatten(-1, (-1, 8)) for f in (self.q, self.k, self.v))
        q, k, v = (each.transpose(1, 2) for each in heads)
        mixed = F.scaled_dot_product_attention(q, k, v, self.mask, enable_gqa=True)
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.silu(self.gate(x)) * self.up(x))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "keys, mask", [(4, None), (2, (256, 256)), (2, (2, 4, 256, 256)), (1, None)]
)
def test_attentions_backward_runs_by_groups_of_heads(keys, mask, backend, monkeypatch):
    monkeypatch.setattr(variants, "_WORTHWHILE", 100)
    torch_overlay.apply(peak_limit=1)
    block, inputs = Grouped(keys, mask and torch.randn(mask)), block_inputs(2, 256)
    compiled = torch.compile(block, backend=backend)
    assert_close(*(outcome(block, f, *inputs) for f in (compiled, block)))
    # Older releases have no fused kernel for grouped queries on the CPU.
    q, k = (torch.empty(2, heads, 256, 8) for heads in (4, keys))
    is_fused = torch._fused_sdp_choice(q, k, k, block.mask, enable_gqa=True) > 0
    assert (f"in {keys} groups of heads" in last_plan().tiling) == (
        is_fused and keys > 1
    )


@pytest.mark.parametrize("width", [WIDTH, WIDTH + 4])
def test_tiles_around_dropout_keep_eagers_masks(width, monkeypatch):
    """A mask whose width is a multiple of 8 is kept as bits."""
    monkeypatch.setattr(variants, "_WORTHWHILE", 100)
    torch_overlay.apply(peak_limit=1)
    chosen = steps.dropout, steps.linear, steps.dropout, steps.mlp, steps.dropout
    block = nn.Sequential(*(steps.Layer(s, width, False, False) for s in chosen))
    x = torch.randn(2, 256, width, requires_grad=True)
    actual, expected = (
        (*outcome(block, f, x), torch.rand(4))
        for f in (torch.compile(block, backend="aot_eager"), block)
    )
    assert_close(actual, expected)
    assert torch.equal(actual[0] == 0, expected[0] == 0)
    assert WHOLE in last_plan().tiling and "is random" not in last_plan().tiling


def routed(p, x, multiply):
    """Two of four experts for each row, laid out as ``transformers`` does."""
    rows = x.flatten(0, 1)
    shares, chosen = (rows @ p.weight[:, :4]).softmax(-1).topk(2)
    experts, order = chosen.flatten().sort()
    ends = (experts[:, None] <= torch.arange(4)).sum(0, dtype=torch.int32)
    stack = torch.stack([p.wide.roll(each, 0) for each in range(4)])
    wide = F.silu(multiply(rows[order // 2], stack, ends))
    made = multiply(wide, stack.mT, ends) * shares.flatten()[order, None]
    return x + made[order.argsort()].view(-1, 2, WIDTH).sum(1).view(x.shape)


def experts(p, x):
    def one_by_one(left, right, ends):
        parts = left.tensor_split(ends[:-1].tolist())
        return torch.cat(list(map(torch.mm, parts, right)))

    return routed(p, x, GROUPED_MM if torch.compiler.is_compiling() else one_by_one)


def random_block(seed, draws, wide=(steps.mlp, steps.gated)):
    """Return one MLP among steps that keep rows apart, and others that do not."""
    choose = random.Random(seed)
    torch.manual_seed(seed)
    left_out = [steps.mlp, steps.gated, steps.softmax, steps.logsumexp]
    left_out += [steps.cross_entropy, *([] if draws else steps.RANDOM_STEPS)]
    others = [each for each in steps.STEPS if each not in left_out]
    chosen = choose.choices([*others, *3 * [steps.linear, steps.attention]], k=4)
    chosen.insert(choose.randint(0, 4), choose.choice(wide))
    for _ in range(2 * (experts in wide and draws)):
        chosen.insert(choose.randint(0, 5), steps.dropout)
    block = nn.Sequential(*(steps.Layer(s, WIDTH, False, False) for s in chosen))
    return block, torch.randn(choose.choice([(1, 512, WIDTH), (3, 128, WIDTH)]))


@pytest.mark.seeds(*range(8))
def test_a_random_block_matches_eager(seed, monkeypatch):
    check_a_random_block(seed, EAGER_BACKENDS[seed % 2], monkeypatch)


@pytest.mark.seeds(*range(8, 14))
def test_a_random_block_with_dropout_and_experts_matches_eager(seed, monkeypatch):
    check_a_random_block(
        seed, "aot_eager", monkeypatch, (experts, steps.gated, experts)
    )
    assert "runs in tiles" in last_plan().tiling


def test_a_convolution_reads_a_loops_result_with_a_batch_of_1(monkeypatch):
    check_a_random_block(63, "aot_eager", monkeypatch)


@pytest.mark.slow
@pytest.mark.seeds(12)
def test_a_random_block_matches_eager_on_inductor(seed, monkeypatch):
    check_a_random_block(seed, "inductor", monkeypatch)


def check_a_random_block(seed, backend, monkeypatch, *wide):
    monkeypatch.setattr(variants, "_WORTHWHILE", 100)
    torch_overlay.apply(peak_limit=1)
    block, x = random_block(seed, backend == "aot_eager", *wide)
    reference = copy.deepcopy(block)
    print(*(each.step.__name__ for each in block))
    compiled = torch.compile(block, backend=backend, fullgraph=True)
    actual = outcome(block, compiled, x.requires_grad_(seed % 3 != 1))
    assert_close(actual, outcome(reference, reference, x))
    # A total over rows that is needed again leaves only the MLP to tile.
    has_a_total = any(each.step is steps.statistics for each in block)
    assert seed >= 8 or has_a_total or WHOLE in last_plan().tiling

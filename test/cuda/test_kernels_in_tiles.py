"""Triton launches on tiles of rows, against the same launches on all rows."""

import pytest
from support import python

import torch
import torch_overlay
from torch import nn
from torch_overlay._graphs.kernels.kernel_rows import row_steps
from torch_overlay._graphs.policy import variants
from torch_overlay._graphs.rewrites import row_launches


triton = pytest.importorskip("triton")
liger = pytest.importorskip("liger_kernel.transformers.functional")
tl = triton.language
pytestmark = [
    pytest.mark.any_device,
    pytest.mark.filterwarnings("ignore:torch_overlay", "error:tiles run op by op"),
]
ROWS, WIDTH, WIDE = 256, 8, 32


@triton.jit
def row_of(pointer, N: tl.constexpr):
    return pointer + tl.program_id(axis=0).to(tl.int64) * N + tl.arange(0, N)


@triton.jit
def scaled(x, w, y, N: tl.constexpr):
    tl.store(row_of(y, N), tl.load(row_of(x, N)) * tl.load(w + tl.arange(0, N)))


@triton.jit
def by_halves(x, w, y, N: tl.constexpr):
    x += tl.program_id(0) * N
    y += N * tl.program_id(0)
    for _ in range(2):
        values = tl.load(x + tl.arange(0, N // 2))
        tl.store(y + tl.arange(0, N // 2), tl.where(values > 0, values, tl.sum(values)))
        x += N // 2
        y += N // 2


@triton.jit
def adds_to_its_result(x, w, y, N: tl.constexpr):
    tl.store(row_of(y, N), tl.load(row_of(y, N)) + tl.load(row_of(x, N)))


@triton.jit
def shifted(x, w, y, N: tl.constexpr):
    tl.store(row_of(y, N), tl.load(row_of(x, N) + -N, tl.program_id(0) > 0, 0))


@triton.jit
def reads_the_next_row(x, w, y, N: tl.constexpr):
    tl.store(row_of(y, N), tl.load(row_of(x, N) + N))


@triton.jit
def by_position(x, w, y, N: tl.constexpr):
    tl.store(row_of(y, N), tl.load(row_of(x, N)) * tl.load(w + tl.program_id(0) % N))


@triton.jit
def stores_its_number(x, w, y, N: tl.constexpr):
    tl.store(row_of(y, N), tl.load(row_of(x, N)) + tl.program_id(0))


@triton.jit
def counts_the_rows(x, w, y, N: tl.constexpr):
    tl.store(row_of(y, N), tl.load(row_of(x, N)) / tl.num_programs(0))


@triton.jit
def draws(x, w, y, N: tl.constexpr):
    tl.store(row_of(y, N), tl.rand(1, row_of(0, N)) * tl.load(row_of(x, N)))


@triton.jit
def gathers(x, w, y, N: tl.constexpr):
    own = row_of(x, N)
    tl.store(row_of(y, N), tl.load(own + tl.load(own).to(tl.int32)))


@triton.jit
def masked_by_values(x, w, y, N: tl.constexpr):
    own = row_of(x, N)
    tl.store(row_of(y, N), tl.load(own + N, mask=tl.load(own) > 0))


@triton.jit
def branches_on_values(x, w, y, N: tl.constexpr):
    if tl.sum(tl.load(row_of(x, N))) > 0:
        tl.store(row_of(y, N), tl.load(row_of(x, N) + N))


@triton.jit
def picks_by_values(x, w, y, N: tl.constexpr):
    own = row_of(x, N)
    tl.store(row_of(y, N), tl.load(own + N) if tl.sum(tl.load(own)) > 0 else 0)


@triton.jit
def loops_by_values(x, w, y, N: tl.constexpr):
    for _ in range(tl.sum(tl.load(row_of(x, N))).to(tl.int32)):
        tl.store(row_of(y, N), tl.load(row_of(x, N) + N))


@triton.jit
def reads_the_first_row_too(x, w, y, N: tl.constexpr):
    tl.store(row_of(y, N), tl.load(row_of(x, N)) - tl.load(x + tl.arange(0, N)))


@triton.jit
def moves_in_one_branch(x, w, y, N: tl.constexpr):
    if N > 4:
        x += tl.program_id(0) * N
    tl.store(row_of(y, N), tl.load(x + tl.arange(0, N)))


@triton.jit
def writes_to_all(x, w, y, N: tl.constexpr):
    tl.store(w + tl.arange(0, N), tl.load(row_of(x, N)))


@triton.jit
def adds_up(x, w, y, N: tl.constexpr):
    tl.atomic_add(row_of(y, N), tl.load(row_of(x, N)))


def steps_of(kernel):
    return row_steps(kernel, {"x", "w", "y"}, {"N": WIDE})


@pytest.mark.parametrize("kernel", [scaled, by_halves], ids=lambda k: k.fn.__name__)
def test_a_kernel_that_keeps_rows_apart_is_shown_to(kernel):
    assert steps_of(kernel) == {"x": WIDE, "w": 0, "y": WIDE}


@pytest.mark.parametrize(
    "kernel",
    [
        *(shifted, by_position, stores_its_number, counts_the_rows, draws, gathers),
        *(masked_by_values, branches_on_values, picks_by_values, loops_by_values),
        *(reads_the_first_row_too, moves_in_one_branch, writes_to_all, adds_up),
    ],
    ids=lambda kernel: kernel.fn.__name__,
)
def test_one_that_may_not_is_refused(kernel):
    assert steps_of(kernel) is None


def launching(kernel, operand=lambda x: x):
    """Its backward is no derivative, but is the same with tiles and without."""

    class Launch(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(w)
            x, y = operand(x), torch.ones_like(x)
            kernel[(len(y),)](x, w, y, N=WIDE, num_warps=2)
            return y

        @staticmethod
        def backward(ctx, dy):
            dx = torch.empty_like(dy := dy.contiguous())
            scaled[(len(dy),)](dy, *ctx.saved_tensors, dx, WIDE)
            return dx, None

    return lambda x, y, w: Launch.apply(x, w) * y


class Layer(nn.Module):
    def __init__(self, kernel):
        super().__init__()
        self.x, self.y = nn.Linear(WIDTH, WIDE), nn.Linear(WIDTH, WIDE)
        self.out, self.kernel = nn.Linear(WIDE, WIDTH), kernel
        self.register_buffer("weight", torch.randn(WIDE))

    def forward(self, x):
        return x + self.out(self.kernel(self.x(x), self.y(x), self.weight))


@pytest.fixture
def in_tiles(monkeypatch):
    """Return what checks a layer against eager, and names the kernels that it tiled."""
    monkeypatch.setattr(variants, "_WORTHWHILE", 100)
    results, tiled = row_launches._results, set()

    def noted(rows, shared, text):
        if len(rows[0]) < ROWS:
            tiled.add(row_launches._parsed(text).kernel.partition(":")[2])
        return results(rows, shared, text)

    def check(kernel, sizes=(ROWS,), is_dynamic=False):
        layer = Layer(kernel)
        torch_overlay.apply(peak_limit=1)
        compiled = torch.compile(layer, backend="aot_eager", dynamic=is_dynamic)
        for x in (torch.randn(rows, WIDTH, requires_grad=True) for rows in sizes):
            ours, eagers = (
                (
                    y := f(x),
                    *torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()]),
                )
                for f in (compiled, layer)
            )
            torch.testing.assert_close(ours, eagers, rtol=1e-4, atol=1e-3)
        return tiled

    monkeypatch.setattr(row_launches, "_results", noted)
    return check


def test_ligers_swiglu_runs_in_tiles(in_tiles):
    tiled = in_tiles(lambda x, y, w: liger.liger_swiglu(x, y))
    assert tiled == {"_swiglu_forward_kernel", "_swiglu_backward_kernel"}


def test_a_tensor_that_a_kernel_adds_to_keeps_its_values(in_tiles):
    assert "adds_to_its_result" in in_tiles(launching(adds_to_its_result))


def test_a_launch_is_tiled_at_dynamic_sizes(in_tiles):
    assert in_tiles(launching(scaled), sizes=(300, 277), is_dynamic=True) == {"scaled"}


def test_a_view_with_a_row_beyond_its_end_is_not_tiled(in_tiles):
    kernel = launching(reads_the_next_row, lambda x: torch.cat([x, x[:1]])[:-1])
    assert "reads_the_next_row" not in in_tiles(kernel)


def test_a_kernel_that_python_cannot_import_is_not_tiled(in_tiles):
    @triton.jit
    def local(x, w, y, N: tl.constexpr):
        tl.store(row_of(y, N), 2 * tl.load(row_of(x, N)))

    assert not any("local" in each for each in in_tiles(launching(local)))


CACHED = """
import sys, torch, torch_overlay
from liger_kernel.transformers import functional as liger
from torch._dynamo.utils import counters

torch.set_default_tensor_type(torch.cuda.FloatTensor)
if sys.argv[1] == "after another kernel":
    torch.compile(liger.liger_softmax, backend="eager")(torch.randn(2, 8))
torch_overlay.apply(peak_limit=1)
sizes = (8, 32), (8, 32), (32, 8)
gate, up, down = (torch.randn(each, requires_grad=True) for each in sizes)
mlp, x = lambda x: liger.liger_swiglu(x @ gate, x @ up) @ down, torch.randn(256, 8)
ours, eagers = (torch.autograd.grad(f(x).sum(), up) for f in (torch.compile(mlp), mlp))
torch.testing.assert_close(ours, eagers, rtol=1e-3, atol=1e-2)
assert "runs in tiles" in str(torch_overlay.status())
print(counters["aot_autograd"]["autograd_cache_hit"])
"""


@pytest.mark.slow
def test_a_cached_graph_finds_its_kernels_in_another_process(tmp_path):
    hits = []
    for when in ("first", "after another kernel"):
        result = python("-c", CACHED, when, TORCHINDUCTOR_CACHE_DIR=str(tmp_path))
        assert result.returncode == 0, result.stderr[-3000:]
        hits.append(int(result.stdout.split()[-1]))
    assert not hits[0] and hits[1]

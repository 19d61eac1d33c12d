"""Random blocks that hold other libraries' ops and, on a GPU, Triton's kernels."""

import pytest
from test_random_blocks import check, PLAIN
from uses import blocks_of, NO_ROOM, unseen_array

import torch


pytestmark = pytest.mark.any_device


@torch.library.custom_op("_random_kernels::opened", mutates_args=())
def opened(x: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.dropout(x.T.reshape(x.shape), 0.25)


@torch.library.custom_op("_random_kernels::filling", mutates_args=["x"])
def filling(x: torch.Tensor) -> None:
    unseen_array(x)[...] *= 0.5


def unseen(x):
    result = torch.empty_like(x)
    unseen_array(result)[...] = 2 * unseen_array(x)
    return result


def in_place(kernel):
    return lambda x: (kernel(x), x)[1]


def triton_kernels():
    import triton

    global tl
    import triton.language as tl

    @triton.jit
    def scale(source, target, count):
        own = tl.arange(0, 1024)
        tl.store(target + own, 0.5 * tl.load(source + own, own < count), own < count)

    @triton.jit
    def add_up(source, target, count):
        own = tl.arange(0, 1024)
        tl.atomic_add(target + own, tl.load(source + own, own < count), own < count)

    def into(target, x):
        scale[(1,)](x, target, x.numel())
        return target

    def added(x):
        add_up[(1,)](x, total := torch.ones_like(x), x.numel())
        return total

    return [
        lambda x: into(torch.empty_like(x), x),
        in_place(lambda x: into(x, x)),
        in_place(lambda x: into(x[len(x) // 2 :], x[len(x) // 2 :])),
        added,
    ]


def step_of(kernel):
    """The kernel gets a tensor of its own, and its result is saved or not."""

    class Launching(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return kernel(x.clone(memory_format=torch.contiguous_format))

        @staticmethod
        def backward(ctx, gradient):
            return gradient / 2

    return [
        lambda block, x, y: Launching.apply(x) + y,
        lambda block, x, y: Launching.apply(x) * y,
        lambda block, x, y: Launching.apply(x).mul_(3).sin(),
    ]


@pytest.fixture
def ops(device):
    kernels = [opened, in_place(filling), unseen]
    kernels += triton_kernels() if device == "cuda" else []
    return PLAIN + [each for kernel in kernels for each in step_of(kernel)]


@pytest.mark.seeds(*range(12))
def test_all_that_can_be_is_replayed(seed, ops, only_the_guard):
    assert blocks_of(check(seed, ops, {"memory_limit": NO_ROOM}))[0].recomputed


@pytest.mark.seeds(*range(12, 28))
def test_offloading_and_spans_under_the_floor(seed, ops, drops_at_random, place):
    options = {"memory_limit": "1GiB", "offload": bool(seed % 2) and place}
    assert blocks_of(check(seed, ops, options, depth=6))[0].recomputed

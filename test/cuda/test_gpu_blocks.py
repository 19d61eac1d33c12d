"""Blocks on a GPU, where some kernels do not repeat their bits."""

import threading

import pytest
from uses import (
    assert_as_on_stock,
    batch,
    Block,
    blocks_of,
    gradients,
    Narrow,
    negate_unseen,
    NO_ROOM,
    Stack,
    WIDTH,
)

import torch
import torch_overlay
from torch import nn
from torch_overlay._step.guard import Guard
from torch_overlay._ways.graph_call import GraphCall


pytestmark = [
    pytest.mark.any_device,
    pytest.mark.filterwarnings("ignore:torch_overlay"),
]


def test_sums_by_atomics_are_not_replayed(emulated):
    class Routing(Block):
        def forward(self, x):
            return self.mlp(x.index_add(0, torch.arange(len(x)) // 2, x)).tanh()

    options = {"memory_limit": NO_ROOM, "offload": False}
    status = assert_as_on_stock(lambda: gradients(Stack(Routing)), options)
    assert 0.5 < blocks_of(status)[0].recomputed < 1


def test_checksums_are_compared_once_the_last_block_has_its_tensors():
    torch_overlay.apply(memory_limit=NO_ROOM)
    loss = (model := Stack())(batch()).square().mean()
    negate_unseen(model.blocks[-1].up.weight)
    with pytest.raises(RuntimeError, match="up.weight of Block changed between"):
        loss.backward()
    assert model.blocks[1].up.weight.grad is not None
    assert model.stem.weight.grad is None


@pytest.fixture
def timed_in_each_thread(monkeypatch):
    """cuDNN's benchmark has picked another algorithm on autograd's thread."""
    stock = torch.library.get_kernel("aten::convolution", "CUDA")

    def convolution(keys, *args):
        result = stock.call_boxed(keys, *args)
        is_main = threading.current_thread() is threading.main_thread()
        return result if is_main else result.mul_(1 + 2**-22)

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("convolution", convolution, "CUDA", with_keyset=True)
        yield


class Convolving(Narrow):
    def __init__(self, width=WIDTH):
        super().__init__(width)
        self.up = nn.Conv1d(width, width, 1)

    def forward(self, x):
        return x + self.down(self.up(x.T[None])[0].T.tanh())


@pytest.mark.parametrize("compile", [None, "aot_eager"])
def test_a_timed_convolution_is_offloaded_and_not_spanned(
    timed_in_each_thread, compile
):
    def script():
        model = Stack(Convolving, 24)
        for _ in range(3):
            torch.cuda.reset_peak_memory_stats()
            found = gradients(model, model(x).square().mean())
        peaks.append(torch.cuda.max_memory_allocated())
        return [each.cpu() for each in found]

    gradients(Stack())  # cuBLAS takes its workspaces
    x, peaks = batch(4096), []
    limit = torch.cuda.memory_allocated() + 22 * x.nbytes
    options = {"memory_limit": limit, "compile": compile}
    status = assert_as_on_stock(script, options, rtol=1e-4, atol=1e-5)
    assert status.work.offloaded and not status.work.reruns
    assert peaks[1] <= limit < peaks[0] and bool(status.graphs) == bool(compile)


def test_its_trial_replay_is_not_left_to_autograds_thread(timed_in_each_thread):
    """Memory first runs short within the backward."""
    model, x, ballast = Stack(Convolving, 6), batch(4096), []
    torch_overlay.apply(
        memory_limit=torch.cuda.memory_allocated() + 2**26, offload=False
    )
    result = model(x)
    result.register_hook(
        lambda _: ballast.append(torch.empty(2**26, dtype=torch.uint8))
    )
    result.sum().backward()
    (kind,) = blocks_of(torch_overlay.status())
    assert kind.recomputed and not kind.remark


@pytest.mark.parametrize("line", [{}, {"compile": "aot_eager"}])
def test_each_device_of_a_model_is_held_to_the_limit(second_gpu, line):
    def across(blocks, x):
        for block in blocks:
            x = block(x.to(block.up.weight.device))
        return x

    def script():
        model = Stack(depth=12, run=across)
        model.blocks[6:].to(second_gpu)
        for _ in range(4):
            list(map(torch.cuda.reset_peak_memory_stats, (0, 1)))
            found = gradients(model, model(batch(4096)).square().mean())
        peaks.append([torch.cuda.max_memory_allocated(each) for each in (0, 1)])
        return [each.cpu() for each in found]

    peaks = []
    torch._C._cuda_clearCublasWorkspaces()
    script()
    limit = min(peaks[0]) - 4 * 2**20
    assert_as_on_stock(script, {"memory_limit": limit, **line})
    assert max(peaks[-1]) <= limit


def test_the_guard_allows_an_unmeasured_plan_more_than_its_prediction(monkeypatch):
    asked, stock = [], Guard.make_room
    monkeypatch.setattr(
        Guard, "make_room", lambda s, need, *a: asked.append(need) or stock(s, need, *a)
    )
    predicted, peak = [], GraphCall._peak
    monkeypatch.setattr(
        GraphCall, "_peak", lambda *a: predicted.append(peak(*a)) or predicted[-1]
    )
    torch_overlay.apply(memory_limit="1GiB")
    model = torch.compile(Stack(), backend="aot_eager")
    loss = model(batch()).sum()
    assert 1.2 * predicted[0] < asked[0] < 1.3 * predicted[0]
    loss.backward()

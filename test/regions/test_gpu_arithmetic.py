"""The branches that a GPU takes, on CPU tensors."""

import pytest
from test_deferred_logits import compare, entropy, on_logits, TILED
from uses import assert_as_on_stock, batch, Block, blocks_of, gradients, NO_ROOM, Stack

import torch
import torch_overlay
from torch import nn
from torch_overlay._core.rewrites import arithmetic
from torch_overlay._core.rewrites.arithmetic import Arithmetic
from torch_overlay._regions.head.snapshots import Snapshots


pytestmark = pytest.mark.filterwarnings("ignore:torch_overlay")
CAN_WIDEN = "dtype_out" in torch.ops.aten.addmm.overloads()


@pytest.fixture(params=["T4", "H100"])
def gpu(request, monkeypatch):
    """It lists the calls of the matmul that only the newer one has."""
    widens, calls = request.param == "H100" and CAN_WIDEN, []
    monkeypatch.setattr(arithmetic, "of", lambda device: Arithmetic(True, widens))
    monkeypatch.setattr(arithmetic, "padding", lambda words, dtype: -words % 7)

    def widened(total, left, right, dtype, *, beta=1, alpha=1, out):
        calls.append(left.dtype)
        return out.copy_(total + left.to(dtype) @ right.to(dtype))

    with torch.library._scoped_library("aten", "IMPL") as library:
        if CAN_WIDEN:
            library.impl("addmm.dtype_out", widened, "CPU")
        yield widens, calls


@pytest.mark.parametrize("name", ["plain", "weights", "entropy", "argmax", "pieces"])
def test_losses(gpu, name):
    assert compare(on_logits(TILED[name])) == ""


def test_a_learnt_scalar_temperature(gpu):
    def use(head, hidden, labels):
        return 3 * entropy(head(hidden) / head.bias[0].exp(), labels)

    assert compare(use) == ""


def test_many_tiles_in_half_precision_add_up_in_fp32(gpu):
    def use(head, hidden, labels):
        return entropy(head(hidden.repeat(20, 1, 1)).float(), labels.repeat(20, 1))

    assert compare(use, torch.bfloat16, rtol=0.05, atol=1e-3) == ""
    widens, calls = gpu
    assert bool(calls) == widens


@pytest.mark.parametrize("capability", [(7, 5), (8, 0)])
def test_older_gpus_do_not_widen(capability, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    found = arithmetic.of.__wrapped__(torch.device("cuda", 0))
    assert found == (True, CAN_WIDEN and capability[0] == 8)


def test_sums_by_atomics_are_not_replayed(gpu):
    class Routing(Block):
        def forward(self, x):
            return self.mlp(x.index_add(0, torch.arange(len(x)) // 2, x)).tanh()

    status = assert_as_on_stock(
        lambda: gradients(Stack(Routing)), {"memory_limit": NO_ROOM}
    )
    assert 0.5 < blocks_of(status)[0].recomputed < 1


def test_checksums_are_compared_once_the_last_block_has_its_tensors(gpu):
    torch_overlay.apply(memory_limit=NO_ROOM)
    loss = (model := Stack())(batch()).square().mean()
    model.blocks[-1].up.weight.data.neg_()
    with pytest.raises(RuntimeError, match="up.weight of Block changed between"):
        loss.backward()
    assert model.blocks[1].up.weight.grad is not None
    assert model.stem.weight.grad is None


def is_shared(weight):
    return torch._C._is_cow_tensor(weight)


def test_a_weight_that_is_gathered_anew_is_copied_and_not_shared():
    weight = nn.Parameter(torch.ones(4, 4))
    snapshots = Snapshots(weight, False)
    assert snapshots.can_share(weight)
    weight.data = weight.data.clone()
    assert not snapshots.can_share(weight)


def test_sharing_ends_with_the_last_logits():
    head = nn.Linear(8, 600).requires_grad_(False)
    torch_overlay.apply(memory_limit=NO_ROOM)
    (hidden := torch.randn(64, 8)).requires_grad_()
    head(hidden).mean().backward()
    assert is_shared(head.weight)
    torch.optim.SGD([hidden]).step()
    assert not is_shared(head.weight)


@pytest.mark.parametrize("current, shares", [(0, False), (1, True)])
def test_a_weight_on_another_gpu_is_not_shared(current, shares, monkeypatch):
    class OnGpu1(torch.Tensor):
        is_cpu, device = False, torch.device("cuda", 1)

    weight = nn.Parameter(torch.ones(4, 4))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    module = "torch_overlay._regions.head.snapshots"
    monkeypatch.setattr(f"{module}.is_on_the_default_stream", lambda _: True)
    assert Snapshots(weight, False).can_share(weight.as_subclass(OnGpu1)) == shares

"""A head on a GPU: its tiles' arithmetic, and writes that copy-on-write misses."""

import pytest
from uses import assert_as_on_stock, NO_ROOM

import torch
import torch.nn.functional as F
import torch_overlay
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch_overlay._graphs.rewrites import arithmetic
from torch_overlay._model.head.deferred import Deferred
from torch_overlay._model.head.snapshots import Snapshots


pytestmark = [
    pytest.mark.any_device,
    pytest.mark.filterwarnings("ignore:torch_overlay"),
]
LINE = {"memory_limit": NO_ROOM}


def trained_head(rows=128, words=512, dtype=torch.float32):
    """Return it after a backward, with the logits."""
    head, hidden = nn.Linear(16, words, dtype=dtype), torch.randn(rows, 16, dtype=dtype)
    logits = head(hidden)
    F.cross_entropy(logits.float(), torch.randint(words, [rows])).backward()
    assert (type(logits) is Deferred) == torch_overlay.status().active
    return head, logits


@pytest.mark.parametrize("capability", [(7, 5), (8, 0)])
def test_many_tiles_in_half_precision_add_up_in_fp32(capability, monkeypatch):
    """The vocabulary is padded too. An older GPU has no matmul that widens."""

    def addmm(keys, *args, **kwargs):
        calls.append(1)
        return stock.call_boxed(keys, *args, **kwargs)

    def gradient(dtype):
        torch.manual_seed(0)
        return trained_head(4096, 1001, dtype)[0].weight.grad.float()

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(arithmetic, "of", arithmetic.of.__wrapped__)
    calls, stock = [], torch.library.get_kernel("aten::addmm.dtype_out", "CUDA")
    expected = gradient(torch.bfloat16)
    torch_overlay.apply(**LINE)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("addmm.dtype_out", addmm, "CUDA", with_keyset=True)
        monkeypatch.setattr("torch_overlay._model.head.tile_size._GPU_ROWS", (16, 16))
        monkeypatch.setattr("torch_overlay._model.head.tile_size.MOST_ROUNDINGS", 256)
        actual = gradient(torch.bfloat16)
    assert (actual - expected).norm() < 0.006 * expected.norm()
    assert bool(calls) == (capability >= (8, 0))


def fused_sgd(weights):
    how = {"weight_decay": 0, "momentum": 0, "lr": 9, "dampening": 0}
    how |= dict.fromkeys(("nesterov", "maximize", "is_first_step"), False)
    torch._fused_sgd_(weights, [each.grad for each in weights], [], **how)


def unscale(weights):
    scale = torch.full([1], 0.5)
    torch._amp_foreach_non_finite_check_and_unscale_(weights, torch.zeros(1), scale)


def moving_average(weights):
    update = torch.optim.swa_utils.get_ema_multi_avg_fn(0.5)
    update(weights, [torch.zeros_like(each) for each in weights], 1)


def under_a_mode(weights):
    class Passes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return op(*args, **(kwargs or {}))

    with Passes():
        torch._foreach_mul_(weights, 0.5)


WRITES = {
    "foreach": lambda weights: torch._foreach_mul_(weights, 0.5),
    "by its op": lambda weights: torch.ops.aten._foreach_add_.List(weights, weights),
    "through data": lambda weights: torch._foreach_zero_([w.data for w in weights]),
    "through a view": lambda weights: torch._foreach_neg_([weights[0][:100]]),
    "copy": lambda weights: torch._foreach_copy_(weights, [w.grad for w in weights]),
    "out": lambda weights: torch.ops.aten._foreach_exp.out(weights, out=weights),
    "compiled": torch.compile(lambda weights: torch._foreach_mul_(weights, 0.5)),
    **{f.__name__: f for f in (fused_sgd, unscale, moving_average, under_a_mode)},
}


@pytest.mark.parametrize("write", WRITES)
def test_logits_keep_their_values_when_a_list_of_weights_is_written(write):
    def script():
        head, logits = trained_head()
        address = head.weight.const_data_ptr()
        with torch.no_grad():
            WRITES[write](list(head.parameters()))
        # These two write by ordinary ops, for which copy-on-write moves the writer.
        assert head.weight.const_data_ptr() == address or write in ("compiled", "out")
        return logits.detach().flip(()), head.weight

    assert_as_on_stock(script, LINE, rtol=1e-5, atol=1e-5)


def test_and_when_a_cuda_graph_writes_it_by_its_address(emulated, monkeypatch):
    """The emulator captures nothing, so a hidden view of the weight stands for one."""

    class Address:
        def __init__(self, tensor):
            self.__cuda_array_interface__ = tensor.detach().__cuda_array_interface__

    def script():
        head = nn.Linear(16, 512)
        captured = torch.as_tensor(Address(head.weight))
        replayed.append(captured)
        logits = head(torch.randn(128, 16))
        torch.cuda.CUDAGraph.replay(None)
        return logits.detach().flip(()), head.weight

    replayed = []
    monkeypatch.setattr(
        torch.cuda.CUDAGraph, "replay", lambda self: replayed[-1].neg_()
    )
    assert_as_on_stock(script, LINE)
    assert not torch_overlay.status().active


def test_revert_takes_our_kernels_off():
    def is_watched():
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
        return has_kernel("aten::_foreach_mul_.Scalar", "BackendSelect")

    with torch_overlay.applied(**LINE):
        assert not is_watched()
        trained_head()
        assert is_watched()
    assert not is_watched()


def test_a_weight_on_another_gpu_is_not_shared(second_gpu):
    weight = nn.Parameter(torch.ones(4, 4, device=second_gpu))
    assert not Snapshots(weight, False).can_share(weight)
    with torch.cuda.device(second_gpu):
        assert Snapshots(weight, False).can_share(weight)


@pytest.mark.parametrize("rows", [64, 256, 700])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_few_rows_take_no_more_than_on_stock(rows, dtype):
    def peak():
        torch.cuda.reset_peak_memory_stats()
        trained_head(rows, 4096, dtype)
        return torch.cuda.max_memory_allocated()

    stock = max(peak(), peak())
    torch_overlay.apply(**LINE)
    assert peak() <= stock

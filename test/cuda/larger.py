"""A model that is larger than its limit, and running a script of it beside stock."""

import ctypes
import gc
import sys
import warnings
from typing import NamedTuple

import pytest
from uses import Block, in_turn, outcome, Stack

import torch
import torch_overlay
from torch_overlay._schedule import placement
from torch_overlay._weights.movable import Movable


MIB = 2**20
WIDTH, DEPTH = 128, 20  # each block has two weights of 256 KiB
ROOM = 6 * MIB

needs_the_swap = pytest.mark.skipif(
    not hasattr(torch.UntypedStorage, "_swap_data_ptr_"), reason="needs PyTorch 2.13"
)


def built(block=Block, run=in_turn, depth=DEPTH, is_frozen=False):
    model = Stack(block, depth, WIDTH, run).cuda()
    for each in model.parameters():
        each.requires_grad_(not is_frozen or each.dim() == 1)
    return model


def loss_of(model, rows=16):
    return model(torch.randn(rows, WIDTH).cuda()).square().mean()


def trained(model):
    return [each for each in model.parameters() if each.requires_grad]


def train(model, steps=3, optimizer=None, loss=loss_of):
    optimizer = optimizer or torch.optim.SGD(trained(model), 0.01)
    for _ in range(steps):
        loss(model).backward()
        optimizer.step()
        optimizer.zero_grad()
    return values_of(model)


def values_of(model):
    return [each.detach().cpu() for each in model.state_dict().values()]


def rests(tensor):
    """CUDA is asked, and not the overlay."""
    answer = (ctypes.c_size_t * 32)()
    address = ctypes.c_void_p(tensor.const_data_ptr())
    runtime = ctypes.CDLL(None)
    if not hasattr(runtime, "cudaPointerGetAttributes"):
        return not tensor.untyped_storage().resizable()
    runtime.cudaPointerGetAttributes(answer, address)
    return answer[0] & 0xFFFFFFFF == 1


def limit_with(room):
    """cuBLAS first takes its workspace for each of the two threads."""
    torch.nn.Linear(8, 8).cuda()(
        torch.ones(8, 8).cuda().requires_grad_()
    ).sum().backward()
    gc.collect()
    return torch.cuda.memory_allocated() + room


@pytest.fixture(autouse=True)
def strictly(monkeypatch):
    """Released copies are poisoned. No leeway grows with what earlier tests left."""
    monkeypatch.setattr(placement, "_LEEWAY", 0)
    stock = Movable._go_home

    def go_home(self):
        released = self._other
        stock(self)
        torch.empty(0, dtype=torch.uint8, device=released.device).set_(released).fill_(
            255
        )

    monkeypatch.setattr(Movable, "_go_home", go_home)


class Run(NamedTuple):
    status: object
    peak: int
    limit: int
    counts: object  # the emulator's, or None
    warnings: list


def beside_stock(script, room=ROOM, **options):
    """Run it on stock PyTorch and under a limit. No bit may differ."""
    expected, limit = outcome(script), limit_with(room)
    emulated = sys.modules.get("emulated")
    before = emulated and emulated.counts()
    torch.cuda.reset_peak_memory_stats()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with torch_overlay.applied(memory_limit=limit, **options):
            actual = outcome(script)
            status, peak = torch_overlay.status(), torch.cuda.max_memory_allocated()
            counts = emulated and emulated.counts() - before
            gc.collect()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    said = [str(e.message) for e in caught if "torch_overlay" in str(e.message)]
    return Run(status, peak, limit, counts, said)


def assert_streams(script, room=ROOM, in_place=0.05, **options):
    """``in_place`` bounds what kernels read on the host, over what is fetched."""
    run = beside_stock(script, room, **options)
    assert run.status.step.peak <= run.limit, run.status
    assert not run.warnings
    if run.counts:
        assert run.counts.to_device > 2 * DEPTH * MIB
        assert run.counts.mapped <= in_place * run.counts.to_device, run.counts
    return run

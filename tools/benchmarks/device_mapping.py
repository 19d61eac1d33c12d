"""Mapped host memory on a GPU, on which a model that is larger than the card rests."""

import gc
from collections.abc import Iterator
from typing import Any

import torch
import torch_overlay
from benchmarks import worker
from benchmarks.device_copies import seconds_of
from benchmarks.full_size import Machine
from torch import nn, Tensor
from torch_overlay._weights.pinned import Pinned, why_unmappable


Row = dict[str, Any]

_DEVICE = torch.device("cuda", 0)
_WIDTH, _DEPTH, _ROOM = 512, 16, 40 * 2**20


def checks(machine: Machine) -> Iterator[Row]:
    if why := why_unmappable(_DEVICE):
        yield {"case": "mapped memory", "passed": None, "skipped": why}
        return
    yield from _in_place(machine)
    expected = _trained()
    gc.collect()
    limit = torch.cuda.memory_allocated() + _ROOM
    with torch_overlay.applied(memory_limit=limit):
        is_alike = all(map(torch.equal, _trained(), expected))
        step = torch_overlay.status().step
    is_within = step is not None and step.peak <= limit
    yield {"case": "training from mapped memory", "passed": is_alike and is_within}


def _in_place(machine: Machine) -> Iterator[Row]:
    """Kernels and copies must read and write it, and give their usual bits."""
    own = torch.randn(2 * _WIDTH, 2 * _WIDTH, device=_DEVICE, dtype=torch.bfloat16)
    mapped = own.new_empty(0).set_(Pinned(own.nbytes, _DEVICE).mapped()).view_as(own)
    mapped.copy_(own)
    for each in (own, mapped):
        torch._foreach_mul_([each], 2)
    is_alike = own.cpu().equal(mapped.cpu()) and (own @ own).equal(own @ mapped)
    yield {"case": "kernels on mapped memory", "passed": is_alike}
    works = lambda: own @ own, lambda: own @ mapped, lambda: mapped.mul_(1)
    with worker.alone():
        here, there, scaling = (seconds_of(each, machine) for each in works)
    yield {
        "case": "mapped memory, timed",
        "passed": True,
        "a matmul on it, over its usual time": round(there / here, 1),
        "GB/s scaled in place": round(own.nbytes / scaling / 1e9, 1),
    }


def _trained() -> list[Tensor]:
    """Its weights, gradients and state take 128 MiB."""
    torch.manual_seed(0)
    layers = (
        nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.GELU(), nn.Linear(_WIDTH, _WIDTH))
        for _ in range(_DEPTH)
    )
    model = nn.Sequential(*layers).to(_DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(4):
        model(torch.randn(64, _WIDTH, device=_DEVICE)).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    return [each.detach().cpu() for each in model.parameters()]

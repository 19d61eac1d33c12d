"""A checksum changes with any of a tensor's bits, and with nothing else."""

import pytest

import torch
from torch_overlay._runtime.checksums import checksum


DTYPES = [torch.float32, torch.bfloat16, torch.uint8, torch.bool, torch.complex128]
LAYOUTS = {
    "whole": lambda t: t,
    "transposed": lambda t: t.T,
    "unaligned": lambda t: t.flatten()[1:-2],
    "with gaps": lambda t: t[:, 1:5],
    "expanded": lambda t: t[2].expand(3, -1),
    "one element": lambda t: t[2, 3],
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_it_follows_just_the_tensors_own_elements(dtype, layout):
    whole = torch.zeros(64, 51, dtype=dtype)
    before = checksum(layout(whole))
    for place in (0, 1, 3, 105, 1000, whole.numel() - 3, whole.numel() - 1):
        changed = whole.clone()
        changed.view(-1)[place] = 1
        is_same = layout(changed).equal(layout(whole))
        assert checksum(layout(changed)).equal(before) == is_same


def test_an_empty_tensor_has_one():
    assert checksum(torch.empty(0, 3).T).numel() == 0

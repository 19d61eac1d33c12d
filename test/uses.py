"""Small models, and comparing what a script gives on stock PyTorch and under a line."""

import ctypes
import random
import warnings

import numpy as np

import torch
import torch.nn.functional as F
import torch_overlay
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint


WIDTH = 16
# No plan meets this limit, so all is recomputed.
NO_ROOM = 1000
LINES = {
    "replayed": {"memory_limit": NO_ROOM},
    "compiled": {"compile": "aot_eager"},
    "compiled, no room": {"compile": "aot_eager", "memory_limit": NO_ROOM},
}


class Block(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def mlp(self, x):
        return self.down(F.gelu(self.up(self.norm(x))))

    def forward(self, x):
        return x + self.mlp(x)


class Branch(Block):
    """Autograd saves nothing of its input."""

    def forward(self, x):
        return self.down(self.up(x.relu()).tanh())


def in_turn(blocks, x):
    return blocks(x)


def each_checkpointed(blocks, x):
    for block in blocks:
        x = checkpoint(block, x, use_reentrant=False)
    return x


class Stack(nn.Module):
    def __init__(self, block=Block, depth=3, width=WIDTH, run=in_turn):
        super().__init__()
        self.stem, self.run = nn.Linear(width, width), run
        self.blocks = nn.Sequential(*(block(width) for _ in range(depth)))

    def forward(self, x):
        return self.run(self.blocks, self.stem(x))


def batch(rows=64):
    return torch.randn(rows, WIDTH)


def gradients(model, loss=None):
    model.zero_grad()
    (model(batch()).square().mean() if loss is None else loss).backward()
    return [each.grad for each in model.parameters()]


def warmed(model, steps=2):
    """After these steps, whatever can be compiled has been."""
    for _ in range(steps):
        gradients(model)
    return model


def outcome(script):
    torch.manual_seed(0)
    random.seed(0)
    return tree_map_only(torch.Tensor, lambda t: t.detach().clone(), script())


def assert_as_on_stock(script, options, stock_script=None, **tolerances):
    """Return the status. Without ``compile``, no bit may differ."""
    expected = outcome(stock_script or script)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch_overlay")
        with torch_overlay.applied(**options):
            actual, status = outcome(script), torch_overlay.status()
    if not tolerances:
        error = 1e-5 if "compile" in options else 0
        tolerances = {"rtol": 10 * error, "atol": error}
    torch.testing.assert_close(actual, expected, **tolerances)
    return status


def array_at(address, tensor):
    """The emulated GPU's memory is the host's too."""
    values = (ctypes.c_float * tensor.numel()).from_address(address)
    return np.ctypeslib.as_array(values).reshape(tensor.shape)


def unseen_array(tensor):
    """Reach its memory as a C++ extension does."""
    return array_at(torch._C.TensorBase.data_ptr(tensor), tensor)


def negate_unseen(tensor):
    unseen_array(tensor)[...] *= -1


def blocks_of(status):
    return [block for model in status.models for block in model.blocks]


class Narrow(Block):
    """Its input is a large part of all that it needs."""

    def __init__(self, width=WIDTH):
        nn.Module.__init__(self)
        self.up, self.down = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())

"""Small transformers for the demo, the benchmarks and the tests."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn, Tensor
from torch.utils.checkpoint import checkpoint


class Shape(NamedTuple):
    width: int = 64
    heads: int = 2
    vocabulary: int = 128
    batch: int = 8
    tokens: int = 128


SMALL = Shape()


class Block(nn.Module):
    """Pre-norm with a gated MLP (llama), pre-norm (gpt2) or post-norm (bert)."""

    def __init__(self, arch: str, shape: Shape) -> None:
        super().__init__()
        self.arch, self.heads, width = arch, shape.heads, shape.width
        llama = arch == "llama"
        hidden = width * 7 // 2 if llama else width * 4
        norm = nn.RMSNorm if llama else nn.LayerNorm
        self.norm1, self.norm2 = norm(width), norm(width)
        self.q, self.k, self.v, self.out = (
            nn.Linear(width, width, bias=not llama) for _ in range(4)
        )
        self.up = nn.Linear(width, hidden, bias=not llama)
        self.down = nn.Linear(hidden, width, bias=not llama)
        self.gate = nn.Linear(width, hidden, bias=False) if llama else None

    def attend(self, x: Tensor) -> Tensor:
        q, k, v = (
            project(x).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for project in (self.q, self.k, self.v)
        )
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=self.arch != "bert")
        return self.out(mixed.transpose(1, 2).flatten(2))

    def mlp(self, x: Tensor) -> Tensor:
        if self.gate is None:
            return self.down(F.gelu(self.up(x)))
        return self.down(F.silu(self.gate(x)) * self.up(x))

    def forward(self, x: Tensor) -> Tensor:
        if self.arch == "bert":
            x = self.norm1(x + self.attend(x))
            return self.norm2(x + self.mlp(x))
        x = x + self.attend(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class LanguageModel(nn.Module):
    def __init__(self, arch: str, layers: int, shape: Shape) -> None:
        super().__init__()
        self.checkpoint_each_layer = False
        width = shape.width
        self.embed = nn.Embedding(shape.vocabulary, width)
        self.blocks = nn.ModuleList(Block(arch, shape) for _ in range(layers))
        self.head = nn.Linear(width, shape.vocabulary, bias=False)

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        x = self.embed(tokens)
        for block in self.blocks:
            if self.checkpoint_each_layer:
                x = checkpoint(block, x, use_reentrant=False)
            else:
                x = block(x)
        return F.cross_entropy(self.head(x).float().flatten(0, 1), targets.flatten())


def build(
    arch: str, layers: int, shape: Shape = SMALL
) -> tuple[LanguageModel, tuple[Tensor, ...]]:
    torch.manual_seed(0)
    batch = tuple(
        torch.randint(shape.vocabulary, (shape.batch, shape.tokens)) for _ in range(2)
    )
    return LanguageModel(arch, layers, shape), batch


def checkpointed(model: LanguageModel) -> Callable[..., Tensor]:
    """What users do by hand: eager, with torch.utils.checkpoint around every layer."""

    def loss(*inputs: Tensor) -> Tensor:
        model.checkpoint_each_layer = True
        try:
            return model(*inputs)
        finally:
            model.checkpoint_each_layer = False

    return loss

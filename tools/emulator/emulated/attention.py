"""CUDA's attention kernels, computed on the CPU in fp32.

Their backwards read the forward's result and its log-sum-exp, as the real ones do, so a
wrong saved tensor gives a wrong gradient.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


_LSE_ALIGNMENT = 32  # of the efficient kernel's rows


class _Attention:
    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, bias: Any, is_causal: bool, scale: Any
    ) -> None:
        self._groups = q.size(1) // k.size(1)
        self._scale = scale or 1 / math.sqrt(q.size(-1))
        self._q = q.float()
        self._k, self._v = (
            t.float().repeat_interleave(self._groups, 1) for t in (k, v)
        )
        self._scores = self._q @ self._k.mT * self._scale
        if bias is not None:
            self._scores += bias
        if is_causal:
            future = q.new_ones(self._scores.shape[-2:], dtype=torch.bool).triu(1)
            self._scores.masked_fill_(future, -math.inf)

    def forward(self, dropout: float, seed: Tensor) -> tuple[Tensor, Tensor]:
        """A row that is all masked gives zeros."""
        lse = self._scores.logsumexp(-1).nan_to_num(neginf=0)
        return self._weights(lse) * self._kept(dropout, seed) @ self._v, lse

    def backward(
        self, gradient: Tensor, out: Tensor, lse: Tensor, dropout: float, seed: Tensor
    ) -> tuple[Tensor, ...]:
        """Return the gradients of the queries, keys, values and bias."""
        gradient, weights = gradient.float(), self._weights(lse)
        kept, mean = self._kept(dropout, seed), (gradient * out).sum(-1, True)
        scores = weights * (gradient @ self._v.mT * kept - mean)
        keys, values = (
            each.unflatten(1, (-1, self._groups)).sum(2)
            for each in (scores.mT @ self._q, (weights * kept).mT @ gradient)
        )
        return scores @ self._k * self._scale, keys * self._scale, values, scores

    def _weights(self, lse: Tensor) -> Tensor:
        return (self._scores - lse[..., : self._q.size(2), None]).exp_()

    def _kept(self, dropout: float, seed: Tensor) -> Tensor | int:
        if not dropout:
            return 1
        generator = torch.Generator("cpu").manual_seed(int(seed.flatten()[0]))
        draws = torch.rand(self._scores.shape, generator=generator, device="cpu")
        return (draws >= dropout) / (1 - dropout)


def _flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float = 0.0,
    is_causal: bool = False,
    returns_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    seeds, none = torch.randint(2**31, (2,), device="cpu"), q.new_empty(0)
    out, lse = _Attention(q, k, v, None, is_causal, scale).forward(dropout, seeds)
    return out, lse, none, none, 0, 0, seeds, none, none


def _flash_backward(*args: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    gradient, q, k, v, out, lse, *_, dropout, is_causal, seeds, _ = args
    attention = _Attention(q, k, v, None, is_causal, scale)
    return attention.backward(gradient, out, lse, dropout, seeds)[:3]


def _efficient(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    needs_lse: bool,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    seed = torch.randint(2**31, (), device="cpu")
    out, lse = _Attention(q, k, v, bias, is_causal, scale).forward(dropout, seed)
    return out, F.pad(lse, (0, -q.size(2) % _LSE_ALIGNMENT)), seed, seed


def _efficient_backward(*args: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    gradient, q, k, v, bias, out, lse, seed, _, dropout, _, *is_causal = args
    attention = _Attention(q, k, v, bias, any(is_causal), scale)
    return attention.backward(gradient, out, lse, dropout, seed)


KERNELS: dict[str, Any] = {
    "_scaled_dot_product_flash_attention": _flash,
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_efficient_attention": _efficient,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
}

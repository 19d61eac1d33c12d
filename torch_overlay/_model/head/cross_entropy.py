"""Plain cross-entropy on an eager tile, with its gradient written over its logits.

Autograd's ops move 36 bytes for each logit and hold 16. These move 22, and hold 4.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .expression import Apply, Operand, Product


# A tile's rows are in fp32 this share at a time.
_PARTS = 4
_CASTS = (torch.ops.aten._to_copy.default, torch.ops.aten.clone.default)


class CrossEntropy(NamedTuple):
    """Is given a tile's logits, labels and seed. Returns its losses and gradient."""

    classes: int  # without the padding, whose logits are zeros
    ignore_index: int

    def __call__(
        self, logits: Tensor, labels: Tensor, seed: Tensor
    ) -> Sequence[Tensor]:
        labels, own = labels.squeeze(1), logits[:, : self.classes]
        is_counted = labels != self.ignore_index
        scales = seed.reshape(-1).where(is_counted, 0).float().unsqueeze(1)
        places = labels.where(is_counted, 0).unsqueeze(1)
        # This checks the labels as the script's loss would.
        picked = F.nll_loss(own, labels, None, None, self.ignore_index, None, "none")
        highest, tops = own.max(1, keepdim=True)
        parts = zip(*(each.chunk(_PARTS) for each in (own, tops, places, scales)))
        top_shares, shares = map(torch.cat, zip(*itertools.starmap(_to_shares, parts)))
        own.scatter_(1, places, ((shares - 1) * scales).to(own.dtype))
        # The label's own share may round to zero, and the highest never does.
        losses = (highest.float().squeeze(1) + picked) - top_shares.squeeze(1).log()
        return losses.where(is_counted, 0), logits


def _to_shares(
    rows: Tensor, top: Tensor, place: Tensor, scale: Tensor
) -> Sequence[Tensor]:
    """Write the scaled softmax over the rows. Return it unscaled at two places each."""
    shares = rows.float().softmax(1)
    torch.mul(shares, scale, out=rows)
    return shares.gather(1, top), shares.gather(1, place)


def bytes_for_a_logit(itemsize: int) -> float:
    return itemsize + 2 * 4 / _PARTS


def cross_entropy_in(rows: Apply, dtype: torch.dtype) -> CrossEntropy | None:
    """Return None unless the rows are that loss, in fp32, of a head's own logits."""
    if rows.kwargs.get("name") != "cross_entropy" or rows.kwargs["label_smoothing"]:
        return None
    logits: Any = rows.args[0]
    labels, weight = rows.args[1:]
    while isinstance(logits, Apply) and logits.op in _CASTS:
        if logits.kwargs.get("dtype") not in (None, torch.float32):
            return None
        logits = logits.args[0]
    if not (isinstance(logits, Product) and isinstance(labels, Operand)):
        return None
    is_plain = weight is None and not labels.tensor.is_floating_point()
    if not is_plain or dtype != torch.float32 or logits.source.hidden.itemsize > 4:
        return None
    return CrossEntropy(len(logits.source.weight), rows.kwargs["ignore_index"])

"""Adding a large embedding's gradient to the one that it already has, row by row.

Autograd would first make a second tensor of the table's size. A tied head's gradient is
there by then, and so is an earlier batch's under accumulation.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._gradients.accumulator import may_add
from ..._runtime.callbacks import untraced


def run_embedding(forward: Any, *args: Any, **kwargs: Any) -> Any:
    with _Lookups():
        return forward(*args, **kwargs)


class _Lookups(TorchFunctionMode):
    """Hooks the ``F.embedding`` call, since a subclass may change what surrounds it."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if func is F.embedding and type(result) is Tensor and result.requires_grad:
            tokens, weight = args
            is_plain = not (kwargs["sparse"] or kwargs["scale_grad_by_freq"])
            if is_plain and weight.is_leaf and tokens.numel() < len(weight):
                padding = kwargs["padding_idx"]
                padding = None if padding is None else padding % len(weight)
                hook = untraced(_add_rows, tokens, padding)
                result.grad_fn.register_prehook(hook)  # type: ignore[union-attr]
        return result


def _add_rows(tokens: Tensor, padding: int | None, gradients: Any) -> Any:
    if (node := torch._C._current_autograd_node()) is None:  # as in compiled autograd
        return None
    receiver = node.next_functions[0][0]
    total = getattr(getattr(receiver, "variable", None), "grad", None)
    if type(gradients[0]) is not Tensor or total is None or total.is_sparse:
        return None
    if not may_add(receiver, total):
        return None
    tokens = tokens.flatten().long()
    # One token of each word collects that word's rows, as eager's kernel adds them.
    places = torch.arange(len(tokens), device=tokens.device)
    collectors = places.new_empty(len(total)).scatter_(0, tokens, places)[tokens]
    rows = gradients[0].reshape(len(tokens), total.shape[1])
    sums = torch.ops.aten.embedding_dense_backward(
        rows, collectors, len(tokens), -1, False
    )
    if padding is not None:
        sums.masked_fill_((tokens == padding)[:, None], 0)
    total.index_add_(0, tokens, sums)
    return (None,)

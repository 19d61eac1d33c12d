"""Finding a head's product, in a module or as in ``hidden @ embedding.weight.T``."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn, Tensor
from torch.overrides import (
    _get_current_function_mode,
    _pop_mode_temporarily,
    TorchFunctionMode,
)

from .linear import Head


_MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)


@dataclass(eq=False)
class HeadForward:
    """Stands for the forward of a linear layer."""

    head: Head

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        # A forward of its own, as under a device map, may move operands or fetch them.
        if "forward" in vars(module):
            with Products({id(module.weight): self.head}):
                return module.forward(*args, **kwargs)
        if len(args) == 1 and not kwargs:
            logits = self.head.deferred(args[0], module.weight, module.bias)
            if logits is not None:
                return logits
        return module.forward(*args, **kwargs)


class Products(TorchFunctionMode):
    """While it is on, a product with one of these parameters is deferred."""

    def __init__(self, heads: dict[int, Head]) -> None:
        """The heads are keyed by the id of their weight."""
        super().__init__()
        self._heads = heads

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_product = func is F.linear or func in _MATMULS
        if is_product and not kwargs and type(args[1]) in (Tensor, nn.Parameter):
            hidden, given, *bias = args
            parameter = given if given._base is None else given._base
            head = self._heads.get(id(parameter))
            if head and given.dim() == 2 and given.numel() == parameter.numel():
                weight = given if func is F.linear else given.t()
                is_itself = weight.stride() == parameter.stride()
                is_itself &= weight.shape == parameter.shape
                is_itself &= weight.requires_grad == parameter.requires_grad
                weight = parameter if is_itself else weight
                # The same table may also be used to narrow.
                if len(weight) > weight.shape[1]:
                    logits = head.deferred(hidden, weight, *bias)
                    if logits is not None:
                        return logits
        return func(*args, **kwargs or {})


@contextmanager
def without_products() -> Iterator[None]:
    """Leave the mode while a block runs, since Dynamo would trace it."""
    if isinstance(_get_current_function_mode(), Products):
        with _pop_mode_temporarily():
            yield
    else:
        yield

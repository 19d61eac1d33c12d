"""Seeing an assignment to ``Tensor.data``, which PyTorch shows to no subclass."""

from typing import Any

import torch
from torch._dynamo.eval_frame import skip_code

from .._regions.head.deferred import assign_data, Deferred


_STOCK = vars(torch._C.TensorBase)["data"]


class DataAttribute:
    """Read from the class, it gives PyTorch's own, by which subclasses know it."""

    def __get__(self, tensor: Any, owner: Any = None) -> Any:
        return _STOCK.__get__(tensor, owner)

    def __set__(self, tensor: Any, data: Any) -> None:
        if type(tensor) is Deferred or type(data) is Deferred:
            assign_data(_STOCK.__set__, tensor, data)
        else:
            _STOCK.__set__(tensor, data)


# A script's torch.compile would compile these frames too.
skip_code(DataAttribute.__get__.__code__)
skip_code(DataAttribute.__set__.__code__)

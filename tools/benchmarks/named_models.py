"""The benchmarks' models, by the names that their commands take."""

import torch
from torch import nn, Tensor
from torch_overlay._cli import models


def build(
    spec: str, device: str = "cpu", dtype: torch.dtype | None = None
) -> tuple[nn.Module, list[Tensor]]:
    """``spec`` reads NAME:LAYERS. Names that start with hf- are from transformers."""
    name, layers = spec.split(":")
    model: nn.Module
    if name.startswith("hf-"):
        from . import transformers_models

        model, batch = transformers_models.build(name[3:], int(layers))
    else:
        model, batch = models.build(name, int(layers))  # type: ignore[assignment]
    inputs = [t.to(device, dtype if t.is_floating_point() else None) for t in batch]
    return model.to(device, dtype), inputs

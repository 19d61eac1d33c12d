"""A ``transformers`` model on the meta device, from its config."""

import inspect
import json
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import nn, Tensor

from .._model.finding import blocks_in
from .._sizing.quantized import is_packed, PackedLinear, Packing


# For a config that names no class with a loss, in order of preference.
_TASKS = ("CausalLM", "Seq2SeqLM", "ImageTextToText", "MaskedLM", "ImageClassification")
_HUB_ID = r"\w[\w.-]*(/\w[\w.-]*)?"


def read_config(path: Path) -> Any:
    file = path / "config.json" if path.is_dir() else path
    if not file.is_file():
        file = _from_the_hub(path)
    try:
        values = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"{file} cannot be read as JSON: {error}") from None
    if not isinstance(values, dict) or not isinstance(values.get("model_type"), str):
        raise ValueError(
            f"{file} is not the config of a transformers model: it has no model_type. "
            "For any other model, call torch_overlay.Target().what_fits()."
        )
    hf = _transformers()
    if values["model_type"] not in hf.CONFIG_MAPPING:
        raise ValueError(
            f"{file} has the model_type {values['model_type']!r}, which transformers "
            f"{hf.__version__} does not know. Upgrade it, or build the model yourself "
            "and call torch_overlay.Target().what_fits()."
        )
    # transformers reads only plain UTF-8, and only from a file.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(values))
        try:
            return hf.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            raise ValueError(f"transformers refuses {file}: {_line(error)}") from None


def _from_the_hub(path: Path) -> Path:
    """Fetch the config alone, into the cache that ``transformers`` keeps."""
    name = path.as_posix()
    if path.exists() or name.endswith(".json") or not re.fullmatch(_HUB_ID, name):
        raise ValueError(
            f"{path} has no config. Name a config.json, its folder, or a hub id."
        )
    _transformers()
    from transformers.utils import cached_file

    try:
        return Path(cached_file(name, "config.json"))
    except Exception as error:
        raise ValueError(
            f"{name} is not on this machine, and the hub gave no config: {_line(error)}"
        ) from None


def _transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ValueError(
            f"reading a config needs transformers ({error}): pip install transformers"
        ) from None
    return transformers


def build(config: Any, dtype: torch.dtype) -> Any:
    import transformers as hf

    named = [getattr(hf, name, None) for name in config.architectures or ()]
    tasks = (getattr(hf, f"AutoModelFor{task}")._model_mapping for task in _TASKS)
    usual = (task.get(type(config), None) for task in tasks)
    classes = (each for group in (named, usual) for each in group if each is not None)
    with_loss = (
        c for c in classes if "labels" in inspect.signature(c.forward).parameters
    )
    if (chosen := next(with_loss, None)) is None:
        raise ValueError(
            f"transformers has no {config.model_type} model with a loss. Build it "
            "yourself, and call torch_overlay.Target().what_fits(model, loss=...)."
        )
    try:
        with torch.device("meta"):
            return chosen._from_config(config, dtype=dtype).train()
    except Exception as error:
        raise ValueError(
            f"transformers cannot build {chosen.__name__} from it: {_line(error)}"
        ) from None


def quantize(model: nn.Module, packing: Packing, has_packed_experts: bool) -> int:
    """Pack the blocks' linear layers, and return the bytes of experts that are left.

    bitsandbytes leaves them as they are, where they are stacked in one tensor.
    """
    named = model.named_parameters()
    experts = sum(w.nbytes for n, w in named if w.dim() == 3 and "expert" in n)
    if experts and has_packed_experts:
        raise ValueError("quantized experts cannot be estimated")
    for parent, name, layer in _linear_layers(model):
        parent.add_module(name, PackedLinear(layer, _widths_of(layer), packing))
    return experts


class _Adapted(nn.Module):
    """A layer with LoRA beside it, in fp32 as PEFT keeps it."""

    def __init__(self, base: Any, rank: int, dropout: float, widens: bool) -> None:
        super().__init__()
        self._widens = widens
        widths = _widths_of(base)
        self.base, self.dropout = (
            base,
            nn.Dropout(dropout) if dropout else nn.Identity(),
        )
        self.down = nn.Linear(widths[0], rank, bias=False, device=base.weight.device)
        self.up = nn.Linear(rank, widths[1], bias=False, device=base.weight.device)

    @property
    def weight(self) -> Tensor:
        return self.base.weight

    def forward(self, x: Tensor) -> Tensor:
        result = self.base(x)
        if self._widens:
            x = x.float()  # it stays alive beside what dropout makes of it
        return (result + self.up(self.down(self.dropout(x))) * 2).to(result.dtype)


def add_lora(
    model: nn.Module, rank: int, dropout: float = 0, has_autocast: bool = False
) -> None:
    """Freeze the model, and adapt every linear layer of its blocks.

    Under CUDA's autocast, PEFT leaves a quantized layer's input in its own type.
    """
    model.requires_grad_(False)
    for parent, name, layer in _linear_layers(model):
        widens = not (has_autocast and isinstance(layer, PackedLinear))
        parent.add_module(name, _Adapted(layer, rank, dropout, widens))


def _linear_layers(model: nn.Module) -> list[tuple[nn.Module, str, nn.Module]]:
    from transformers.pytorch_utils import Conv1D

    parents = (each for block in blocks_in(model) for each in block.modules())
    return [
        (parent, name, child)
        for parent in parents
        for name, child in parent.named_children()
        if type(child) in (nn.Linear, Conv1D) or is_packed(child)
    ]


def _widths_of(layer: Any) -> tuple[int, int]:
    if hasattr(layer, "in_features"):
        return layer.in_features, layer.out_features
    return layer.weight.shape


def _line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"

"""A ``transformers`` model on the meta device, from its ``config.json``."""

import inspect
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn, Tensor

from .._regions.finding import blocks_in


# For a config that names no class with a loss, in order of preference.
_TASKS = ("CausalLM", "Seq2SeqLM", "ImageTextToText", "MaskedLM", "ImageClassification")


def read_config(path: Path) -> Any:
    file = path / "config.json" if path.is_dir() else path
    if not file.is_file():
        raise ValueError(
            f"{file} does not exist. Name a config.json on this machine, or its folder."
        )
    try:
        values = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"{file} cannot be read as JSON: {error}") from None
    if not isinstance(values, dict) or not isinstance(values.get("model_type"), str):
        raise ValueError(
            f"{file} is not the config of a transformers model: it has no model_type. "
            "For any other model, call torch_overlay.Target().what_fits()."
        )
    try:
        import transformers as hf
    except ImportError as error:
        raise ValueError(
            f"reading a config needs transformers ({error}): pip install transformers"
        ) from None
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


def loss_of(model: Any) -> tuple[Callable[[int, Any], Tensor], bool]:
    """Return the model's loss function, and whether its inputs have a length."""
    config, name = model.config, model.main_input_name
    side: Any = getattr(config, "image_size", None) or 224
    sides = [side] * 2 if isinstance(side, int) else list(side)
    image = [getattr(config, "num_channels", 3), *sides]
    is_text = name == "input_ids"
    is_whole = type(model).__name__.endswith(
        ("SequenceClassification", "ImageClassification")
    )
    if not (is_text or (name == "pixel_values" and is_whole)):
        raise ValueError(
            f"{type(model).__name__} takes {name}, which this command cannot make. "
            "Call torch_overlay.Target().what_fits(model, loss=...)."
        )
    for each in (config, config.get_text_config()):
        each.use_cache = False  # as the Trainer does

    def loss(batch: int, length: Any) -> Tensor:
        if not is_text:
            inputs = torch.zeros(batch, *image, dtype=model.dtype)
        else:
            inputs = torch.ones(batch, length, dtype=torch.long)
        labels = torch.zeros(batch, dtype=torch.long) if is_whole else inputs
        return model(**{name: inputs}, labels=labels).loss

    return loss, is_text


class _Adapted(nn.Module):
    """A layer with LoRA beside it, in fp32 as PEFT keeps it."""

    def __init__(self, base: Any, rank: int) -> None:
        super().__init__()
        widths = base.weight.shape[:: -1 if isinstance(base, nn.Linear) else 1]
        self.base = base
        self.down = nn.Linear(widths[0], rank, bias=False, device=base.weight.device)
        self.up = nn.Linear(rank, widths[1], bias=False, device=base.weight.device)

    @property
    def weight(self) -> Tensor:
        return self.base.weight

    def forward(self, x: Tensor) -> Tensor:
        result = self.base(x)
        return (result + self.up(self.down(x.float())) * 2).to(result.dtype)


def add_lora(model: nn.Module, rank: int) -> None:
    """Freeze the model, and adapt every linear layer of its blocks."""
    from transformers.pytorch_utils import Conv1D

    model.requires_grad_(False)
    for parent in [each for block in blocks_in(model) for each in block.modules()]:
        for name, child in parent.named_children():
            if type(child) in (nn.Linear, Conv1D):
                parent.add_module(name, _Adapted(child, rank))


def _line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"

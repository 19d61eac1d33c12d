"""The ``fit`` command: what fits a device, for a model's ``config.json``."""

import argparse
import functools
import gc
import sys
from pathlib import Path
from typing import Any

from .._api import Target
from .._options import dtype_name, parse_bytes, parse_count


_DEFAULT_LENGTH = 2048
# The Trainer's names for the optimizers that PyTorch has. The first is its default.
_FUSED_ADAMW, _ADAMW = "adamw_torch_fused", "adamw_torch"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("config", type=Path, help="a transformers config.json, or its folder")
    add("size", help="of the device's memory, such as 80GiB")
    add("--batch", default=1, help="for which to find the longest sequence (1)")
    add("--length", help=f"for which to find the largest batch ({_DEFAULT_LENGTH})")
    add(
        "--optimizer",
        default=_FUSED_ADAMW,
        help=f"a name in torch.optim, or the Trainer's default, {_FUSED_ADAMW}",
    )
    add("--dtype", help="of the weights (the config's, or else float32)")
    add("--autocast", metavar="DTYPE", help="bf16 or fp16, as the Trainer's flags")
    add(
        "--lora",
        metavar="RANK",
        help="train only adapters on the blocks' linear layers",
    )
    add("--accumulate", default=1, metavar="BATCHES", help="in one step (1)")
    add("--ranks", default=1, help="that shard the weights and optimizer state (1)")
    add("--device", default="cuda", help="cuda or cpu (cuda)")
    add("--plot", type=Path, metavar="FILE", help="draw it too; needs matplotlib")


def run(arguments: argparse.Namespace) -> None:
    try:
        fits = _answer(arguments)
    except (ValueError, ImportError, OSError) as error:
        sys.exit(f"torch_overlay fit: {error}")
    sys.exit(0 if fits else 1)


def _answer(arguments: argparse.Namespace) -> bool:
    """Return whether anything fits. Flags are checked before the slow imports."""
    size = parse_bytes(arguments.size, "the size", "'80GiB' or '24GB'")
    if size < 2**20:
        raise ValueError(f"the size {arguments.size!r} has no unit: write {size}GiB")
    names = "batch", "length", "lora", "accumulate", "ranks"
    given = {name: getattr(arguments, name) for name in names}
    counts = {n: parse_count(v, f"--{n}") for n, v in given.items() if v is not None}
    target = Target(arguments.device, autocast=arguments.autocast)
    chosen = arguments.dtype and dtype_name(arguments.dtype, "--dtype", "float32")

    import torch

    from . import from_config

    config = from_config.read_config(arguments.config.expanduser())
    dtype = getattr(torch, chosen) if chosen else config.dtype or torch.float32
    model = from_config.build(config, dtype)
    loss, has_length = from_config.loss_of(model)
    if "length" in counts and not has_length:
        raise ValueError(f"{type(model).__name__} takes images, which have no --length")
    length = counts.pop("length", _DEFAULT_LENGTH if has_length else None)
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    if length and arguments.length is None and positions and positions > 0:
        length = min(length, positions)
    if rank := counts.pop("lora", None):
        from_config.add_lora(model, rank)

    about = [type(model).__name__, f"in {str(dtype).removeprefix('torch.')}"]
    about += [f"with LoRA of rank {rank}"] * bool(rank)
    print(*about, f"and {arguments.optimizer.strip()}.", flush=True)
    if getattr(config, "quantization_config", None):
        print("Its quantization is not modelled, so its weights are overstated.")
    optimizer = _optimizer(arguments.optimizer)
    gc.freeze()  # or each collection would pass over all that was imported
    fits = target.what_fits(model, size, optimizer, length=length, loss=loss, **counts)
    if positions and any((w.length or 0) > positions > 0 for w in fits.ways.values()):
        print(f"Its config allows {positions:,} positions, and memory may allow more.")
    print(fits, flush=True)
    if arguments.plot and fits:
        fits.plot(arguments.plot.expanduser())
    return bool(fits)


def _optimizer(name: str) -> Any:
    import torch

    if (text := name.strip().lower()) == _FUSED_ADAMW:
        return functools.partial(torch.optim.AdamW, fused=True)
    return "AdamW" if text == _ADAMW else name

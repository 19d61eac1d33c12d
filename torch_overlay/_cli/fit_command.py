"""The ``fit`` command: what fits a device, for a model's config."""

import argparse
import gc
import sys
from pathlib import Path
from typing import Any

from .._api import Target
from .._options import dtype_name, one_of, parse_bytes, parse_count
from .._report.text import format_bytes


_DEFAULT_LENGTH = 2048
_TRAINERS_OPTIMIZER = "adamw_torch_fused"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("config", type=Path, help="a model on the hub, a config.json, or its folder")
    add("size", help="of the device's memory, such as 80GiB")
    add("--batch", default=1, help="for which to find the longest sequence (1)")
    add("--length", help=f"for which to find the largest batch ({_DEFAULT_LENGTH})")
    add(
        "--optimizer",
        default=_TRAINERS_OPTIMIZER,
        help=f"a name of the Trainer's or in torch.optim ({_TRAINERS_OPTIMIZER})",
    )
    add("--dtype", help="of the weights (the config's, or else float32)")
    add("--autocast", metavar="DTYPE", help="bf16 or fp16, as the Trainer's flags")
    add(
        "--lora",
        metavar="RANK",
        help="train only adapters on the blocks' linear layers",
    )
    add("--lora-dropout", type=float, default=0, metavar="P", help="as PEFT's (0)")
    add("--bits", help="4 or 8: load the weights with bitsandbytes (as in the config)")
    add("--images", help="in each sequence of a vision-language model (1)")
    add("--image-size", metavar="PIXELS", help="of an image's side (the config's)")
    add("--host", metavar="SIZE", help="the host's free memory, to offload to")
    add("--accumulate", default=1, metavar="BATCHES", help="in one step (1)")
    add("--ranks", default=1, help="that shard the weights and optimizer state (1)")
    add("--device", default="cuda", help="cuda or cpu (cuda)")
    add("--plot", type=Path, metavar="FILE", help="draw it too; needs matplotlib")


def run(arguments: argparse.Namespace) -> None:
    gc.disable()  # collections take a fifth of the time, and find little to free
    try:
        fits = _answer(arguments)
    except (ValueError, ImportError, OSError) as error:
        sys.exit(f"torch_overlay fit: {error}")
    finally:
        gc.freeze()  # so that the one at exit passes over nothing
        gc.enable()
    sys.exit(0 if fits else 1)


def _answer(arguments: argparse.Namespace) -> bool:
    """Return whether anything fits. Flags are checked before the slow imports."""
    size = _size(arguments.size, "the size")
    host = None if arguments.host is None else _size(arguments.host, "--host")
    bits = arguments.bits and one_of("--bits", arguments.bits, ("4", "8"))
    names = "batch", "length", "lora", "accumulate", "ranks", "images", "image_size"
    given = {name: getattr(arguments, name) for name in names}
    counts: dict[str, Any] = {
        n: 0
        if (n, v) == ("images", "0")
        else parse_count(v, f"--{n.replace('_', '-')}")
        for n, v in given.items()
        if v is not None
    }
    if not 0 <= (dropout := arguments.lora_dropout) < 1:
        raise ValueError(
            f"--lora-dropout must be at least 0 and under 1, got {dropout}"
        )
    if dropout and "lora" not in counts:
        raise ValueError("--lora-dropout needs --lora RANK")
    target = Target(arguments.device, autocast=arguments.autocast)
    chosen = arguments.dtype and dtype_name(arguments.dtype, "--dtype", "float32")

    import torch

    from .._sizing.quantized import packing_of
    from . import from_config
    from .made_up_batches import has_a_tower, loss_of

    config = from_config.read_config(arguments.config.expanduser())
    dtype = getattr(torch, chosen) if chosen else config.dtype or torch.float32
    model = from_config.build(config, dtype)
    images = counts.pop("images", None)
    loss, has_length = loss_of(model, images, counts.pop("image_size", None))
    if "length" in counts and not has_length:
        raise ValueError(f"{type(model).__name__} takes images, which have no --length")
    length = counts.pop("length", _DEFAULT_LENGTH if has_length else None)
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    if length and arguments.length is None and positions and positions > 0:
        length = min(length, positions)
    about = [type(model).__name__, f"in {str(dtype).removeprefix('torch.')}"]
    rank, quantization = (
        counts.pop("lora", None),
        getattr(config, "quantization_config", None),
    )
    if bits:  # as QLoRA's recipes have it
        quantization = {f"load_in_{bits}bit": True, "bnb_4bit_use_double_quant": True}
        quantization["bnb_4bit_compute_dtype"] = dtype_name(
            arguments.autocast or dtype, "--dtype", "float32"
        )
    experts = 0
    is_mxfp4 = bool(quantization and quantization.get("quant_method") == "mxfp4")
    if quantization and not is_mxfp4:
        packing = packing_of(quantization)
        if not rank:
            raise ValueError("quantized weights cannot be trained: pass --lora RANK")
        experts = from_config.quantize(model, packing, "bits" in quantization)
        about.append(f"and {packing.bits} bits,")
    if rank:
        has_autocast = bool(arguments.autocast) and target.device == "cuda"
        from_config.add_lora(model, rank, dropout, has_autocast)
        about.append(f"with LoRA of rank {rank}")
        if dropout:
            about.append(f"and dropout {dropout:g},")
    print(*about, f"and {arguments.optimizer.strip()}.", flush=True)
    if is_mxfp4:
        print("MXFP4 has no backward, so its experts are counted unquantized.")
    if experts:
        size_of_them = format_bytes(experts)
        print(f"Its experts stay unquantized, as under bitsandbytes: {size_of_them}.")
    if has_length and has_a_tower(model):
        images = 1 if images is None else images
        print(f"Images in each sequence, within its length: {images}.")
    fits = target.what_fits(
        model, size, arguments.optimizer, length=length, loss=loss, host=host, **counts
    )
    if positions and any((w.length or 0) > positions > 0 for w in fits.ways.values()):
        print(f"Its config allows {positions:,} positions, and memory may allow more.")
    print(fits, flush=True)
    if arguments.plot and fits:
        fits.plot(arguments.plot.expanduser())
    return bool(fits)


def _size(text: str, name: str) -> int:
    size = parse_bytes(text, name, "'80GiB' or '24GB'")
    if size < 2**20:
        raise ValueError(f"{name} {text!r} has no unit: write {size}GiB")
    return size

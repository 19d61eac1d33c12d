"""Trains small models at the sizes that what_fits() names, counting every byte."""

import dataclasses
import json
import math
import os
import sys
import tempfile
import warnings
from pathlib import Path

import transformers as hf
from benchmarks.tensor_bytes import start_afresh, take_peak
from support import avoid_gloos_deadlock

import torch
import torch_overlay
from torch_overlay._cli.from_config import add_lora, quantize
from torch_overlay._cli.made_up_batches import loss_of
from torch_overlay._model.finding import blocks_in
from torch_overlay._sizing.quantized import packing_of


RANKS = int(os.environ.get("WORLD_SIZE", "1"))
WAYS = os.environ.get("WAYS", "no recomputation;checkpointing;compile=True").split(";")


def llama():
    """Its head is tied, and its logits are the floor of checkpointing."""
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2}
    config = hf.LlamaConfig(
        vocab_size=4096, num_hidden_layers=4, tie_word_embeddings=True, **sizes
    )
    return hf.LlamaForCausalLM(config), {"size": "24MiB", "length": 64}


def wide_llama():
    """Its weights and their state take most of the limit."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
    config = hf.LlamaConfig(vocab_size=2048, num_hidden_layers=6, **sizes)
    return hf.LlamaForCausalLM(config), {"size": "128MiB", "length": 64}


def gpt2():
    """With dropout, the CPU's attention holds its scores."""
    config = hf.GPT2Config(vocab_size=1024, n_embd=64, n_layer=3, n_head=4)
    return hf.GPT2LMHeadModel(config), {"size": "40MiB", "length": 64, "accumulate": 2}


def vit():
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2}
    config = hf.ViTConfig(num_hidden_layers=4, image_size=32, patch_size=4, **sizes)
    return hf.ViTForImageClassification(config), {"size": "20MiB", "length": None}


def qlora():
    """It is estimated with stand-ins for its layers, and trained with the real ones."""
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=1024, num_hidden_layers=6, **sizes)
    model = hf.LlamaForCausalLM(config)
    if model.device.type == "meta":
        quantize(model, packing_of({"load_in_4bit": True}), False)
    else:
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            how = {"quantization_config": hf.BitsAndBytesConfig(load_in_4bit=True)}
            model = type(model).from_pretrained(folder, device_map="cpu", **how).train()
    add_lora(model, 4)
    return model, {"size": "24MiB", "length": 64}


def experts(how="grouped_mm"):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 64, "num_attention_heads": 2}
    sizes |= {"num_key_value_heads": 1, "num_experts": 4, "num_experts_per_tok": 2}
    config = hf.Qwen3MoeConfig(
        vocab_size=1024, num_hidden_layers=6, experts_implementation=how, **sizes
    )
    return hf.Qwen3MoeForCausalLM(config), {"size": "32MiB", "length": 64}


def experts_in_a_loop():
    return experts("eager")


def llava():
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2}
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(
            num_hidden_layers=4, image_size=32, patch_size=4, **sizes
        ),
        text_config=hf.LlamaConfig(vocab_size=1024, num_hidden_layers=4, **sizes),
        image_token_index=3,
    )
    add_lora(model := hf.LlavaForConditionalGeneration(config), 4)
    return model, {"size": "40MiB", "length": 96}


def peaks(make, batch, length, way, limit=None):
    model, settings = make()
    loss = loss_of(model)[0]
    if RANKS > 1:
        for each in (*blocks_in(model), model):
            torch.distributed.fsdp.fully_shard(each)
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer, found = torch.optim.AdamW(trained), []
    if way == "checkpointing":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    elif limit:
        torch.compiler.reset()
        torch_overlay.apply(compile="compile" in way and BACKEND, memory_limit=limit)
    start_afresh()
    for _ in range(4 if limit else 2):
        for _ in range(settings.get("accumulate", 1)):
            loss(batch, length).backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(take_peak())
    if limit:
        status = torch_overlay.status()
        assert status.models and (status.graphs or "compile" not in way), status
        if status.graphs and "compile" not in way:  # it took tiles, and not this way
            found = [math.inf]
        torch_overlay.revert()
        torch.compiler.reset()
    return found


def shares_of_the_limit(make, axes):
    """For each way, the peak at the named size, and at 15% more."""
    with torch.device("meta"):
        model, settings = make()
    target = torch_overlay.Target("cpu", BACKEND)
    fits = target.what_fits(
        model, batch=4, loss=loss_of(model)[0], ranks=RANKS, **settings
    )
    # For its plot, the answer holds small real tensors, which the counter would see.
    fits, shares = dataclasses.replace(fits, _curves=dict), {}
    for name in WAYS:
        way, is_ours = fits.ways[name], name.startswith(("compile", "memory_limit"))
        # No span is tried for a limit that is out of all reach.
        lowest = fits.limit if "spans" in name else "1KiB"
        for axis in axes if fits.length else axes[:1]:
            named = {
                "batch": fits.batch,
                "length": fits.length,
                axis: getattr(way, axis),
            }
            larger = named | {axis: math.ceil(1.15 * named[axis])}
            at_named = peaks(make, **named, way=name, limit=is_ours and fits.limit)
            at_larger = peaks(make, **larger, way=name, limit=is_ours and lowest)
            shares[f"{name}, {axis} {named[axis]}"] = (
                max(at_named) / fits.limit,
                (max(at_larger) if name != "compile=True" else min(at_larger[1:]))
                / fits.limit,
            )
    return shares


if __name__ == "__main__":
    out, BACKEND, axes, *names = sys.argv[1:]
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    if RANKS > 1:
        import torch.distributed.fsdp

        avoid_gloos_deadlock()
        torch.distributed.init_process_group("gloo")
    found = {n: shares_of_the_limit(globals()[n], axes.split(",")) for n in names}
    Path(out, f"{os.environ.get('RANK', '0')}.json").write_text(json.dumps(found))

"""Full-size ``transformers`` models with random weights, and the ways to train them."""

import functools
import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
import torch_overlay
from torch import nn, Tensor


Batch = dict[str, Tensor]
GIB = 2**30
_RANK = 16
# The largest tensors of a batch, such as its positions, take this much for each token.
_BYTES_OF_A_TOKEN = 16


class Machine(NamedTuple):
    steps: int  # that are timed
    profile: bool = False
    is_emulated: bool = "GPU_BUILT" in os.environ

    def clock(self) -> float:
        """Return seconds, once the device has ended its work."""
        torch.cuda.synchronize()
        if not self.is_emulated:
            return time.perf_counter()
        import emulated

        return emulated.counts().now

    def without_values(self, tokens: int = 0) -> AbstractContextManager[None]:
        """On the emulator, only a batch of these tokens and its masks have values."""
        if not self.is_emulated:
            return nullcontext()
        import emulated

        return emulated.values_up_to(_BYTES_OF_A_TOKEN * tokens + 2**12)


class Model(NamedTuple):
    family: str
    layers: int
    batch: int
    tokens: int = 0
    is_fp32: bool = False  # under autocast; otherwise the weights are bf16
    adapters: str = ""  # "LoRA" or "QLoRA", in fp32 under autocast, as trainers have it
    dropout: float = 0  # of the adapters

    def __str__(self) -> str:
        tuned = f" with {self.adapters} at {self.tokens}" if self.adapters else ""
        return f"{self.family}:{self.layers}{tuned}"

    @property
    def autocasts(self) -> bool:
        return self.is_fp32 or bool(self.adapters)

    def build(self) -> Any:
        torch.manual_seed(0)
        torch.set_default_dtype(torch.float32 if self.is_fp32 else torch.bfloat16)
        try:
            with torch.device("cuda"):
                model = FAMILIES[self.family](self.layers)
        finally:
            torch.set_default_dtype(torch.float32)
        if self.adapters == "QLoRA":
            _quantize(model)
        return model.train()

    def adapted(self, model: Any) -> Any:
        if not self.adapters:
            return model
        import peft

        lora = peft.LoraConfig(
            r=_RANK, target_modules="all-linear", lora_dropout=self.dropout
        )
        return peft.get_peft_model(model, lora)

    def draw(self, model: Any, random: torch.Generator, share: float = 1) -> Batch:
        """Words follow Zipf's law, as in text, so that a few of them repeat often."""
        how: Any = {"device": "cuda", "generator": random}
        if not self.tokens:
            labels = torch.arange(self.batch, device="cuda")
            pixels = torch.randn(self.batch, 3, 224, 224, **how)
            return {"pixel_values": pixels, "labels": labels}
        uniform = torch.rand(self.batch, int(self.tokens * share), **how)
        words = model.config.vocab_size
        ids = (words**uniform).long().clamp(max=words) - 1
        return {"input_ids": ids, "labels": ids}


class Way(NamedTuple):
    """With a ``limit`` it is ours, on a script that compiles nothing."""

    compiled: bool = False
    checkpointed: bool = False
    liger: str = ""  # "Liger" for all of its kernels, or "Liger's loss"
    limit: int | str | None = None
    offloads: bool = False  # by save_on_cpu

    def __str__(self) -> str:
        name = "checkpointed" if self.checkpointed else "default"
        parts = [name if self.limit is None else "ours"]
        if self.liger:
            parts[0] += f" with {self.liger}"
        if self.offloads:
            parts.append("offloading")
        return ", ".join([*parts, "compiled" if self.compiled else "eager"])

    def begin(self) -> None:
        """Call it before the model is built, where a script would have its one line."""
        if self.limit is not None:
            torch_overlay.apply(memory_limit=self.limit, compile=self.compiled)

    def prepare(self, model: Any) -> Any:
        """Return what the script calls, or adds adapters to."""
        if self.liger:
            from liger_kernel.transformers import _apply_liger_kernel_to_instance

            has_layers = self.liger == "Liger" and not (
                self.compiled and self.limit is None
            )
            # Layers that the script compiles keep Inductor's kernels.
            layers = dict.fromkeys(["rope", "rms_norm", "swiglu"], has_layers)
            _apply_liger_kernel_to_instance(model, **layers)
        if self.offloads:
            body = model.base_model
            body.forward = functools.partial(_saving_on_the_host, body.forward)
        if self.checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if self.limit is not None or not self.compiled:
            return model
        if not self.checkpointed:
            return torch.compile(model)
        # Without this setting, a checkpoint around a layer breaks the graph.
        setting = "skip_fwd_side_effects_in_bwd_under_checkpoint"
        if hasattr(torch._dynamo.config, setting):
            setattr(torch._dynamo.config, setting, True)
        for layer in model.base_model.layers:
            layer.compile()
        return model


def _saving_on_the_host(forward: Any, *args: Any, **kwargs: Any) -> Any:
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        return forward(*args, **kwargs)


def _quantize(model: Any) -> None:
    from bitsandbytes.nn import Linear4bit

    for parent in list(model.base_model.layers.modules()):
        for name, layer in list(parent.named_children()):
            if type(layer) is nn.Linear:
                sizes = layer.in_features, layer.out_features, False, torch.bfloat16
                packed = Linear4bit(*sizes, quant_type="nf4", device="cuda")
                packed.weight.data = layer.weight.data
                parent.add_module(name, packed.to("cuda"))
    model.is_loaded_in_4bit = True


def _llama(width: int, mlp: int, is_tied: bool, layers: int) -> Any:
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=128_256,
        hidden_size=width,
        intermediate_size=mlp,
        num_hidden_layers=layers,
        num_attention_heads=max(width // 128, 32),
        num_key_value_heads=8,
        tie_word_embeddings=is_tied,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def _experts(layers: int) -> Any:
    """Qwen3's, with 32 experts of which each token takes 4."""
    import transformers

    config = transformers.Qwen3MoeConfig(
        vocab_size=151_936,
        hidden_size=2048,
        moe_intermediate_size=768,
        num_experts=32,
        num_experts_per_tok=4,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=4,
        use_cache=False,
    )
    return transformers.Qwen3MoeForCausalLM(config)


def _gpt2(layers: int) -> Any:
    """It keeps its unaligned vocabulary, its dropout and its cache."""
    import transformers

    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=layers))


def _vit(layers: int) -> Any:
    """ViT-B/16, which has 12 layers."""
    import transformers

    config = transformers.ViTConfig(num_hidden_layers=layers, num_labels=1000)
    return transformers.ViTForImageClassification(config)


FAMILIES: dict[str, Callable[[int], Any]] = {
    "llama": functools.partial(_llama, 2048, 8192, True),  # 3.2 1B, of 16 layers
    "llama-8b": functools.partial(_llama, 4096, 14336, False),  # of 32
    "llama-70b": functools.partial(_llama, 8192, 28672, False),  # of 80
    "experts": _experts,
    "gpt2": _gpt2,
    "vit": _vit,
}

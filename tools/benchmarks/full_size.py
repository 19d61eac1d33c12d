"""Full-size ``transformers`` models with random weights, and the ways to train them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch_overlay
from torch import Tensor


Batch = dict[str, Tensor]
GIB = 2**30


class Machine(NamedTuple):
    device: str
    backend: str = "inductor"
    profile: bool = False

    @property
    def is_gpu(self) -> bool:
        return self.device == "cuda"


class Model(NamedTuple):
    """On the CPU it is built small, and in fp32."""

    family: str
    layers: int
    batch: int
    tokens: int = 0
    autocast: bool = False  # over fp32 weights; otherwise the weights are bf16

    def __str__(self) -> str:
        return f"{self.family}:{self.layers}"

    def build(self, machine: Machine) -> Any:
        torch.manual_seed(0)
        layers = self.layers if machine.is_gpu else min(self.layers, 6)
        with torch.device(machine.device):
            model = _FAMILIES[self.family](layers, 1 if machine.is_gpu else 32)
        is_half = machine.is_gpu and not self.autocast
        return model.to(torch.bfloat16 if is_half else torch.float32).train()

    def draw(self, model: Any, random: torch.Generator, share: float = 1) -> Batch:
        """Words follow Zipf's law, as in text, so that a few of them repeat often."""
        device, on_cpu = random.device, random.device.type == "cpu"
        if not self.tokens:
            size = 4 if on_cpu else self.batch
            pixels = torch.randn(size, 3, 224, 224, device=device, generator=random)
            return {"pixel_values": pixels, "labels": torch.arange(size, device=device)}
        length = int(self.tokens * share) // (8 if on_cpu else 1)
        size = 4 if on_cpu else self.batch
        uniform = torch.rand(size, length, device=device, generator=random)
        words = model.config.vocab_size
        tokens = (words**uniform).long().clamp(max=words) - 1
        return {"input_ids": tokens, "labels": tokens}


class Way(NamedTuple):
    """With a ``limit`` it is ours, on a script that compiles nothing."""

    compiled: bool = False
    checkpointed: bool = False
    liger: bool = False
    limit: int | str | None = None

    def __str__(self) -> str:
        if self.limit is not None:
            return "ours"
        name = "checkpointed" if self.checkpointed else "default"
        mode = "compiled" if self.compiled else "eager"
        return f"{name}{' with Liger' * self.liger}, {mode}"

    def begin(self, machine: Machine) -> None:
        """Call it before the model is built, where a script would have its one line."""
        if self.limit is not None:
            options: dict[str, Any] = {"compile": machine.backend}
            torch_overlay.apply(memory_limit=self.limit, **options)

    def prepare(self, model: Any, machine: Machine) -> Any:
        """Return what the script calls."""
        if self.liger:
            from liger_kernel.transformers import _apply_liger_kernel_to_instance

            # Compiled layers keep Inductor's kernels, and only the loss is Liger's.
            layers = dict.fromkeys(["rope", "rms_norm", "swiglu"], not self.compiled)
            _apply_liger_kernel_to_instance(model, **layers)
        if self.checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if not self.compiled:
            return model
        if not self.checkpointed:
            return torch.compile(model, backend=machine.backend)
        # Without this setting, a checkpoint around a layer breaks the graph.
        setting = "skip_fwd_side_effects_in_bwd_under_checkpoint"
        if hasattr(torch._dynamo.config, setting):
            setattr(torch._dynamo.config, setting, True)
        for layer in model.base_model.layers:
            layer.compile(backend=machine.backend)
        return model


def _llama(layers: int, divisor: int) -> Any:
    """Llama 3.2 1B, which has 16 layers."""
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=128_256 // divisor,
        hidden_size=2048 // divisor,
        intermediate_size=8192 // divisor,
        num_hidden_layers=layers,
        num_attention_heads=max(32 // divisor, 4),
        num_key_value_heads=max(8 // divisor, 1),
        tie_word_embeddings=True,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def _gpt2(layers: int, divisor: int) -> Any:
    """It keeps its unaligned vocabulary, its dropout and its cache."""
    import transformers

    config = transformers.GPT2Config(
        n_layer=layers,
        n_embd=768 // divisor,
        n_head=max(12 // divisor, 1),
        vocab_size=50_257 // divisor | 1,
    )
    return transformers.GPT2LMHeadModel(config)


def _vit(layers: int, divisor: int) -> Any:
    """ViT-B/16, which has 12 layers."""
    import transformers

    config = transformers.ViTConfig(
        num_hidden_layers=layers,
        hidden_size=768 // divisor,
        intermediate_size=3072 // divisor,
        num_attention_heads=max(12 // divisor, 1),
        num_labels=1000,
    )
    return transformers.ViTForImageClassification(config)


_FAMILIES: dict[str, Callable[[int, int], Any]] = {
    "llama": _llama,
    "gpt2": _gpt2,
    "vit": _vit,
}

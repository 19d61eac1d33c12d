"""Small ``transformers`` models with random weights, for tests and benchmarks."""

from typing import Any

import transformers

import torch
from torch import nn, Tensor


ARCHITECTURES = ["gpt2", "bert", "llama", "t5", "vit", "resnet", "large"]
# These have the vocabularies of SmolLM2 and of GPT-2.
REAL_VOCABULARIES = {"smollm2": ("llama", 49_152), "gpt2lm": ("gpt2", 50_257)}


class Loss(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return self.model(inputs, labels=labels).loss


def build(
    architecture: str, layers: int, dropout: float = 0.0, batch: int = 8
) -> tuple[Loss, tuple[Tensor, Tensor]]:
    """Return a model in training mode that gives a loss, and a batch for it."""
    torch.manual_seed(0)
    kind, vocabulary = REAL_VOCABULARIES.get(architecture, (architecture, 128))
    model = _model(kind, layers, dropout, vocabulary).train()
    # Left unset, GPT-2 logs a warning, which breaks the graph.
    model.loss_type = model.loss_type or "ForCausalLM"
    if architecture == "large":
        tokens = torch.randint(1, 32_000, (4, 2048))
        return Loss(model.to(torch.bfloat16)), (tokens, tokens.clone())
    if architecture in ("vit", "resnet"):
        return Loss(model), (torch.randn(batch, 3, 64, 64), torch.randint(10, (batch,)))
    if architecture in REAL_VOCABULARIES:
        batch = 2
    tokens, labels = torch.randint(1, vocabulary, (2, batch, 64))
    return Loss(model), (tokens.clone(), labels.clone())


def _model(architecture: str, layers: int, dropout: float, vocabulary: int) -> Any:
    t = transformers
    text = {
        "vocab_size": vocabulary,
        "use_cache": False,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 256,
        "num_attention_heads": 2,
        "num_hidden_layers": layers,
    }
    dropouts = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    if architecture == "gpt2":
        drops = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
        shape = {"n_embd": 64, "n_head": 2, "n_layer": layers, "n_positions": 64}
        return t.GPT2LMHeadModel(t.GPT2Config(**shape, **drops, **text))
    if architecture == "bert":
        return t.BertForMaskedLM(t.BertConfig(**sizes, **dropouts, **text))
    if architecture == "llama":
        return t.LlamaForCausalLM(t.LlamaConfig(num_key_value_heads=1, **sizes, **text))
    if architecture == "large":  # a Llama of 1.1 billion parameters at 22 layers
        sizes |= {
            "hidden_size": 2048,
            "intermediate_size": 5632,
            "num_attention_heads": 32,
        }
        text["vocab_size"] = 32_000
        return t.LlamaForCausalLM(t.LlamaConfig(num_key_value_heads=4, **sizes, **text))
    if architecture == "t5":
        shape = {"d_model": 64, "d_kv": 32, "d_ff": 256, "num_heads": 2}
        shape |= {"num_layers": layers, "decoder_start_token_id": 0}
        config = t.T5Config(dropout_rate=dropout, **shape, **text)
        return t.T5ForConditionalGeneration(config)
    if architecture == "vit":
        image = {"image_size": 64, "patch_size": 8, "num_labels": 10}
        return t.ViTForImageClassification(t.ViTConfig(**image, **sizes, **dropouts))
    if architecture == "resnet":
        stages = {"hidden_sizes": [64, 128, 256], "depths": [max(layers // 3, 1)] * 3}
        config = t.ResNetConfig(embedding_size=16, num_labels=10, **stages)
        return t.ResNetForImageClassification(config)
    raise ValueError(
        f"unknown architecture {architecture!r}: choose from "
        f"{[*ARCHITECTURES, *REAL_VOCABULARIES]}"
    )

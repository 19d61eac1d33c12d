"""A Llama with random weights, a tokenizer and some text. Nothing is downloaded."""

import random

import tokenizers
import transformers


BATCH, LONGEST = 8, 128  # the batch is the Trainer's default


def model(words, width=32):
    transformers.set_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=8,
        num_attention_heads=2,
        num_key_value_heads=1,
    )
    return transformers.LlamaForCausalLM(config)


def variant(name, words, width, folder, device):
    dense = model(words, width)
    if name == "experts":
        sizes = {
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": width,
        }
        shared = (
            "hidden_size",
            "vocab_size",
            "num_hidden_layers",
            "num_attention_heads",
        )
        sizes |= {each: getattr(dense.config, each) for each in shared}
        config = transformers.Qwen3MoeConfig(num_key_value_heads=1, **sizes)
        return transformers.Qwen3MoeForCausalLM(config)
    if name == "4-bit":
        dense.save_pretrained(folder / "dense")
        in_4_bits = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype="bfloat16",
        )
        return transformers.AutoModelForCausalLM.from_pretrained(
            folder / "dense",
            quantization_config=in_4_bits,
            device_map=device,
            use_kernels=False,  # they would come from the hub
        )
    return dense


def tokenizer(words):
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    names = [*special.values(), *(f"w{index}" for index in range(3, words))]
    vocabulary = {name: index for index, name in enumerate(names)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)


def texts(words, count, shortest=8):
    """Their lengths differ, so each batch is padded to another."""
    draws = random.Random(0)
    lengths = [LONGEST, *(draws.randint(shortest, LONGEST) for _ in range(count - 1))]
    return [
        " ".join(f"w{draws.randrange(3, words)}" for _ in range(length))
        for length in lengths
    ]

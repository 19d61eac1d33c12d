"""What TRL's defaults do in and around a ``transformers`` layer, under ``compile``."""

import threading

import pytest
from support import needs_transformers
from uses import assert_as_on_stock, blocks_of

import torch
import torch.nn.functional as F


pytestmark = [needs_transformers, pytest.mark.filterwarnings("ignore")]
COMPILED = {"compile": "aot_eager"}
SIZES = {
    "vocab_size": 64,
    "hidden_size": 16,
    "num_attention_heads": 2,
    "use_cache": False,
}
SIZES |= {"num_key_value_heads": 2, "num_hidden_layers": 3, "intermediate_size": 32}


def steps(model, batches):
    found = []
    for given in batches:
        model.zero_grad()
        tokens = torch.randint(64, (1, 12))
        output = model(input_ids=tokens, labels=tokens, **given)
        output.loss.backward()
        found += [output.get("router_logits", ()), [p.grad for p in model.parameters()]]
    return found


def experts(checkpoints):
    import transformers as hf

    own = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    model = hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(**own, **SIZES)).train()
    if checkpoints:
        model.gradient_checkpointing_enable()
    return model


@pytest.mark.parametrize("checkpoints", [False, True])
def test_layers_whose_router_logits_are_collected_share_a_compile(checkpoints):
    script = lambda: steps(experts(checkpoints), [{"output_router_logits": True}] * 3)  # noqa: E731
    status = assert_as_on_stock(script, COMPILED)
    assert blocks_of(status)[0].is_compiled and len(status.graphs) == 1


def test_a_hook_of_the_scripts_own_beside_them_keeps_the_layer_eager():
    def script():
        model, seen = experts(False), []
        router = model.model.layers[0].mlp.gate
        router.register_forward_hook(
            lambda *_: seen.append(torch.compiler.is_compiling())
        )
        return steps(model, [{"output_router_logits": True}] * 3), seen

    assert "have hooks" in blocks_of(assert_as_on_stock(script, COMPILED))[0].reason


@pytest.fixture
def with_flash_attention(monkeypatch):
    """``transformers``' own wrapper, around kernels that PyTorch stands in for."""
    import transformers as hf
    from transformers import modeling_flash_attention_utils as flash

    def whole(q, k, v, **_):
        heads = (each.transpose(1, 2) for each in (q, k, v))
        return F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2)

    def packed(q, k, v, cu_seqlens_q, **_):
        parts = zip(
            *(e[None].split(cu_seqlens_q.diff().tolist(), 1) for e in (q, k, v))
        )
        return torch.cat([whole(*each) for each in parts], 1)[0]

    def no_options(**_):
        return {}

    def load(*_):
        return (whole, packed, None, None, None), (no_options, no_options)

    monkeypatch.setattr(flash, "lazy_import_flash_attention", load)

    def build():
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES)).train()
        model.config._attn_implementation_internal = "flash_attention_2"
        return model

    return build


@pytest.mark.parametrize("ends_packed", [False, True])
def test_a_batch_of_one_is_compiled_unless_it_is_packed(
    with_flash_attention, ends_packed
):
    packed = {"position_ids": torch.arange(12)[None] % 6}
    batches = [{}, {}, packed, packed if ends_packed else {}]
    status = assert_as_on_stock(
        lambda: steps(with_flash_attention(), batches), COMPILED
    )
    assert status.graphs and blocks_of(status)[0].is_compiled != ends_packed, str(
        status
    )


def test_loras_dropout_is_compiled_beside_the_hubs_thread(monkeypatch):
    peft = pytest.importorskip("peft")
    import transformers as hf

    def report():
        done.wait()

    def script():
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES))
        model = peft.get_peft_model(model, peft.LoraConfig(lora_dropout=0.1)).train()
        model.gradient_checkpointing_enable()
        return steps(model, [{}] * 3)

    done, report.__module__ = threading.Event(), "huggingface_hub.utils._telemetry"
    (thread := threading.Thread(target=report)).start()
    monkeypatch.setattr(threading, "enumerate", lambda: [thread])
    try:
        assert blocks_of(assert_as_on_stock(script, COMPILED))[0].is_compiled
    finally:
        done.set()

"""Loading a model never needs all of it on the card."""

import os

import pytest
from larger import (
    beside_stock,
    limit_with,
    MIB,
    needs_the_swap,
    rests,
    strictly,  # noqa: F401
    train,
    values_of,
)

import torch
import torch_overlay
from torch import nn
from torch_overlay._patching import loading


pytestmark = [
    needs_the_swap,
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:torch_overlay"),
]
transformers = pytest.importorskip("transformers")
ROOM = 8 * MIB


@pytest.fixture(autouse=True)
def one_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)


def config():
    """It takes 24 MiB."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 2}
    return transformers.LlamaConfig(vocab_size=512, num_hidden_layers=9, **sizes)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("llama")
    transformers.LlamaForCausalLM(config()).save_pretrained(path)
    return path


def pretrained(folder, **options):
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(folder, use_kernels=False, **options)  # kernels need the hub


def on_the_device(_):
    with torch.device("cuda"):
        return transformers.LlamaForCausalLM(config())


def from_nothing(_):
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(24)))
    for each in model.to_empty(device="cuda"):
        each.reset_parameters()
    return model


WAYS = {
    "to": lambda folder: pretrained(folder).to("cuda"),
    "built there": on_the_device,
    "to_empty": from_nothing,
    "auto": lambda folder: pretrained(folder, device_map="auto"),
    "cuda": lambda folder: pretrained(folder, device_map="cuda"),
    "a map": lambda folder: pretrained(folder, device_map={"": 0}),
    "cast": lambda folder: pretrained(folder, device_map=0, dtype=torch.half).float(),
}


def assert_loads(load, room=ROOM, after=values_of):
    resting = []

    def script():
        model = load()
        resting[:] = [rests(each) for each in model.parameters() if each.is_cuda]
        return after(model), len(resting)

    run = beside_stock(script, room)
    assert any(resting) and run.peak <= run.limit + 2 * MIB


@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_load(folder, way):
    assert_loads(lambda: WAYS[way](folder))
    assert loading._LOADS_IN_TURN not in os.environ


def test_a_model_that_fits_is_loaded_as_on_stock(folder, monkeypatch):
    warm_ups, stock = [], transformers.modeling_utils.caching_allocator_warmup

    def warm_up(model, *others):
        warm_ups.append(stock(model, *others))

    monkeypatch.setattr(
        transformers.modeling_utils, "caching_allocator_warmup", warm_up
    )
    with torch_overlay.applied(memory_limit=limit_with(32 * MIB)):
        model = pretrained(folder, device_map="auto")
    assert warm_ups and not any(map(rests, model.parameters()))
    assert transformers.modeling_utils.caching_allocator_warmup is warm_up


def test_a_model_that_the_host_cannot_hold_either_is_refused_first(folder, monkeypatch):
    limit = limit_with(ROOM)
    monkeypatch.setattr(loading, "host_spare", lambda: MIB)
    monkeypatch.setattr("torch_overlay._weights.residency.card_bytes", lambda _: limit)
    torch_overlay.apply(memory_limit=limit)
    said = r"takes 23\.5\d MiB.* room for 8\.00 MiB, and the host for 1\.00 MiB"
    with pytest.raises(torch.OutOfMemoryError, match=said):
        pretrained(folder, device_map="cuda")


def with_lora(model):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=2, target_modules="all-linear")
    )
    tokens = torch.randint(512, (1, 8)).cuda()
    train(model, 2, loss=lambda m: m(input_ids=tokens, labels=tokens).loss)
    return model.eval().generate(tokens, max_new_tokens=2), values_of(model)


@pytest.mark.parametrize("is_saved", [False, True], ids=["as it loads", "saved"])
def test_four_bits_rest_with_their_scales(
    folder, tmp_path, is_saved, monkeypatch, emulated
):
    pytest.importorskip("bitsandbytes")
    for each in ("residency", "roster", "weights"):
        monkeypatch.setattr(f"torch_overlay._weights.{each}.LEAST_BYTES", 2**12)
    bits = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True)}
    if is_saved:
        pretrained(folder, device_map=0, **bits).save_pretrained(tmp_path)
        folder, bits = tmp_path, {}
    scales, traffic = [], []

    def after(model):
        states = (getattr(each, "quant_state", None) for each in model.parameters())
        scales[:] = [rests(each.absmax) for each in states if each]
        before = emulated.counts()
        found = with_lora(model)
        traffic[:] = [emulated.counts() - before]
        return found

    assert_loads(lambda: pretrained(folder, device_map="auto", **bits), 3 * MIB, after)
    assert any(scales) and traffic[0].to_host < traffic[0].to_device / 2


def test_it_is_saved_as_on_stock(folder, tmp_path):
    def saved(model):
        model.save_pretrained(tmp_path)
        return values_of(pretrained(tmp_path))

    assert_loads(lambda: WAYS["auto"](folder), after=saved)


@pytest.mark.parametrize("device_map", [None, "cuda", "auto"])
def test_diffusers(tmp_path, device_map):
    kind = pytest.importorskip("diffusers").FluxTransformer2DModel
    sizes = {"joint_attention_dim": 32, "pooled_projection_dim": 32}
    kind(
        num_layers=2, num_single_layers=3, num_attention_heads=2, **sizes
    ).save_pretrained(tmp_path)
    assert_loads(
        lambda: kind.from_pretrained(tmp_path, device_map=device_map).to("cuda")
    )


def test_a_weight_can_still_be_swapped():
    torch_overlay.apply(memory_limit=limit_with(ROOM))
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model = from_nothing(None).half().float()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert any(map(rests, model.parameters()))

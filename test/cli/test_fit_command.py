import json
import re
import sys

import pytest
from support import needs_transformers

import torch
import torch_overlay
from torch_overlay._cli import from_config
from torch_overlay._cli.main import main


pytestmark = needs_transformers

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_attention_heads": 4,
    "num_hidden_layers": 4,
    "max_position_embeddings": 512,
    "vocab_size": 4096,
    "torch_dtype": "bfloat16",
}


@pytest.fixture
def fit(tmp_path, monkeypatch, capsys):
    """Returns the exit status or message, and what was printed."""

    def run(*words, config=CONFIG, encoding="utf-8", path=tmp_path):
        text = config if isinstance(config, str) else json.dumps(config)
        (tmp_path / "config.json").write_text(text, encoding)
        monkeypatch.setattr(sys, "argv", ["", "fit", str(path), *map(str, words)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, capsys.readouterr().out

    return run


def test_it_prints_a_table_and_the_line_to_paste(fit, tmp_path):
    pytest.importorskip("matplotlib")
    flags = "--lora", 8, "--accumulate", 4, "--ranks", 2, "--plot", tmp_path / "a.png"
    status, printed = fit("1 GiB", *flags)
    assert status == 0 and (tmp_path / "a.png").exists()
    assert "LlamaForCausalLM in bfloat16 with LoRA of rank 8" in printed
    assert "4 batches to a step, one of 2 ranks" in printed
    assert re.search(r"step on an H100\nno recomputation .* \d+\.\d\d s\n", printed)
    assert "batch x 512" in printed and "allows 512 positions" in printed
    assert printed.endswith('apply(compile=True, memory_limit="auto")\n')


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_weights_that_do_not_fit_are_told_by_how_much(fit, encoding, tmp_path):
    status, printed = fit("10MiB", encoding=encoding, path=tmp_path / "config.json")
    weights = 2 * (2 * 4096 * 256 + 4 * (4 * 256**2 + 3 * 256 * 1024 + 512) + 256)
    assert status == 1 and "The weights alone do not fit" in printed
    assert f"{weights / 2**20 - 10:.2f} MiB over the device" in printed


def test_the_type_can_be_chosen(fit):
    assert "Weights take 24.01 MiB" in fit("10MiB", "--dtype", "FP32")[1]


@pytest.mark.parametrize(
    "words, quantization, bits",
    [
        (["--bits", 4], None, 4.127),  # as in the QLoRA paper
        (["--bits", 8], None, 8),
        ([], {"quant_method": "bitsandbytes", "load_in_4bit": True}, 4.5),
        ([], {"quant_method": "awq", "bits": 4, "group_size": 128}, 4.156),
    ],
)
def test_quantized_weights_take_their_bits(fit, words, quantization, bits):
    config = CONFIG | {"quantization_config": quantization} if quantization else CONFIG
    printed = fit("1MiB", "--lora", 1, *words, config=config)[1]
    packed, adapters = 4 * (4 * 256**2 + 3 * 256 * 1024), 4 * (8 * 256 + 3 * 1280)
    weights = packed * bits / 8 + 2 * (2 * 4096 * 256 + 9 * 256) + 4 * adapters
    assert f"Weights take {weights / 2**20:.2f} MiB" in printed


def test_the_trainers_optimizers_are_known(fit):
    def state(name):
        printed = fit("1MiB", "--optimizer", name)[1]
        return float(re.search(r"state (\S+) MiB", printed)[1])

    assert state("paged_adamw_32bit") == pytest.approx(2 * state("adamw_torch"), 0.01)
    assert state(" Paged_AdamW_8bit") == pytest.approx(state("lion_32bit") / 2, 0.03)


def test_a_hub_id_fetches_only_the_config(fit, monkeypatch, tmp_path):
    asked = []

    def cached_file(*names):
        return asked.append(names) or str(tmp_path / "config.json")

    monkeypatch.setattr("transformers.utils.cached_file", cached_file)
    assert "Weights take" in fit("1MiB", path="some-org/Llama-0.1B")[1]
    assert asked == [("some-org/Llama-0.1B", "config.json")]


@pytest.mark.parametrize(
    "words, config, cause",
    [
        (["1GiB"], "hidden_size: 64", "cannot be read as JSON"),
        (["1GiB"], [CONFIG], "it has no model_type"),
        (["1GiB"], {"peft_type": "LORA"}, "it has no model_type"),
        (["1GiB"], {"model_type": "nobodys"}, "'nobodys', which transformers"),
        (["1GiB"], CONFIG | {"hidden_size": "wide"}, "transformers (refuses|cannot)"),
        (["1GiB"], {"model_type": "encodec"}, "no encodec model with a loss"),
        (["1GiB", "--length", 8], {"model_type": "vit"}, "have no --length"),
        (["80"], CONFIG, "has no unit: write 80GiB"),
        (["80Gb"], CONFIG, "could mean bits"),
        (["1GiB", "--batch", "two"], CONFIG, "--batch must be a whole number"),
        (["1GiB", "--dtype", "int4"], CONFIG, "--dtype must be one of"),
        (["1GiB", "--optimizer", "lomo"], CONFIG, "optimizer must be"),
        (["1GiB", "--bits", 4], CONFIG, "cannot be trained: pass --lora"),
        (["1GiB", "--bits", 3], CONFIG, "--bits must be one of"),
        (["1GiB", "--lora-dropout", 0.1], CONFIG, "needs --lora RANK"),
        (["1GiB", "--lora", 8, "--lora-dropout", 5], CONFIG, "and under 1, got 5"),
        (["1GiB", "--host", 256], CONFIG, "--host '256' has no unit"),
        (["1GiB", "--images", 1], CONFIG, "has no images"),
        (["1GiB"], CONFIG | {"quantization_config": {"quant_method": "fp8"}}, "fp8"),
    ],
)
def test_bad_input_gets_one_line(fit, words, config, cause):
    message, _ = fit(*words, config=config)
    assert re.search(cause, message) and "\n" not in message


def test_a_missing_file_or_package_is_named(fit, monkeypatch):
    assert "no/config.json has no config" in fit("1GiB", path="no/config.json")[0]
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install transformers" in fit("1GiB")[0]


@pytest.mark.slow
@pytest.mark.parametrize("dropout", [0, 0.05])
def test_its_lora_takes_what_pefts_does(dropout, tmp_path):
    peft = pytest.importorskip("peft")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    config = from_config.read_config(tmp_path)
    own, theirs = (from_config.build(config, torch.bfloat16) for _ in range(2))
    from_config.add_lora(own, 8, dropout)
    how = peft.LoraConfig(r=8, target_modules="all-linear", lora_dropout=dropout)
    peft.get_peft_model(theirs, how)
    found = [
        torch_overlay.Target().what_fits(each, "1GiB", batch=8, length=512).ways
        for each in (own, theirs)
    ]
    peaks = [[way.peak for way in each.values()] for each in found]
    assert peaks[0] == pytest.approx(peaks[1], rel=0.02)


def test_it_says_that_stacked_experts_stay_unquantized(fit):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 512}
    config = CONFIG | experts | {"architectures": [], "model_type": "qwen3_moe"}
    _, printed = fit("2MiB", "--lora", 8, "--bits", 4, config=config)
    assert "Its experts stay unquantized, as under bitsandbytes: 12.00 MiB." in printed


def test_mxfp4_is_counted_as_it_is_trained(fit):
    config = CONFIG | {"quantization_config": {"quant_method": "mxfp4"}}
    _, printed = fit("2MiB", config=config)
    assert "counted unquantized" in printed and "Weights take 12.00 MiB" in printed

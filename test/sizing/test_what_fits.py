import functools
import json
import math
import re
from itertools import product
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies as st
from support import HELPERS_PATH, needs_transformers, on_two_ranks, python, slow

import torch
import torch.nn.functional as F
import torch_overlay
from torch import nn
from torch_overlay._options import parse_bytes
from torch_overlay._report.text import typed_size
from torch_overlay._sizing.explain.frontier import TracedWeight
from torch_overlay._sizing.explain.optimizers import optimizer_bytes
from torch_overlay._sizing.largest import largest, rounded_down
from torch_overlay._sizing.resting import resting_of


TRAIN = Path(__file__).with_name("train_what_fits.py")
CPU, GIB = torch_overlay.Target("cpu", "aot_eager"), 2**30
FUSED = functools.partial(torch.optim.AdamW, fused=True)
PLAIN, CHECKPOINTS, OURS = "no recomputation", "checkpointing", "compile=True"
TILED, EAGER = "checkpointing, tiled loss", "memory_limit"


def assert_fit_and_no_more(found):
    shares = [pair for ways in found.values() for pair in ways.values()]
    assert shares and all(named <= 1 < larger for named, larger in shares), found


@needs_transformers
@pytest.mark.slow
def test_what_is_named_trains_and_15_percent_more_does_not(counter, tmp_path):
    arguments = "aot_eager batch llama gpt2 vit"
    variables = {"PYTHONPATH": HELPERS_PATH, **counter}
    result = python(TRAIN, tmp_path, *arguments.split(), seconds=1800, **variables)
    assert result.returncode == 0, result.stderr[-3000:]
    assert_fit_and_no_more(json.loads((tmp_path / "0.json").read_text()))


@needs_transformers
@pytest.mark.slow
@pytest.mark.parametrize(
    "name, line",
    [
        *product(["llava", "experts_in_a_loop"], [EAGER]),
        *product(["qlora"], [OURS]),
    ],
)
def test_it_holds_for_both_lines_with_spans(name, line, counter, tmp_path):
    if name == "qlora":
        pytest.importorskip("bitsandbytes")
    # Without spans, a limit that is out of reach stands for the lowest peak. That would
    # give a compiled model an eager first step.
    ways = f"{EAGER};{EAGER}, spans" if line == EAGER else f"{OURS}, spans"
    variables = {"PYTHONPATH": HELPERS_PATH, "WAYS": ways, **counter}
    result = python(TRAIN, tmp_path, "aot_eager", "batch", name, **variables)
    assert result.returncode == 0, result.stderr[-3000:]
    assert_fit_and_no_more(json.loads((tmp_path / "0.json").read_text()))


@needs_transformers
@pytest.mark.slow
def test_it_holds_for_two_ranks_of_fsdp(counter, tmp_path):
    arguments = TRAIN, tmp_path, "aot_eager", "batch", "wide_llama"
    for found in on_two_ranks(tmp_path, *arguments, seconds=1800, **counter):
        assert_fit_and_no_more(found)


def llama(layers, **sizes):
    import transformers as hf

    sizes = sizes or {"hidden_size": 2048, "intermediate_size": 8192}
    config = hf.LlamaConfig(
        **{"vocab_size": 128256, "num_attention_heads": 32, **sizes},
        num_hidden_layers=layers,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    with torch.device("meta"):
        return hf.LlamaForCausalLM(config).bfloat16()


def on_a_gpu(name):
    import transformers as hf

    if name.startswith("llama"):
        return torch_overlay.Target().what_fits(
            llama(int(name[5:])), "80GiB", FUSED, batch=4
        )
    target = torch_overlay.Target(autocast="bf16")
    with torch.device("meta"):
        gpt2 = hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=4))
        vit = hf.ViTConfig(num_hidden_layers=6, num_labels=1000)
        vit = hf.ViTForImageClassification(vit)
    if name == "gpt2":
        return target.what_fits(gpt2, "80GiB", FUSED, batch=16, length=1024)

    def loss(batch, _):
        labels = torch.zeros(batch, dtype=torch.long)
        return vit(torch.zeros(batch, 3, 224, 224), labels=labels).loss

    return target.what_fits(vit, "80GiB", FUSED, batch=128, length=None, loss=loss)


@needs_transformers
@pytest.mark.parametrize(
    "name, measured",
    [
        ("llama4", {TILED: 4.49, OURS: 4.38}),
        ("vit", {PLAIN: 5.49, CHECKPOINTS: 1.96, OURS: 1.89}),
        slow("gpt2", {PLAIN: 14.46, CHECKPOINTS: 10.37}),
        slow("llama16", {PLAIN: 32.10, TILED: 9.93, OURS: 9.93}),
    ],
)
def test_peaks_are_within_10_percent_of_a_gpus(name, measured):
    """The figures are in GiB, from an H100 and an H200. Liger tiled the loss."""
    ways = on_a_gpu(name).ways
    estimated = {way: ways[way].peak / GIB for way in measured}
    assert estimated == pytest.approx(measured, rel=0.1)


class Block(nn.Module):
    calls = 0

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 128), nn.Linear(128, 32)

    def forward(self, x):
        if not torch.compiler.is_compiling():
            Block.calls += 1
        return x + self.down(F.gelu(self.up(x)))


class Model(nn.Module):
    def __init__(self, layers=3, block=Block):
        super().__init__()
        self.embed, self.head = nn.Embedding(1024, 32), nn.Linear(32, 1024)
        self.blocks = nn.Sequential(*(block() for _ in range(layers)))

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


def ask(model=None, size="16MiB", read=lambda logits: logits, **options):
    model = model or Model()

    def loss(batch, length):
        tokens = torch.zeros(batch, length, dtype=torch.long)
        return F.cross_entropy(read(model(tokens)).flatten(0, 1), tokens.flatten())

    return CPU.what_fits(model, size, **{"length": 64, "loss": loss, **options})


@pytest.fixture(scope="module")
def fits():
    return ask()


def test_it_ends_with_the_line_to_paste_and_can_be_drawn(fits, tmp_path):
    line = 'torch_overlay.apply(compile=True, memory_limit="14.2MiB")'
    assert str(fits).splitlines()[-1] == line
    exec(line)
    assert torch_overlay.status().options["memory_limit"] == fits.limit
    names = PLAIN, CHECKPOINTS, TILED, EAGER, f"{EAGER}, spans", OURS, f"{OURS}, spans"
    assert tuple(fits.ways) == (*names, f"{EAGER}, tiles")
    batches = [way.batch for way in fits.ways.values()]
    assert batches == sorted(batches) and f"{batches[-1]:,}" in str(fits)
    plain, checkpoints = fits.ways[PLAIN], fits.ways[CHECKPOINTS]
    assert plain.batch_time == 1 < checkpoints.batch_time < 1.5
    assert plain.length_time == 1 < checkpoints.length_time < 1.5
    pytest.importorskip("matplotlib")
    (axes,) = fits.plot(tmp_path / "fits.png").axes
    ends = [line.get_xdata()[-1] for line in axes.lines[::2]]
    assert ends == batches and (tmp_path / "fits.png").stat().st_size


def test_spans_and_the_host_take_a_deep_model_further(capsys):
    little, much = (ask(Model(40), host=each) for each in ("1MiB", "1GiB"))
    kept, spans, offloading = (
        much.ways[OURS + each].length for each in ("", ", spans", ", offloading")
    )
    assert 2 * kept < spans < offloading
    assert little.ways[f"{OURS}, offloading"].length == spans
    assert "of the host's 1.00 GiB" in str(much)
    assert "fit: the largest length for" in capsys.readouterr().err


def on_a_small_gpu(host, is_frozen=False):
    """Its weights take 20 MiB."""
    model = Model(600)
    for each in model.parameters():
        each.requires_grad_(not is_frozen or each.dim() == 1)

    def loss(batch, length):
        tokens = torch.zeros(batch, length, dtype=torch.long)
        return F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())

    target = torch_overlay.Target("cuda", "aot_eager")
    return target.what_fits(model, "12MiB", length=16, loss=loss, host=host)


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.slow
def test_a_model_that_is_larger_than_the_card_fits_with_a_host(is_frozen):
    fits = on_a_small_gpu("1GiB", is_frozen)
    ((name, way),) = fits.ways.items()
    assert name == "memory_limit, on the host" and way.batch and way.batch_time > 1
    kind = "frozen weights" if is_frozen else "optimizer state"
    assert re.search(
        rf"on the host: .* of {kind}.* hidden from [\d,]+ tokens", str(fits)
    )
    assert "compile=True" not in str(fits)


@pytest.mark.parametrize(
    "host, said",
    [(None, "With --host, it may rest"), ("8MiB", "host can spare, it is")],
)
def test_without_enough_of_a_host_it_does_not(host, said):
    assert not (fits := on_a_small_gpu(host)) and said in str(fits)


def test_a_gpus_dropout_saves_a_byte_for_each_element():
    class Dropping(Block):
        def forward(self, x):
            return super().forward(F.dropout(x, 0.1))

    def peak(block):
        model = Model(8, block)

        def loss(batch, _):
            return model.blocks(torch.ones(batch, 32, requires_grad=True)).sum()

        target = torch_overlay.Target(backend="aot_eager")
        fits = target.what_fits(model, "1GiB", batch=2**14, length=None, loss=loss)
        return fits.ways[PLAIN].peak

    # A stand-in for a block holds its input, which this one no longer saves.
    masks = (peak(Dropping) - peak(Block)) / (8 * 2**14 * 32) - 4
    assert masks == pytest.approx(1, abs=0.3)


def test_depth_adds_no_runs_of_a_block():
    def runs_for_each_size(layers):
        Block.calls, sizes = 0, []
        ask(Model(layers), "1GiB", lambda logits: sizes.append(0) or logits)
        return Block.calls / len(sizes)

    assert runs_for_each_size(40) <= 1


def test_the_model_and_the_random_state_are_left_as_they_were():
    model = Model().eval()
    before = [dict(vars(each)) for each in model.modules()]
    weights, random = list(model.parameters()), torch.get_rng_state()
    ask(model, read=lambda logits: logits + torch.rand(()))
    assert [vars(each) for each in model.modules()] == before
    assert all(a is b and a.grad is None for a, b in zip(weights, model.parameters()))
    assert torch.equal(torch.get_rng_state(), random)
    assert not torch_overlay.status().active


@needs_transformers
def test_the_models_own_mode_and_checkpointing_do_not_change_the_answer():
    import transformers as hf

    def ways(prepare):
        config = hf.GPT2Config(vocab_size=256, n_embd=32, n_layer=2, n_head=2)
        prepare(model := hf.GPT2LMHeadModel(config))

        def loss(batch, _):
            tokens = torch.ones(batch, 16, dtype=torch.long)
            return model(tokens, labels=tokens, use_cache=False).loss

        return CPU.what_fits(model, "8MiB", length=None, loss=loss).ways

    expected = ways(lambda model: None)
    assert ways(lambda model: model.eval()) == expected
    assert ways(lambda model: model.gradient_checkpointing_enable()) == expected


def test_a_meta_model_gives_the_same_answer_under_the_overlay(fits):
    torch_overlay.apply(compile="aot_eager")
    with torch.device("meta"):
        model = Model()
    assert ask(model).ways == fits.ways


def test_accumulation_frozen_weights_and_ranks_are_counted():
    def batch(frozen=False, **options):
        model = Model(40)
        model.blocks.requires_grad_(not frozen)
        return ask(model, "9MiB", length=16, **options).ways[OURS].batch

    usual = batch()
    assert 0 < batch(accumulate=4) < usual < min(batch(frozen=True), batch(ranks=8))


def test_logits_that_are_read_are_counted(fits):
    read = ask(read=lambda logits: logits.cumsum(1))
    assert "The loss is not tiled, since aten::cumsum" in str(read)
    assert read.ways[OURS].batch <= fits.ways[CHECKPOINTS].batch


class Breaking(Block):
    def forward(self, x):
        torch._dynamo.graph_break()
        return super().forward(x)


class Hooked(Block):
    def __init__(self):
        super().__init__()
        self.up.register_forward_hook(lambda *_: None)


class Normalizing(Block):
    def forward(self, x):
        return super().forward(F.instance_norm(x))


@pytest.mark.parametrize("block", [Breaking, Hooked, Normalizing])
def test_a_block_that_training_leaves_eager_is_replayed(block):
    fits = ask(Model(block=block))
    assert f"compile=True leaves {block.__name__} eager" in str(fits)
    assert fits.ways[OURS].batch == fits.ways[EAGER].batch


@needs_transformers
def test_a_cache_in_training_is_counted():
    model = llama(8, hidden_size=256, intermediate_size=512, vocab_size=1024)

    def batch(use_cache):
        def loss(batch, length):
            tokens = torch.ones(batch, length, dtype=torch.long)
            return model(tokens, labels=tokens, use_cache=use_cache).loss

        ways = CPU.what_fits(model, "256MiB", length=64, loss=loss).ways
        return ways[CHECKPOINTS].batch, ways[OURS].batch

    (checkpointed, ours), cached = batch(False), batch(True)
    assert cached[0] == checkpointed and cached[1] < 0.95 * ours


def test_a_length_that_the_model_refuses_ends_the_search():
    def read(logits):
        if logits.shape[1] > 100:
            raise ValueError("too long")
        return logits

    fits = ask(read=read)
    assert fits.ways[OURS].length == 100
    assert "ends at a length of 100. Above it: too long" in str(fits)
    with pytest.raises(ValueError, match="too long"):
        ask(read=read, length=101)


def test_what_does_not_fit_says_by_how_much():
    weights = sum(each.nbytes for each in Model().parameters())
    fits = ask(size=weights - 1024)
    assert not fits and "apply(" not in str(fits)
    assert "The weights alone do not fit" in str(fits)
    assert "and 1.00 KiB over the device" in str(fits)
    assert "with its gradients and the optimizer's" in str(ask(size=2 * weights))
    assert "Even a batch of 1 is over the limit by" in str(ask(length=2**16))


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"batch": 0}, "batch must be a whole number"),
        ({"ranks": 1.5}, "ranks must be a whole number"),
        ({"size": "auto"}, "size must be"),
        ({"optimizer": "lion"}, "optimizer must be"),
        ({"loss": None}, "Model takes no input_ids and labels"),
        ({"loss": lambda *sizes: torch.ones(sizes)}, "must be one number"),
        ({"loss": lambda *sizes: torch.ones(())}, "has no gradient"),
        ({"model": Model().requires_grad_(False)}, "no weight that requires"),
        ({"read": lambda x: x if x.sum() > 0 else -x}, "values of an activation"),
    ],
)
def test_bad_input_names_its_cause(options, cause):
    with pytest.raises(ValueError, match=cause):
        ask(**options)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.lists(st.tuples(*[st.integers(0, 3000)] * 2, st.integers(0, 2)), min_size=1),
    st.integers(0, 10**6),
    st.lists(st.integers(1, 127), min_size=1, max_size=2),
    st.integers(1, 3000),
)
def test_the_search_agrees_with_brute_force(curves, limit, starts, longest):
    def peak(size):
        highest = max(a + b * size + c * size**2 for a, b, c in curves)
        return highest if size <= longest else math.inf

    fitting = (n for n in range(1, longest + 1) if peak(n) <= limit)
    assert largest(peak, limit, starts) == rounded_down(max(fitting, default=0))


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("optimizer", ["AdamW", "SGD", "Adafactor", FUSED])
def test_the_optimizer_takes_what_it_does_on_all_weights(optimizer, on_gpu):
    model = Model(7)
    every = [TracedWeight(tuple(w.shape), "float32") for w in model.parameters()]
    state, update = optimizer_bytes(optimizer, every, on_gpu)
    resting = resting_of([model], optimizer, 1, on_gpu)
    assert resting.state == state
    assert resting.update == pytest.approx(update, rel=0.05)


@settings(derandomize=True, max_examples=200)
@given(st.integers(1, 2**50))
def test_a_typed_size_is_short_and_no_larger(size):
    text = typed_size(size)
    assert 0.99 * size <= parse_bytes(text, "size") <= size and len(text) <= 7
    assert typed_size(parse_bytes(text, "size")) == text

"""Scripts that compile nothing, and what is found and compiled in them."""

import copy
import gc
import io
import warnings

import pytest
from support import live_bytes, needs_data_dependent_shapes, needs_transformers

import torch
import torch.nn.functional as F
import torch_overlay
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
from torch_overlay._cli.probe import observe
from torch_overlay._model.finding import blocks_in


WIDTH, ROWS = 16, 512


class Layer(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x, scale=1):
        return x + scale * self.down(F.gelu(self.up(x)))


class Nested(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.first, self.second = Layer(width), Layer(width)

    def forward(self, x):
        return self.second(self.first(x))


class Stack(nn.Module):
    def __init__(self, make=Layer, count=6, call=lambda layer, x: layer(x)):
        super().__init__()
        self.layers, self.call = nn.ModuleList(make() for _ in range(count)), call

    def forward(self, x):
        for layer in self.layers:
            x = self.call(layer, x)
        return x.square().mean()


def train(make, steps=4, rows=ROWS):
    """Return the model's state, and the last step's peak and FLOPs."""
    torch.manual_seed(0)
    model = make()
    optimizer, x = torch.optim.SGD(model.parameters(), 1e-3), torch.randn(rows, WIDTH)

    def step():
        model(x).backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(steps):
        step()
    peak, flops = observe(step)
    return model.state_dict(), peak, flops


def train_as_eager_does(make, limit="1GiB", backend="aot_eager", **how):
    """Return the status, the warnings, and the peak and FLOPs over eager's."""
    expected, peak, flops = train(make, **how)
    torch.compiler.reset()
    if isinstance(limit, float):
        limit = live_bytes() + 200_000 + int(limit * peak)
    torch_overlay.apply(compile=backend, memory_limit=limit)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        actual, own_peak, own_flops = train(make, **how)
    torch.testing.assert_close(actual, expected)
    said = [
        str(each.message) for each in caught if "torch_overlay" in str(each.message)
    ]
    return torch_overlay.status(), said, own_peak / peak, own_flops / flops


def found(model):
    names = {module: name for name, module in model.named_modules()}
    return [names[block] for block in blocks_in(model)]


class Holder(nn.Module):
    def __init__(self, **children):
        super().__init__()
        self._modules.update(children)


class Stage(Holder):
    pass


def test_blocks_are_found_by_structure():
    def listed(*modules):
        return nn.ModuleList(modules)

    two_kinds = Holder(a=listed(Layer(), Layer()), b=listed(Nested(), Nested()))
    assert found(two_kinds) == ["a.0", "a.1", "b.0", "b.1"]
    named = Holder(a=nn.ModuleDict({"x": Layer(), "y": Layer(8)}), stem=Nested())
    assert found(named) == ["a.x", "a.y"]
    widths = listed(*(Stage(b=listed(Layer(n), Layer(n))) for n in (4, 8)))
    assert found(widths) == ["0.b.0", "0.b.1", "1.b.0", "1.b.1"]
    alike = listed(*(Stage(b=listed(Nested(), Nested())) for _ in range(2)))
    assert found(alike) == ["0.b.0", "0.b.1", "1.b.0", "1.b.1"]
    experts = listed(*(Stage(experts=listed(Layer(), Layer())) for _ in range(2)))
    assert found(experts) == ["0", "1"]
    assert found(nn.Sequential(*[Layer()] * 2)) == ["0"]
    assert found(listed(Nested(), Layer(), Layer())) == ["0", "1", "2"]
    assert found(listed(Holder(e=nn.Embedding(4, 4)), Layer(), Layer())) == ["1", "2"]
    assert found(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), Layer())) == []


def test_each_kind_is_compiled_once_however_deep():
    def graphs(count):
        class Stages(nn.Module):
            def __init__(self):
                super().__init__()
                self.stem, self.between = nn.Linear(WIDTH, 8), nn.Linear(8, 4)
                self.wide, self.narrow = (
                    nn.Sequential(*(Layer(n) for _ in range(count))) for n in (8, 4)
                )

            def forward(self, x):
                return self.narrow(self.between(self.wide(self.stem(x)))).mean()

        status, *_ = train_as_eager_does(Stages)
        torch_overlay.revert()
        (model,) = status.models
        assert [(b.name, b.count, b.is_compiled) for b in model.blocks] == [
            ("wide.0", count, True),
            ("narrow.0", count, True),
        ]
        assert "left eager: stem, between" in str(status)
        return len(status.graphs)

    assert graphs(12) == graphs(3) == 2


def eagerly(layer, x):
    return checkpoint(layer, x, use_reentrant=False)


def in_a_closure(layer, x):
    return checkpoint(
        lambda y: layer(y, scale=2), x.requires_grad_(), use_reentrant=True
    )


class Inside(Layer):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class Segments(nn.Sequential):
    def forward(self, x):
        return checkpoint_sequential(list(self), 3, x, use_reentrant=False).mean()


@pytest.mark.parametrize(
    "make",
    [
        lambda: Stack(call=eagerly),
        lambda: Stack(call=in_a_closure),
        lambda: Stack(Inside),
        lambda: Segments(*(Layer() for _ in range(6))),
    ],
)
def test_the_models_own_checkpoints_are_taken_over(make):
    _, said, _, flops = train_as_eager_does(make)
    assert flops < 0.93
    assert not said


def by_its_method(model):
    model.compile(backend="aot_eager", fullgraph=True)
    return model


def by_its_forward(model):
    model.forward = torch.compile(model.forward, backend="aot_eager")
    return model


def by_wrapping(model):
    return torch.compile(model, backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize("compile", [by_its_method, by_its_forward, by_wrapping])
def test_a_compile_of_the_whole_model_is_taken_over(compile):
    status, *_ = train_as_eager_does(lambda: compile(Stack()))
    assert status.models[0].blocks[-1].is_compiled
    assert max(graph.runs for graph in status.step.graphs) > 1


def test_blocks_that_the_script_compiles_are_left_to_it():
    status, *_ = train_as_eager_does(lambda: Stack(lambda: by_wrapping(Layer())))
    assert status.graphs
    assert "the script compiles it itself" in str(status)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_model_without_blocks_is_taken_whole(backend):
    class Mean(nn.Module):
        def forward(self, x):
            return x.mean()

    def make():
        layers = (m for _ in range(12) for m in (nn.Linear(WIDTH, WIDTH), nn.GELU()))
        return nn.Sequential(*layers, Mean())

    status, _, peak, _ = train_as_eager_does(make, 0.5, backend, rows=4096)
    assert status.models[0].blocks[0].name == ""
    assert status.step.peak <= status.step.limit
    assert peak < 0.6


def test_blocks_are_found_from_a_trainers_method():
    model = Stack()
    torch_overlay.apply(compile="aot_eager")
    model.forward(torch.randn(ROWS, WIDTH)).backward()
    assert torch_overlay.status().models[0].blocks[0].count == 6


def test_a_model_that_changes_is_searched_again():
    model, x = Stack(count=2), torch.randn(ROWS, WIDTH)
    torch_overlay.apply(compile="aot_eager")
    model(x).backward()
    model.layers.append(Layer())
    model(x).backward()
    assert [b.count for m in torch_overlay.status().models for b in m.blocks] == [3]


@pytest.mark.filterwarnings("ignore")
def test_hooks_fire_as_before():
    def events():
        torch.manual_seed(0)
        model, x, log = Stack(Nested, 3), torch.randn(ROWS, WIDTH), []
        model(x).backward()
        inner = model.layers[1].first.up
        for name, module in [("block", model.layers[2]), ("inner", inner)]:
            module.register_forward_pre_hook(lambda *_, n=name: log.append(("in", n)))
            module.register_forward_hook(
                lambda m, _, y: log.append(m is inner) or 2 * y
            )
            module.register_full_backward_hook(lambda *_, n=name: log.append(n))
        for _ in range(3):
            model(x).backward()
        assert "forward" not in vars(model.layers[2])
        return log, [each.grad for each in model.parameters()]

    expected = events()
    torch_overlay.apply(compile="aot_eager", memory_limit=1)
    actual = events()
    assert actual[0] == expected[0]
    torch.testing.assert_close(actual[1], expected[1], rtol=1e-4, atol=1e-4)
    assert "have hooks" in str(torch_overlay.status())


def test_nothing_is_left_on_the_model():
    def saved(model):
        torch.save(model, file := io.BytesIO())
        return file.getvalue()

    model, x = nn.Sequential(Layer(), Layer()), torch.randn(ROWS, WIDTH)
    before = saved(model)
    torch_overlay.apply(compile="aot_eager")
    model(x).sum().backward()
    twin = copy.deepcopy(model)
    assert saved(model) == before
    nn.init.zeros_(twin[0].up.weight)
    assert not torch.allclose(twin(x), model(x))
    assert "Gate" in model(x).grad_fn.name()
    torch_overlay.revert()
    assert "Gate" not in model(x).grad_fn.name()
    assert nn.Module._compiled_call_impl is None


def test_passes_without_gradients_compile_nothing():
    trained, scorer = Stack(), Stack().requires_grad_(False)
    torch_overlay.apply(compile="aot_eager")
    before = counters["aot_autograd"]["total"]
    for rows in range(2, 14):
        scorer(torch.randn(rows, WIDTH))
        with torch.no_grad():
            trained(torch.randn(rows, WIDTH))
    assert counters["aot_autograd"]["total"] == before


@pytest.mark.filterwarnings("ignore")
def test_transforms_and_tracers_see_the_models_own_ops():
    model, x = nn.Sequential(Layer(), Layer()), torch.randn(3, WIDTH)
    expected = model(x)
    torch_overlay.apply(compile="aot_eager")
    for transformed in (
        torch.vmap(model),
        *([torch.jit.trace(model, x)] if hasattr(torch.jit, "trace") else []),
        torch.fx.symbolic_trace(model).forward,
        torch.export.export(model, (x,)).module().forward,
    ):
        with torch.no_grad():
            torch.testing.assert_close(transformed(x), expected)
    torch.func.grad(lambda y: model(y).sum())(x)
    assert not torch_overlay.status().graphs


def test_a_later_backward_may_retain_the_graph():
    model, x = Stack(count=2), torch.randn(ROWS, WIDTH)
    torch_overlay.apply(compile="aot_eager")
    for _ in range(3):
        model(x).backward()
    loss = model(x)
    first = torch.autograd.grad(loss, model.layers[0].up.weight, retain_graph=True)
    torch.testing.assert_close(
        torch.autograd.grad(loss, model.layers[0].up.weight), first
    )


class Branching(Layer):
    """It also draws, keeps statistics, and writes to its input."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)

    def forward(self, x):
        x = F.dropout(self.norm(x.mul_(0.9) if x.requires_grad else x), 0.1)
        return super().forward(x if x.abs().sum() > 0 else -x)


class Selecting(Layer):
    def forward(self, x):
        rows = self.rows((x[:, 0] > 0).long())
        return x.index_add(0, rows, super().forward(x[rows]), alpha=0.1)

    def rows(self, counts):
        return counts.nonzero()[:, 0]


class Repeating(Selecting):
    """Nothing bounds the number of its rows."""

    def rows(self, counts):
        return torch.repeat_interleave(counts)


@needs_data_dependent_shapes
def test_a_block_that_selects_rows_is_planned_for_all_of_them():
    status, said, peak, _ = train_as_eager_does(
        lambda: Stack(Selecting, 12), 0.6, "aot_eager", rows=4096
    )
    assert not said and "its share" in status.graphs[0].reason
    assert peak < 0.62


@pytest.mark.parametrize(
    "make, backend, cause",
    [
        (Branching, "aot_eager", "writes to an input"),
        (Repeating, "aot_eager", "data|ynamic"),
        (Layer, "eager", "does not plan"),
    ],
)
def test_what_cannot_be_compiled_is_replayed_as_needed(make, backend, cause):
    def run(limit):
        torch_overlay.revert()
        return train_as_eager_does(lambda: Stack(make, 12), limit, backend, rows=4096)

    status, said, peak, tight = run(0.6)
    assert ["stays eager" in each for each in said] == [True] * (make is not Branching)
    assert any(word in status.models[0].blocks[-1].reason for word in cause.split("|"))
    assert peak < 0.62
    assert status.step.peak <= status.step.limit
    assert run("1GiB")[3] == 1 < tight < run(1)[3]


def test_without_a_compiler_blocks_are_replayed():
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}):
        _, said, peak, _ = train_as_eager_does(Stack, 1, "inductor")
    assert sum("No working C++ compiler" in each for each in said) == 1
    assert peak < 0.5


def test_the_scripts_own_fault_is_raised_as_in_eager():
    model = Stack()
    torch_overlay.apply(compile="aot_eager")
    for _ in range(2):
        with pytest.raises(RuntimeError, match="mat1 and mat2 shapes"):
            model(torch.randn(4, WIDTH + 1))
        assert not torch._C._len_torch_dispatch_stack()
        model(torch.randn(4, WIDTH)).backward()
    assert torch_overlay.status().models[0].blocks[0].is_compiled


def language_model(name, **sizes):
    import transformers as hf

    common = dict(vocab_size=600, hidden_size=16, num_attention_heads=2, **sizes)
    if name == "gpt2":
        drops = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        return hf.GPT2LMHeadModel(hf.GPT2Config(num_hidden_layers=4, **drops, **common))
    if name == "t5":
        own = {"d_kv": 8, "d_ff": 32, "num_layers": 3, "dropout_rate": 0.0}
        config = hf.T5Config(decoder_start_token_id=0, **own, **common)
        return hf.T5ForConditionalGeneration(config)
    own = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    config = hf.Qwen3MoeConfig(
        num_hidden_layers=3, num_key_value_heads=2, **own, **common
    )
    return hf.Qwen3MoeForCausalLM(config)


@needs_transformers
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name, sizes, backend, most_graphs",
    [
        ("gpt2", {}, "aot_eager", 1),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "aot_eager", 4),
        ("gpt2", {}, "eager", 0),
        ("experts", {}, "aot_eager", 1),
        pytest.param("t5", {}, "aot_eager", 4, marks=pytest.mark.slow),
        ("t5", {}, "eager", 0),
    ],
)
def test_a_cache_is_filled_without_a_compile_for_each_layer(
    name, sizes, backend, most_graphs
):
    def run():
        torch.manual_seed(0)
        model, tokens = language_model(name, **sizes), torch.randint(600, (2, 32))
        for _ in range(2):
            output = model(input_ids=tokens, labels=tokens, use_cache=True)
            output.loss.backward()
        cached = [t for layer in output.past_key_values for t in layer if t is not None]
        graphs = len(torch_overlay.status().graphs)
        words = model.generate(tokens[:, :4], max_new_tokens=10, do_sample=False)
        assert len(torch_overlay.status().graphs) == graphs
        return cached, [each.grad for each in model.parameters()], words

    expected = run()
    torch_overlay.apply(compile=backend)
    torch.testing.assert_close(run(), expected, rtol=1e-4, atol=1e-5)
    status = torch_overlay.status()
    assert len(status.graphs) <= most_graphs
    assert all(b.is_compiled == bool(most_graphs) for b in status.models[0].blocks)


class Tied(nn.Module):
    def __init__(self, is_tied):
        super().__init__()
        self.words = nn.Embedding(20_000, WIDTH, padding_idx=3)
        self.layers = nn.Sequential(Layer(), Layer())
        self.head = nn.Linear(WIDTH, 20_000 if is_tied else 8, bias=False)
        if is_tied:
            self.head.weight = self.words.weight

    def forward(self, tokens):
        return F.cross_entropy(self.head(self.layers(self.words(tokens))), tokens)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_tied", [True, False])
def test_an_embeddings_gradient_is_held_once(is_tied):
    def run():
        torch.manual_seed(0)
        model, tokens = Tied(is_tied), torch.randint(8, (64,))
        model(tokens).backward()
        if is_tied:
            model.zero_grad()
        peak, _ = observe(model(tokens).backward)
        return model.words.weight.grad, peak / model.words.weight.nbytes

    expected, peak = run()
    torch_overlay.apply(compile="aot_eager", memory_limit=1)
    actual, own_peak = run()
    torch.testing.assert_close(actual, expected)
    assert own_peak < 0.2 < 0.95 < peak


@pytest.mark.parametrize(
    "project",
    [
        lambda model, x: F.linear(x, model.words.weight),
        lambda model, x: x @ model.words.weight.T,
        lambda model, x: torch.matmul(x, model.table),
    ],
)
def test_a_head_need_not_be_a_module(project):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.layers = nn.Embedding(600, WIDTH), Stack(count=2).layers
            self.table = nn.Parameter(torch.randn(WIDTH, 600))

        def forward(self, x):
            tokens = x.argmax(-1)
            x = self.layers[1](self.layers[0](self.words(tokens)))
            return F.cross_entropy(project(self, x), tokens)

    status, _, peak, _ = train_as_eager_does(Model, 1)
    assert peak < 0.25
    assert len(status.models[0].heads) == 1
    assert status.graphs


@pytest.mark.filterwarnings("ignore")
def test_a_model_that_cannot_be_compiled_still_tiles_its_head():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.head = nn.GRU(WIDTH, WIDTH), nn.Linear(WIDTH, 600)

        def forward(self, x):
            return F.cross_entropy(self.head(self.cell(x)[0]), x.argmax(-1))

    status, *_ = train_as_eager_does(Recurrent, 1, steps=0, rows=64)
    assert status.models[0].heads[0].tile_rows


def test_outputs_that_share_memory_are_not_compiled():
    class Halves(Layer):
        def forward(self, pair):
            return super().forward(torch.cat(pair, 1)).split([3, 5], 1)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Linear(WIDTH, WIDTH)
            self.layers = nn.Sequential(*(Halves() for _ in range(4)))

        def forward(self, x):
            x = self.stem(x).view(-1, 8, WIDTH)
            return sum(map(torch.mean, self.layers([x[:, :3] + 0, x[:, 3:] + 0])))

    status, *_ = train_as_eager_does(Model, 0.8, rows=4096)
    assert "share memory" in status.models[0].blocks[0].reason
    assert status.step.peak <= status.step.limit


@pytest.mark.filterwarnings("ignore")
def test_explain_still_traces_the_whole_step():
    model, x = Stack(count=2), torch.randn(ROWS, WIDTH)
    expected = torch_overlay.explain(model, x).to_dict()
    torch_overlay.apply(compile="aot_eager")
    assert torch_overlay.explain(model, x).to_dict() == expected


@pytest.mark.parametrize("backend", ["aot_eager", "eager"])
@pytest.mark.filterwarnings("ignore")
def test_a_step_leaves_no_tensor_to_the_collector(backend):
    """On a GPU it would count as growth, and keep a copy of the head's weight."""
    model, tokens = Tied(True), torch.randint(8, (64,))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    torch_overlay.apply(compile=backend)
    for is_last in [False] * 4 + [True]:
        gc.collect()
        gc.set_debug(gc.DEBUG_SAVEALL * is_last)
        try:
            model(tokens).backward()
            optimizer.step()
            optimizer.zero_grad()
            gc.collect()
        finally:
            gc.set_debug(0)
    kinds = {type(each) for each in gc.garbage}
    gc.garbage.clear()
    assert not [kind for kind in kinds if issubclass(kind, torch.Tensor)]

"""Liger's real kernels, which write in place and overwrite what they have saved."""

import pytest
from support import slow
from uses import assert_as_on_stock, blocks_of, gradients, NO_ROOM, Stack

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


liger = pytest.importorskip("liger_kernel.transformers.functional")
pytestmark = [
    pytest.mark.any_device,
    pytest.mark.filterwarnings("ignore:torch_overlay"),
]
ROWS, WIDTH = 2, 32


def turned(rope, x, y, tables):
    heads = (each.view(1, ROWS, 2, WIDTH // 2).transpose(1, 2) for each in (x, y))
    q, k = rope(*heads, *tables)
    return (q * k).transpose(1, 2).reshape(x.shape)


def angles(*shape):
    found = torch.arange(ROWS * WIDTH // 2).view(ROWS, -1).expand(*shape, -1, -1) / 9
    return found.cos(), found.sin()


def qwens_rope(*given):
    return liger.liger_qwen2vl_mrope(*given, [2, 2, 4])


# Each gets two activations, a weight and a bias.
KERNELS = {
    "rms_norm": lambda x, y, w, b: liger.liger_rms_norm(x, w, 1e-6),
    "gemma's": lambda x, y, w, b: liger.liger_rms_norm(x, w, 1e-6, 1.0, "gemma", False),
    "add_rms_norm": lambda x, y, w, b: torch.mul(
        *liger.liger_fused_add_rms_norm(x, y, w, 1e-6)
    ),
    "layer_norm": lambda x, y, w, b: liger.liger_layer_norm(x, w, b, 1e-6),
    "group_norm": lambda x, y, w, b: liger.liger_group_norm(
        x.view(ROWS, 4, -1), w[:4], b[:4], 4, 2, 1e-6
    ).view_as(x),
    "poly_norm": lambda x, y, w, b: liger.liger_poly_norm(x, w[:3], b[0]),
    "dyt": lambda x, y, w, b: liger.liger_dyt(x, w[:1], w, b),
    "swiglu": lambda x, y, w, b: liger.liger_swiglu(x, y),
    "geglu": lambda x, y, w, b: liger.liger_geglu(x, y),
    "relu_squared": lambda x, y, w, b: liger.liger_relu_squared(x),
    "softmax": lambda x, y, w, b: liger.liger_softmax(x),
    "sparsemax": lambda x, y, w, b: liger.liger_sparsemax(x),
    "rope": lambda x, y, w, b: turned(liger.liger_rope, x, y, angles(1)),
    "mrope": lambda x, y, w, b: turned(qwens_rope, x, y, angles(3, 1)),
}


class Layer(nn.Module):
    def __init__(self, width, kernel):
        super().__init__()
        self.x, self.y, self.out = (nn.Linear(width, width) for _ in range(3))
        self.weight, self.bias = (nn.Parameter(torch.randn(width)) for _ in range(2))
        self.kernel = kernel

    def forward(self, x):
        return x + self.out(self.kernel(self.x(x), self.y(x), self.weight, self.bias))


def script_for(name, checkpoints, steps=2):
    def run(blocks, x):
        for block in blocks:
            how = {"use_reentrant": checkpoints == "reentrant"}
            x = block(x) if checkpoints == "off" else checkpoint(block, x, **how)
        return x

    def script():
        model = Stack(lambda width: Layer(width, KERNELS[name]), 2, WIDTH, run)
        losses = (model(torch.randn(ROWS, WIDTH)).square().sum() for _ in range(steps))
        return [gradients(model, each) for each in losses]

    return script


@pytest.fixture(autouse=True)
def quick_to_interpret(monkeypatch):
    """A norm's backward has a program for each multiprocessor."""
    once = lambda launch, quantiles: (launch(), [1, 1, 1])[1]  # noqa: E731
    monkeypatch.setattr("triton.runtime.Autotuner.do_bench", staticmethod(once))

    class Properties:
        multi_processor_count = 2

        def __getattr__(self, name):
            return getattr(own, name)

    own = torch.cuda.get_device_properties(0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda *_: Properties())


@pytest.mark.parametrize("checkpoints", ["off", "on", "reentrant"])
@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_is_replayed_with_stocks_bits(name, checkpoints, monkeypatch):
    replays, device_of = [], torch.cuda.device_of
    monkeypatch.setattr(
        torch.cuda, "device_of", lambda x: replays.append(1) or device_of(x)
    )
    options = {"memory_limit": NO_ROOM, "offload": False}
    (kind,) = blocks_of(assert_as_on_stock(script_for(name, checkpoints), options))
    assert (kind.recomputed, kind.remark) == (1, "") and replays


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_is_compiled(name):
    options = {"compile": "aot_eager"}
    (kind,) = blocks_of(assert_as_on_stock(script_for(name, "on", 3), options))
    assert kind.is_compiled, kind.reason


@pytest.mark.parametrize("backend", ["aot_eager", slow("inductor")])
def test_a_compiled_kernel_may_overwrite_the_gradient_that_its_block_gets(backend):
    class NormedLast(Layer):
        def forward(self, x):
            return liger.liger_rms_norm(super().forward(x), self.weight, 1e-6)

    def script():
        model = Stack(lambda width: NormedLast(width, KERNELS["swiglu"]), 2, WIDTH)
        losses = (model(torch.randn(ROWS, WIDTH)).sin().sum() for _ in range(3))
        return [gradients(model, each) for each in losses]

    assert blocks_of(assert_as_on_stock(script, {"compile": backend}))[0].is_compiled


@pytest.fixture
def llama():
    """Liger patches ``transformers`` for good, so that is undone."""
    import transformers as hf
    from liger_kernel.transformers import _apply_liger_kernel_to_instance
    from transformers.models.llama import modeling_llama

    def script(checkpoints):
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
        config = hf.LlamaConfig(
            vocab_size=64, num_hidden_layers=2, use_cache=False, **sizes
        )
        model, tokens = hf.LlamaForCausalLM(config).train(), torch.randint(64, (1, 3))
        _apply_liger_kernel_to_instance(model)
        if checkpoints:
            model.gradient_checkpointing_enable()
        losses = (model(input_ids=tokens, labels=tokens).loss for _ in range(3))
        return [gradients(model, each) for each in losses]

    stock = dict(vars(modeling_llama))
    yield script
    vars(modeling_llama).update(stock)


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("backend", [None, "aot_eager", slow("inductor")])
def test_a_llama_with_all_of_liger(llama, backend, checkpoints):
    options = {"compile": backend} if backend else {"memory_limit": NO_ROOM}
    (kind,) = blocks_of(assert_as_on_stock(lambda: llama(checkpoints), options))
    assert (
        kind.is_compiled if backend else kind.recomputed == 1
    ) and not kind.remark, kind

"""What other libraries do to a model, each reduced to its structure."""

import functools
import types
import warnings
import weakref

import pytest
from uses import (
    assert_as_on_stock,
    batch,
    Block,
    blocks_of,
    each_checkpointed,
    gradients,
    NO_ROOM,
    Stack,
)

import torch
import torch.nn.functional as F
import torch_overlay
from torch import nn
from torch_overlay._graphs.rewrites import custom_costs
from torch_overlay._measure.capacity import limit_in_bytes
from torch_overlay._measure.gauges import GpuGauge
from torch_overlay._model.blocks.compiled import CompileTime
from torch_overlay._model.finding import blocks_in
from torch_overlay._model.head.deferred import Deferred
from torch_overlay._state import state
from torch_overlay._ways import op_facts


pytestmark = pytest.mark.filterwarnings("ignore:torch_overlay")


def steps(model, count=4):
    return [gradients(model) for _ in range(count)]


def with_own_forwards(model):
    """As accelerate does for a device map."""
    for module in model.modules():

        def forward(module, *args):
            return module.old_forward(*(each.to("cpu") for each in args))

        module.old_forward = module.forward
        module.forward = functools.partial(forward, module)
    return model


def test_layers_with_forwards_of_their_own_share_a_compile():
    script = lambda: steps(with_own_forwards(Stack(depth=10)))  # noqa: E731
    status = assert_as_on_stock(script, {"compile": "aot_eager"})
    assert blocks_of(status)[0].is_compiled and len(status.graphs) <= 2


def test_a_head_with_a_forward_of_its_own_is_tiled():
    model = with_own_forwards(nn.Sequential(Stack(), nn.Linear(16, 600)))
    torch_overlay.apply(memory_limit=NO_ROOM)
    assert type(model(batch())) is Deferred


def test_layers_that_hand_their_index_to_a_kernel_share_a_compile():
    def kernel(x, **options):
        return x.tanh() if options.get("layer_idx") is not None else x

    class Attention(nn.Linear):
        def forward(self, x):
            return kernel(super().forward(x), layer_idx=self.layer_idx)

    class Layer(Block):
        def __init__(self, width):
            super().__init__(width)
            self.attention = Attention(width, width)

        def forward(self, x):
            return super().forward(self.attention(x))

    def script():
        model = Stack(Layer, depth=10)
        for place, layer in enumerate(model.blocks):
            vars(layer.attention).update(layer_idx=place, config=None)
        return steps(model), [each.attention.layer_idx for each in model.blocks]

    status = assert_as_on_stock(script, {"compile": "aot_eager"})
    assert blocks_of(status)[0].is_compiled and len(status.graphs) <= 2


def test_the_blocks_inside_fsdp1s_wrappers_are_found():
    class Wrapper(nn.Module):
        def __init__(self, width):
            super().__init__()
            self._fsdp_wrapped_module = Block(width)

        def forward(self, x):
            return self._fsdp_wrapped_module(x)

    assert [type(each) for each in blocks_in(Stack(Wrapper))] == [Block] * 3


def test_forwards_inside_a_backward_are_limited_and_measured():
    """As a cached contrastive loss runs them."""

    def script():
        model, found = Stack(depth=6), []

        def hook(gradient):
            for part, wanted in zip(parts, cached.grad.chunk(4)):
                with torch.enable_grad():
                    (model(part) * wanted).sum().backward()

        for _ in range(4):
            parts = batch(512).chunk(4)
            with torch.no_grad():
                cached = torch.cat([model(each) for each in parts]).requires_grad_()
            (loss := (cached @ cached.T).logsumexp(1).mean()).backward()
            (loss := loss.detach().requires_grad_()).register_hook(hook)
            found.append(gradients(model, loss))
        return found

    status = assert_as_on_stock(script, {"memory_limit": NO_ROOM})
    assert status.step is not None and blocks_of(status)[0].recomputed == 1


def test_a_librarys_op_keeps_the_callers_autocast(monkeypatch):
    """As 4-bit matmuls do, it calls an op that autocast acts on."""
    monkeypatch.setattr(op_facts, "KERNEL_LIBRARIES", ("stacks_test",))

    @torch.library.custom_op("stacks_test::product", mutates_args=())
    def product(x: torch.Tensor) -> torch.Tensor:
        return (x @ x.T @ x).float() / 99

    product.register_autograd(lambda context, gradient: gradient)

    class Quantized(Block):
        def forward(self, x):
            return super().forward(product(x.float()))

    def script():
        model = Stack(Quantized)
        with torch.autocast("cpu"):
            loss = model(batch()).square().mean()
        return gradients(model, loss)

    status = assert_as_on_stock(script, {"memory_limit": NO_ROOM})
    assert blocks_of(status)[0].recomputed == 1


def test_an_unknown_op_in_a_compiled_graph_gets_a_measured_cost(monkeypatch):
    @torch.library.custom_op("stacks_test::slow", mutates_args=())
    def slow(x: torch.Tensor) -> torch.Tensor:
        runs.append(x)
        return 2 * x

    slow.register_fake(torch.empty_like)
    slow.register_autograd(lambda context, gradient: 2 * gradient)
    runs, costs = [], []

    def stopwatch(function, device):
        function()
        return costs.append(device) or 2**40

    monkeypatch.setattr(custom_costs, "flops_meanwhile", stopwatch)
    torch_overlay.apply(memory_limit=NO_ROOM)
    function = torch.compile(lambda x: slow(x.sin()).cos().sum(), backend="aot_eager")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(batch().requires_grad_()).backward()
    assert len(costs) == 1 and runs[0].shape == (64, 16)
    assert not any("register_flop_formula" in str(each.message) for each in caught)


@pytest.mark.slow
@pytest.mark.parametrize("is_nested", [False, True])
def test_4_bit_mlps_are_compiled_in_tiles(is_nested):
    bnb = pytest.importorskip("bitsandbytes")

    class Quantized(nn.Module):
        def __init__(self, width):
            super().__init__()
            layer = functools.partial(bnb.nn.Linear4bit, compress_statistics=is_nested)
            self.up, self.down = layer(64, 512).to("cpu"), layer(512, 64).to("cpu")

        def forward(self, x):
            return x + self.down(F.silu(self.up(x)))

    def script():
        model = Stack(Quantized, width=64)
        model.blocks.requires_grad_(False)
        x = torch.randn(4096, 64)
        return [gradients(model, model(x).square().mean()) for _ in range(4)]

    options = {"compile": "aot_eager", "memory_limit": "20MiB"}
    assert "runs in tiles" in assert_as_on_stock(script, options).details
    # No plan keeps a weight that it has dequantized.
    status = assert_as_on_stock(script, {"compile": "aot_eager"})
    assert status.graphs[-1].saved_bytes < (4096 + 64) * 512 * 4


def test_a_pool_of_the_scripts_own_may_be_put_to_sleep(monkeypatch):
    monkeypatch.setattr(torch.cuda.MemPool, "__init__", lambda self: None)
    torch_overlay.apply(memory_limit="auto")
    torch.cuda.MemPool.__init__(None)
    assert state.regions.training.has_own_pools
    torch_overlay.revert()


def test_memory_that_sleeps_does_not_count(monkeypatch):
    """60 of the 70 bytes that PyTorch counts are not on the device."""
    sizes = {"current": 70, "peak": 70, "allocated": 70, "freed": 0}
    statistics = {"allocated_bytes": {"all": sizes}, "num_ooms": 0}
    for name, value in [
        ("is_initialized", True),
        ("mem_get_info", (118, 128)),
        ("memory_reserved", 70),
        ("memory_stats_as_nested_dict", statistics),
    ]:
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    gauge = GpuGauge(torch.device("cuda", 0))
    gauge.leave_out_what_sleeps()
    assert gauge.count() == 10


def test_auto_on_mps_is_a_share_of_what_it_recommends(monkeypatch):
    module = types.SimpleNamespace(recommended_max_memory=lambda: 2**30)
    monkeypatch.setattr(torch, "get_device_module", lambda device: module)
    assert 0.85 < limit_in_bytes("auto", torch.device("mps")) / 2**30 <= 0.9


def test_kinds_stay_eager_once_compiles_have_had_their_time(monkeypatch):
    monkeypatch.setattr(CompileTime, "_FREE_SECONDS", -(10**6))
    status = assert_as_on_stock(lambda: steps(Stack()), {"compile": "aot_eager"})
    assert "used up the time" in blocks_of(status)[0].reason and not status.graphs


def test_status_opens_with_a_summary_and_keeps_graphs_for_the_details():
    torch_overlay.apply(compile="aot_eager")
    steps(Stack())
    status = torch_overlay.status()
    lines = str(status).splitlines()
    assert lines[1].startswith("measured peak on cpu") and len(lines) < 9
    assert lines[2] == "about 0% of the forward is recomputed"
    assert str(status.graphs[0]) in status.details and "graph 0" not in str(status)


def test_a_step_that_goes_higher_warns_again():
    torch_overlay.apply(memory_limit=NO_ROOM)
    model = Stack()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        counts = []
        for rows in (512, 512, 512, 512, 256, 4096, 4096, 4096):
            gradients(model, model(batch(rows)).sum())
            counts.append(sum("a step took" in str(each.message) for each in caught))
    assert 0 < counts[1] == counts[4] < counts[5] == counts[7]


def test_finding_the_model_keeps_nothing_of_a_trainers_frame():
    class Trainer:
        def train(self, model):
            inputs = batch()
            first = weakref.ref(inputs)
            model(inputs).sum().backward()
            inputs = batch()
            return first()

    torch_overlay.apply(memory_limit="1GiB")
    assert Trainer().train(Stack()) is None


def test_a_checkpoint_takes_over_after_hooks_have_emptied_a_saved_weight():
    """As under ZeRO-3."""

    def gather(norm, *_):
        norm.weight.data = whole

    def release(norm, *_):
        if not in_backward:
            norm.weight.data = torch.empty(0)

    def script():
        model = Stack(run=each_checkpointed)
        for block in model.blocks:
            block.norm.requires_grad_(False).register_forward_pre_hook(gather)
            block.norm.register_forward_hook(release)
        in_backward.clear()
        loss = model(batch()).sum()
        in_backward.append(True)
        return gradients(model, loss)

    in_backward, whole = [], torch.ones(16)
    status = assert_as_on_stock(script, {"memory_limit": NO_ROOM})
    assert "hooks gather and free its weights" in str(status)

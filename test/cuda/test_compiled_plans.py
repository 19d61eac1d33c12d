"""The plans of graphs that a script compiles for CUDA."""

import re
from unittest import mock

import pytest
from traced import empty, on_the_gpu, partition, scheduled_peak

import torch
import torch.distributed as dist
import torch.distributed.tensor._collective_utils
import torch.nn.functional as F
import torch_overlay
from torch._functorch import config
from torch._higher_order_ops.triton_kernel_wrap import triton_kernel_wrapper_functional
from torch._inductor.fx_passes import pad_mm
from torch._inductor.scheduler import Scheduler
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import sdpa_kernel, SDPBackend
from torch.nn.attention.flex_attention import flex_attention
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils import flop_counter
from torch.utils.checkpoint import checkpoint
from torch_overlay._cli.from_config import add_lora
from torch_overlay._graphs.inductor.lowered import LoweredRun
from torch_overlay._graphs.rewrites import tile_op
from torch_overlay._graphs.rewrites.program import parse
from torch_overlay._graphs.rewrites.tile_costs import TileCosts
from torch_overlay._patching import plans, traced_frame
from torch_overlay._sizing import planned_block


pytestmark = [
    pytest.mark.usefixtures("without_values", "without_the_cache"),
    pytest.mark.filterwarnings("ignore:torch_overlay"),
]
transformers = pytest.importorskip("transformers")
MIB = 2**20


@pytest.fixture
def without_the_cache():
    with config.patch(enable_autograd_cache=False):
        yield


def calls(module, word):
    nodes = (n for n in module.graph.nodes if n.op == "call_function")
    texts = (f"{n.target} {[a for a in n.args[:2] if callable(a)]}" for n in nodes)
    return [text for text in texts if word in text and "backward" not in text]


def last_record():
    return torch_overlay.status().graphs[-1]


def layers_around(mix, budget, inductor=False, device="cuda:0", **options):
    def step(x, layers):
        for into, out in zip(layers[::2], layers[1::2]):
            heads = (x @ into).chunk(3, -1)
            q, k, v = (t.unflatten(-1, (8, 64)).transpose(1, 2) for t in heads)
            x = x + mix(q, k, v).transpose(1, 2).flatten(2) @ out
        return x.float().sum()

    layers = [empty(512, width, device=device) for width in (1536, 512) * 4]
    torch_overlay.apply(**options)
    with config.patch(activation_memory_budget=budget):
        x = empty(2, 8192, 512, device=device)
        return partition(step, x, layers, inductor=inductor)


def with_dropout(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, dropout_p=0.1)


def test_draws_are_replayed_from_the_default_generator():
    def checkpointed(*heads):
        return checkpoint(with_dropout, *heads, use_reentrant=False)

    for mix, budget in [(with_dropout, 0), (checkpointed, 1)]:
        for inductor in (False, True):
            forward, backward = layers_around(mix, budget, inductor)
            assert len(calls(forward, "run_and_save_rng_state")) == 4
            assert len(calls(backward, "flash_attention")) == 4
            assert len(calls(backward, "run_with_rng_state")) == 4
            assert "graphsafe" not in f"{forward.graph}{backward.graph}"


def test_a_dry_run_follows_replayed_draws():
    _, backward = layers_around(with_dropout, 0, inductor=True, planner="peak")
    assert calls(backward, "run_with_rng_state")
    assert 100 * MIB < last_record().predicted_peak < 400 * MIB
    assert not last_record().warnings


def test_cuda_graphs_save_draws_and_hold_no_barred_op():
    with torch._inductor.config.patch({"triton.cudagraphs": True}):
        forward, backward = layers_around(with_dropout, 0, inductor=True)
    assert len(calls(forward, "flash_attention")) == 4
    assert not calls(backward, "flash_attention")
    assert not calls(forward, "rng_state")


def test_the_dry_run_sees_the_reordering_for_cuda_graphs():
    name = "maybe_reorder_for_minimizing_partition"
    with (
        torch._inductor.config.patch({"triton.cudagraphs": True}),
        mock.patch.object(Scheduler, name, side_effect=lambda nodes: nodes) as reorder,
    ):
        layers_around(with_dropout, 0, inductor=True, planner="peak")
    assert reorder.call_count == 2  # the forward and the backward
    assert not last_record().warnings


def test_a_second_device_saves_its_draws(second_gpu):
    forward, backward = layers_around(with_dropout, 0, device="cuda:1")
    assert not calls(backward, "flash_attention")
    assert not calls(forward, "rng_state")


def test_every_attention_kernel_is_valued_alike():
    counts = {}
    for kernel in ("flash", "efficient", "cudnn"):
        with sdpa_kernel(getattr(SDPBackend, f"{kernel.upper()}_ATTENTION")):
            forward, backward = layers_around(F.scaled_dot_product_attention, 0.7)
        assert len(calls(forward, f"{kernel}_attention")) == 4
        counts[kernel] = len(calls(backward, f"{kernel}_attention"))
    forward, backward = layers_around(flex_attention, 0.7)
    assert len(calls(forward, "flex_attention")) == 4
    counts["flex"] = len(calls(backward, "flex_attention"))
    assert set(counts.values()) == {0}, counts


def test_grouped_heads_do_not_need_pytorchs_formula():
    def grouped(q, k, v):
        return F.scaled_dot_product_attention(q, k[:, :2], v[:, :2], enable_gqa=True)

    # As it is before 2.12.
    with mock.patch.object(flop_counter, "sdpa_flop_count", side_effect=AssertionError):
        for budget, options in [(0.5, {}), (1, {"peak_limit": "300MiB"})]:
            _, backward = layers_around(grouped, budget, **options)
            assert last_record().solver_ran
            assert not calls(backward, "flash_attention")


def test_attentions_backward_holds_an_fp32_gradient():
    def peak(width=64, by_token=True):
        def attend(*heads):
            heads = [each.transpose(1, 2) if by_token else each for each in heads]
            return F.scaled_dot_product_attention(*heads)

        shape = (2, 8192, 8, width) if by_token else (2, 8, 8192, width)
        partition(attend, q := empty(*shape), empty(*shape), empty(*shape))
        return last_record().predicted_peak / q.nbytes

    torch_overlay.apply(peak_limit="1T")
    # The result, its tangent and three gradients, then twice q for fp32.
    assert 7 <= peak() < 7.2
    # The kernel copies the result and its tangent, to have each token's heads together.
    assert 9 <= peak(by_token=False) < 9.2
    # The fp32 sums of 160 columns have 192.
    assert 7.4 <= peak(width=160) < 7.5
    torch.use_deterministic_algorithms(True)
    try:
        # There is one such sum for each 16 of an H100's 132 multiprocessors.
        assert peak() >= 5 + 2 * 9
    finally:
        torch.use_deterministic_algorithms(False)


def test_untagged_dropout_is_not_drawn_again():
    @torch.library.custom_op("case::attend", mutates_args=())
    def attend(q: torch.Tensor, dropout_p: float) -> torch.Tensor: ...

    attend.register_fake(lambda q, dropout_p: torch.empty_like(q))
    attend.register_autograd(
        lambda context, gradient: (gradient * context.saved_tensors[0], None),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output),
    )
    for probability, reruns in [(0.1, 0), (0.0, 4)]:
        _, backward = layers_around(
            lambda q, k, v, p=probability: attend(q + k + v, p), 0
        )
        assert len(calls(backward, "case.attend")) == reruns


def test_resharding_runs_once():
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    group = dist.group.WORLD.group_name

    class Reshard(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return torch.ops._dtensor.shard_dim_alltoall(x, 0, 1, group)

        @staticmethod
        def backward(context, gradient):
            return torch.ops._dtensor.shard_dim_alltoall(gradient, 1, 0, group)

    def step(x, layers):
        for weight in layers:
            x = Reshard.apply(x).sin() @ weight
        return x.sum()

    for planner in ("default", "peak"):
        torch_overlay.apply(planner=planner)
        with config.patch(activation_memory_budget=0):
            _, backward = partition(step, empty(16, 512, 512), [empty(512, 512)] * 4)
        assert len(calls(backward, "alltoall")) == 4  # those of the gradients
    dist.destroy_process_group()


def test_a_triton_kernels_result_can_be_saved():
    @torch.compiler.allow_in_graph
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            result = triton_kernel_wrapper_functional(
                kernel_idx=0,
                constant_args_idx=0,
                grid=[(1,)],
                tma_descriptor_metadata={},
                kwargs={"x": x, "out": torch.empty_like(x)},
                tensors_to_clone=["out"],
            )["out"]
            context.save_for_backward(result)
            return result

        @staticmethod
        def backward(context, gradient):
            return gradient * context.saved_tensors[0]

    def mix(q, k, v):
        return Kernel.apply(q + k + v)

    forward, backward = layers_around(mix, 1, peak_limit="1T")
    assert len(calls(forward, "triton_kernel")) == 4
    assert not calls(backward, "triton_kernel")
    assert "default plan" in last_record().reason


def across_devices(x, weights):
    for weight in weights:
        x = (x.to(weight.device) @ weight).tanh()
    return x.sum()


def test_devices_are_counted_apart(second_gpu):
    def peak(*devices):
        weights = [empty(512, 512, device=each) for each in devices for _ in range(8)]
        partition(across_devices, empty(8192, 512, grad=False), weights)
        return last_record().predicted_peak / (8 * MIB)

    torch_overlay.apply(peak_limit="1T")
    assert peak("cuda:0", "cuda:0") > 16
    assert 8 < peak("cuda:0", "cuda:1") < 12
    assert 8 < peak("cpu", "cpu", "cuda:0") < 12


def test_a_second_devices_bytes_are_not_put_down_to_the_first(second_gpu):
    def step(*devices):
        weights = [empty(512, 512, device=each) for each in devices for _ in range(8)]
        held = []
        with mock.patch.object(
            plans, "keep_footprint", lambda f: held.append(f.held(()))
        ):
            partition(across_devices, empty(8192, 512, grad=False), weights)
        return held[0]

    torch_overlay.apply(memory_limit="1TiB")
    assert step("cuda:0", "cuda:0") > 0 == step("cuda:0", second_gpu)
    first = torch.device("cuda", 0)
    assert "only on cuda:0" in traced_frame.why_pinned([first, second_gpu], False)


def llama(vocabulary):
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_key_value_heads": 4}
    with torch.device("meta"):
        shape = transformers.LlamaConfig(
            vocab_size=vocabulary, num_hidden_layers=2, use_cache=False, **sizes
        )
        return transformers.LlamaForCausalLM(shape).bfloat16()


@pytest.mark.slow
def test_the_prediction_follows_inductors_estimate():
    """It is raised to that estimate, so our own count is checked before that."""
    admit, shares = LoweredRun._admit_own_estimate, []

    def watched(run):
        own = max(run._heap.peaks.values())
        admit(run)
        shares.append(own / max(run._heap.peaks.values()))

    for vocabulary, limit in [(32_000, 80 * 1024 * MIB), (1000, 1000 * MIB)]:
        model = on_the_gpu(llama(vocabulary))
        tokens = empty(4, 2048, dtype=torch.long, grad=False)
        torch_overlay.apply(peak_limit=limit)
        with mock.patch.object(LoweredRun, "_admit_own_estimate", watched):
            graphs = partition(
                lambda t, m=model: m(t, labels=t).loss, tokens, inductor=True
            )
        predicted = last_record().predicted_peak
        assert min(shares) >= 0.85, shares
        assert 1 <= predicted / max(map(scheduled_peak, graphs)) <= 1.15
        assert predicted <= limit


def tile_rows():
    found = re.search(r"tiles of (\d+) rows", last_record().tiling)
    return found and int(found[1])


@pytest.mark.slow
def test_the_predicted_floor_of_a_llama_is_within_3_percent_of_ligers():
    """Checkpointing with Liger's kernels took 1.60 GiB for this step, on an H200."""
    shape = transformers.LlamaConfig(
        vocab_size=128_256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=4,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
        use_cache=False,
    )
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(shape).bfloat16()
    model, tokens = on_the_gpu(model), empty(4, 2048, dtype=torch.long, grad=False)
    torch_overlay.apply(peak_limit=1)
    graphs = partition(lambda t: model(t, labels=t).loss, tokens, inductor=True)
    peaks = last_record().predicted_peak, *map(scheduled_peak, graphs)
    assert max(peaks) <= 1.03 * 1.6 * 1024 * MIB, (peaks, last_record())


@pytest.mark.slow
def test_a_block_takes_no_more_than_fit_allows_it():
    """Llama 3.1 8B with LoRA, at about the longest sequence that 80 GB holds."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
    shape = transformers.LlamaConfig(num_hidden_layers=2, use_cache=False, **sizes)
    with torch.device("meta"):
        add_lora(model := transformers.LlamaForCausalLM(shape).bfloat16(), 16)
    length, allowed, stock = 350_000, [], planned_block._cost

    def cost(choice, *others):
        made = stock(choice, *others)
        allowed.append(
            made.backward / choice.joint.sizes.total_bytes(choice.joint.outputs)
        )
        return made

    with mock.patch.object(planned_block, "_cost", cost):
        torch_overlay.Target().what_fits(model, "80GB", length=2048)
    block = on_the_gpu(model.model.layers[0])
    for name, each in block.named_parameters():
        each.requires_grad_(".base." not in name and "norm" not in name)
    stream, angles = empty(1, length, 4096), empty(1, length, 128, grad=False)
    torch_overlay.apply(peak_limit=1)
    graphs = partition(
        lambda x, a: block(x, position_embeddings=(a, a)), stream, angles, inductor=True
    )
    assert "the block's other ops" in last_record().tiling, last_record()
    peaks = last_record().predicted_peak, *map(scheduled_peak, graphs)
    # A dry run also counts the block's result, and that one's gradient.
    streams = [peak / stream.nbytes for peak in peaks]
    assert max(streams) - 2 <= allowed[0] <= 14, (streams, allowed)


def head(x, weight, labels, bias=None):
    return F.cross_entropy(F.linear(x, weight, bias).float(), labels)


def trace_head(limit, words=128_256, rows=8192, loss=head):
    torch_overlay.apply(peak_limit=limit)
    labels = empty(rows, dtype=torch.long, grad=False)
    return partition(loss, empty(rows, 2048), empty(words, 2048), labels, inductor=True)


def test_tiles_are_as_large_as_the_room_allows():
    trace_head("1.7GiB")
    assert tile_rows() == 2048
    # More tiles would need a total in fp32, which is larger than what they spare.
    trace_head(1)
    assert tile_rows() == 1024
    assert last_record().predicted_peak < 1.05 * 1024 * MIB


@pytest.mark.slow
def test_a_tile_is_charged_what_inductor_allocates_for_it():
    def capped(x, weight, labels):
        return F.cross_entropy((x @ weight.T / 30).tanh().float() * 30, labels)

    for loss in (head, capped):
        forward, _ = trace_head(1, loss=loss)
        (op,) = forward.graph.find_nodes(op="call_function", target=tile_op.OP)
        program, inputs = parse(op.args[1]), [n.meta["val"] for n in op.args[0]]
        with inputs[0].fake_mode:
            tile = [
                each[: program.tile_rows] if is_tiled else each
                for each, is_tiled in zip(inputs, program.is_tiled)
            ]
            module = make_fx(lambda *a, p=program: p.run_tile(*a))(*tile)
        charged = TileCosts(program, True, True).tile_bytes(program.tile_rows)
        assert 0.99 <= charged / scheduled_peak(module) < 1.1, loss


@pytest.mark.slow
def test_a_matmul_is_rerun_where_tiles_would_take_longer():
    def step(x, weight, labels):
        for layer in weight[:256, :256], weight[256:512, :256], weight[512:768, :256]:
            x = (x.view(-1, 256) @ layer).tanh().view_as(x)
        return head(x, weight, labels)

    trace_head("1T", 32_000, loss=step)
    trace_head(last_record().predicted_peak - 40 * MIB, 32_000, loss=step)
    assert not tile_rows() and "planned for a peak" in last_record().reason
    with mock.patch.object(TileCosts, "extra_time", return_value=0):
        trace_head(last_record().predicted_peak, 32_000, loss=step)
    assert tile_rows()


def test_an_unaligned_head_is_padded_untimed_and_tiled(monkeypatch):
    def time_padding(match, left, right, *_):
        timed.update(left.shape, right.shape)
        return True

    def sides(graphs):
        nodes = (n for g in graphs for n in g.graph.nodes if "mm" in str(n.target))
        return {
            d for n in nodes for a in n.all_input_nodes for d in a.meta["val"].shape
        }

    def with_a_layer(x, weight, labels):
        hidden = x[:, :2047] @ weight[:2047]
        return head(hidden, weight, labels, weight[:, 0])

    monkeypatch.setattr(pad_mm, "_should_pad", time_padding)
    for limit, rows in [("1T", 8192), ("1.5GiB", 8190)]:
        timed = set()
        graphs = trace_head(limit, 50_257, rows, with_a_layer)
        assert 2047 in timed and max(timed) < 50_000
        if limit == "1T":
            assert 50_304 in sides(graphs) and 50_257 not in sides(graphs)
    assert tile_rows() and last_record().predicted_peak <= 1.5 * 1024 * MIB
    assert [len(calls(each, "run_in_tiles")) for each in graphs[:2]] == [1, 0]


@pytest.mark.slow
def test_explain_without_a_gpu_models_the_same_graph():
    with torch.device("meta"):
        gpt2 = transformers.GPT2LMHeadModel(
            transformers.GPT2Config(n_layer=2, vocab_size=1000, use_cache=False)
        )
        gpt2.loss_type = "ForCausalLM"

    def step(model, tokens):
        with torch.autocast("cuda", torch.bfloat16):
            return model(tokens, labels=tokens).loss

    for model in (gpt2.train(), llama(1000)):
        tokens = torch.zeros(8, 1024, dtype=torch.long)
        with mock.patch("torch.cuda.is_available", bool):
            frontiers = {
                each: torch_overlay.Target(backend=each).explain(step, model, tokens)
                for each in ("aot_eager", "inductor")
            }
        model, tokens = (
            on_the_gpu(model),
            empty(8, 1024, dtype=torch.long, grad=False),
        )
        for backend, frontier in frontiers.items():
            torch_overlay.apply(peak_limit="1T")
            partition(step, model, tokens, inductor=backend == "inductor")
            ratio = frontier.points[-1].peak / last_record().predicted_peak
            assert 0.95 <= ratio <= 1.1, (backend, ratio)

"""The emulated GPU itself, judged by the CPU and by CUDA's rules of order."""

import pytest

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import sdpa_kernel, SDPBackend


pytestmark = pytest.mark.usefixtures("emulated")
MIB = 2**20


def with_gradients(function, *inputs):
    inputs = [each.detach().requires_grad_() for each in inputs]
    result = function(*inputs)
    weights = torch.linspace(-1, 1, result.numel()).view_as(result).to(result)
    return [
        t.cpu().float() for t in (result, *torch.autograd.grad(result, inputs, weights))
    ]


@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION"])
@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_gives_the_cpus_values(kernel, is_causal):
    def attend(*heads):
        return F.scaled_dot_product_attention(*heads, is_causal=is_causal)

    heads = torch.randn(3, 2, 2, 21, 16).half()
    expected = with_gradients(attend, *heads.float())
    with sdpa_kernel(getattr(SDPBackend, kernel)):
        actual = with_gradients(attend, *heads.cuda())
    torch.testing.assert_close(actual, expected, rtol=0, atol=3e-3)


def count_of_signs(x):
    signs = x.detach().sign()
    return torch.histc(signs.int() if x.is_cuda else signs, 3, -1, 1)


@pytest.mark.parametrize(
    "layer",
    [
        lambda x, weight: F.rms_norm(x, [3, 3], weight[0, 0]),
        lambda x, weight: F.conv2d(x, weight, padding=1, groups=4),
        lambda x, weight: F.logsigmoid(x * weight[0]),
        lambda x, weight: x * weight[0] * count_of_signs(x),
    ],
    ids=["rms_norm", "depthwise", "logsigmoid", "histc"],
)
def test_other_kernels_that_only_cuda_has(layer):
    inputs = torch.randn(2, 4, 3, 3), torch.randn(4, 1, 3, 3)
    actual = with_gradients(layer, *(each.cuda() for each in inputs))
    torch.testing.assert_close(actual, with_gradients(layer, *inputs))


def test_attentions_backward_reads_what_its_forward_saved():
    q = torch.randn(1, 2, 32, 16).half().cuda().requires_grad_()
    result = F.scaled_dot_product_attention(q, q, q)
    (before,) = torch.autograd.grad(result.sum(), q, retain_graph=True)
    result.grad_fn._saved_logsumexp.data.add_(1)
    assert not torch.allclose(*torch.autograd.grad(result.sum(), q), before, atol=0.1)


def test_a_draw_follows_cudas_generator_alone():
    torch.manual_seed(1)
    state, on_cpu = torch.cuda.get_rng_state(), torch.get_rng_state()
    first, second = (torch.rand(9, device="cuda") for _ in range(2))
    assert not first.equal(second) and torch.get_rng_state().equal(on_cpu)
    torch.cuda.set_rng_state(state)
    assert torch.rand(9, device="cuda").equal(first)


def round_trip(left_out):
    """Each wait is one that offloading needs."""
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    host = torch.zeros(64, pin_memory=True)
    source, target = torch.zeros(2, 64, device="cuda")
    torch.cuda.synchronize()

    def wait(name, waiter, other):
        if name != left_out:
            waiter.wait_stream(other)

    source.fill_(1)
    wait("for the source", side, main)
    with torch.cuda.stream(side):
        host.copy_(source, non_blocking=True)
    wait("before the source is reused", main, side)
    source.fill_(2)
    earlier = target * 2
    wait("for the target's last reader", side, main)
    with torch.cuda.stream(side):
        target.copy_(host, non_blocking=True)
    wait("before the target is read", main, side)
    return (earlier + target).tolist()


def test_copies_with_all_their_waits_are_right():
    assert round_trip(None) == [1] * 64


@pytest.mark.parametrize(
    "left_out",
    [
        "for the source",
        "before the source is reused",
        "for the target's last reader",
        "before the target is read",
    ],
)
def test_a_missing_wait_gives_a_wrong_number(left_out):
    assert 1 not in round_trip(left_out)


@pytest.mark.parametrize("waits_for", ["event", "stream", "device"])
def test_the_host_sees_a_copy_only_once_it_has_waited(waits_for):
    host, source = torch.zeros(4, pin_memory=True), torch.ones(4, device="cuda")
    host.copy_(source, non_blocking=True)
    stream = torch.cuda.current_stream()
    owners = {"event": stream.record_event(), "stream": stream, "device": torch.cuda}
    assert not host.any()
    owners[waits_for].synchronize()
    assert host.all()


def test_a_copy_overlaps_a_kernel_on_another_stream(emulated, without_values):
    host = torch.empty(256 * MIB, dtype=torch.uint8, pin_memory=True)
    source = torch.empty_like(host, device="cuda")
    square = torch.empty(2**14, 2**14, dtype=torch.bfloat16, device="cuda")
    square @ square

    def seconds(stream):
        torch.cuda.synchronize()
        before = emulated.counts()
        with torch.cuda.stream(stream):
            host.copy_(source, non_blocking=True)
        square @ square
        torch.cuda.synchronize()
        assert (took := emulated.counts() - before).to_host == host.nbytes
        return took.now

    copying = host.nbytes / 25e9
    assert seconds(None) - seconds(torch.cuda.Stream()) == pytest.approx(copying, 0.01)


def test_each_device_has_its_own_memory(second_gpu, without_values):
    torch.cuda.empty_cache()
    (first, _), (second, _) = map(torch.cuda.mem_get_info, (0, 1))
    nearly_all = torch.empty(second - 64 * MIB, dtype=torch.uint8, device=second_gpu)
    assert torch.cuda.mem_get_info(0)[0] == first
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(128 * MIB, dtype=torch.uint8, device=second_gpu)
    del nearly_all
    torch.cuda.empty_cache()


def test_a_backward_crosses_devices(second_gpu):
    def step(x, weight):
        return (x.tanh().to(weight.device) @ weight).to(x.device, torch.float64)

    x, weight = torch.randn(2, 8, 8)
    actual = with_gradients(step, x.cuda(), weight.to(second_gpu))
    torch.testing.assert_close(actual, with_gradients(step, x, weight))


def test_each_device_has_its_own_generator(second_gpu):
    states = [torch.cuda.get_rng_state(each) for each in (0, 1)]
    first, second = (torch.rand(9, device=second_gpu) for _ in range(2))
    assert torch.cuda.get_rng_state(0).equal(states[0]) and not first.equal(second)


@pytest.mark.parametrize("rows", [1, 16, 2048])
@pytest.mark.parametrize("bits", ["nf4", "fp4", "int8"])
def test_a_quantized_layer_is_near_the_dense_one(bits, rows):
    from bitsandbytes.nn import Linear4bit, Linear8bitLt

    dense = nn.Linear(128, 64, False)
    layer = Linear8bitLt(128, 64, False, has_fp16_weights=False)
    if bits != "int8":
        layer = Linear4bit(128, 64, False, torch.float16, quant_type=bits)
    layer.load_state_dict(dense.state_dict())
    x = torch.randn(rows, 128)
    actual = with_gradients(layer.cuda(), x.half().cuda())
    for found, expected in zip(actual, with_gradients(dense, x)):
        assert (found - expected).norm() < 0.2 * expected.norm()


@pytest.mark.parametrize("name", ["AdamW8bit", "PagedAdamW8bit", "PagedAdamW32bit"])
def test_an_optimizer_of_bitsandbytes_is_near_pytorchs(name):
    import bitsandbytes

    def trained(optimizer):
        torch.manual_seed(0)
        weight = nn.Parameter(torch.zeros(2**17, device="cuda"))
        optimizer = optimizer([weight])
        for _ in range(3):
            weight.grad = torch.randn_like(weight)
            optimizer.step()
        return weight

    expected = trained(torch.optim.AdamW)
    error = trained(getattr(bitsandbytes.optim, name)) - expected
    assert error.norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_ligers_kernels_are_interpreted(dtype):
    from liger_kernel.transformers import functional as liger

    def fused(x, weight):
        normed = liger.liger_rms_norm(x, weight, 1e-6)
        return liger.liger_swiglu(normed, x * 2) + liger.liger_geglu(x + 1, x * 3)

    def plain(x, weight):
        gated = F.gelu(x + 1, approximate="tanh") * x * 3
        return F.silu(F.rms_norm(x, [24], weight, 1e-6)) * x * 2 + gated

    inputs = torch.randn(6, 24).to(dtype), torch.randn(24).to(dtype)
    actual = with_gradients(fused, *(each.cuda() for each in inputs))
    for found, expected in zip(actual, with_gradients(plain, *inputs)):
        assert (found - expected).norm() < 4 * torch.finfo(dtype).eps * expected.norm()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_inductors_kernels_are_interpreted(dtype, dynamic):
    def step(x, weight):
        hidden = F.gelu(F.layer_norm(x, [48]) @ weight).T.contiguous().sin()
        return hidden.log_softmax(-1) + hidden.logsumexp(0)

    inputs = torch.randn(1100, 48).to(dtype), torch.randn(48, 20).to(dtype) / 7
    expected = with_gradients(step, *(each.float() for each in inputs))
    compiled = torch.compile(step, dynamic=dynamic)
    actual = with_gradients(compiled, *(each.cuda() for each in inputs))
    most = 1e-5 if dtype == torch.float32 else 0.02
    assert all((a - b).norm() < most * b.norm() for a, b in zip(actual, expected))

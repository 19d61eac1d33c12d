"""The scratch of oneDNN's kernels, mostly in bf16, against the allocator."""

import pytest

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch_overlay._cli.probe import observe
from torch_overlay._graphs.costs import cpu_bf16
from torch_overlay._graphs.costs.call import call_of
from torch_overlay._graphs.costs.cpu_scratch import cpu_scratch
from torch_overlay._graphs.graph.sizes import Sizes
from torch_overlay._patching.seam import torch_release


aten = torch.ops.aten
IS_OLDER = torch_release() < (2, 13)  # than the oneDNN whose buffers are modelled
on_such_a_processor = pytest.mark.skipif(
    not cpu_bf16.multiplies_in_vectors(torch.bfloat16),
    reason="needs AVX-512 BF16 without AMX",
)


@pytest.fixture(params=[1, 4])
def threads(request):
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(1)


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


def predicted_and_measured(kernel, *tensors):
    graph = make_fx(kernel, tracing_mode="fake")(*tensors).graph
    node = next(node for node in graph.nodes if node.op == "call_function")
    call = call_of(node, Sizes())
    results = sum(each.bytes for each in call.results)
    measured = observe(lambda: kernel(*tensors))[0] - results
    return cpu_scratch(call, torch.get_num_threads()), measured


@on_such_a_processor
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    "rows, depth, columns",
    [(4096, 64, 64), (16, 256, 16), (24, 2048, 24), (1024, 4096, 64), (256, 600, 1024)],
)
def test_matmuls(rows, depth, columns, is_transposed, threads):
    left = zeros(depth, rows).T if is_transposed else zeros(rows, depth)
    predicted, measured = predicted_and_measured(
        lambda x, y: x @ y, left, zeros(depth, columns)
    )
    assert measured <= predicted
    assert IS_OLDER or predicted <= (1.1 if threads == 1 else 5) * measured


@on_such_a_processor
@pytest.mark.parametrize("shape", [(8, 2, 256, 12), (1, 1, 8, 128), (1, 4, 600, 64)])
def test_the_backward_of_attention(shape, threads):
    x = zeros(*shape)
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    predicted, measured = predicted_and_measured(
        lambda x, sums: backward(x, x, x, x, x, sums, 0.0, False),
        x,
        aten._scaled_dot_product_flash_attention_for_cpu(x, x, x)[1],
    )
    assert 0 < measured <= (1.03 if IS_OLDER else 1) * predicted


@pytest.mark.skipif(
    not cpu_bf16.convolves_in_vectors(torch.bfloat16),
    reason="needs AVX-512 without AMX",
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "weight, stride, dilation, is_transposed, groups",
    [
        ((128, 64, 3, 3), 1, 1, False, 1),
        ((16, 64, 1, 1), 1, 1, False, 1),
        ((24, 64, 3, 3), 2, 2, False, 1),
        ((24, 16, 3, 3), 1, 1, False, 4),
        ((64, 1, 3, 3), 2, 1, False, 64),
        ((64, 1, 5, 5), 1, 1, False, 64),
        ((64, 128, 3, 3), 2, 1, True, 1),
    ],
)
def test_convolutions(weight, stride, dilation, is_transposed, groups, layout, threads):
    x, w = zeros(2, 64, 14, 32).contiguous(memory_format=layout), zeros(*weight)
    padding = [weight[-1] // 2] * 2
    settings = [stride] * 2, padding, [dilation] * 2, is_transposed, [0, 0], groups

    def forward(x, w):
        return aten.convolution(x, w, None, *settings)

    def backward(y, x, w):
        return aten.convolution_backward(y, x, w, None, *settings, [True, True, False])

    for kernel, tensors in ((forward, (x, w)), (backward, (forward(x, w), x, w))):
        predicted, measured = predicted_and_measured(kernel, *tensors)
        assert predicted >= measured, kernel.__name__


@pytest.mark.parametrize("batch, length", [(1, 12799), (2, 12799), (1, 12800)])
def test_the_backward_of_a_strided_signal_in_fp32(batch, length, threads):
    x, w = torch.zeros(batch, 32, length), torch.zeros(32, 32, 3)
    settings = [2], [0], [1], False, [0], 1

    def backward(y, x, w):
        return aten.convolution_backward(y, x, w, None, *settings, [True, True, False])

    y = aten.convolution(x, w, None, *settings)
    predicted, measured = predicted_and_measured(backward, y, x, w)
    assert predicted >= 0.95 * measured


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize(
    "features, cap, expected",
    [
        ([], "", False),
        (["avx512_bf16"], "", True),
        (["avx512_bf16"], "avx512_core", False),
        (["avx512_bf16", "amx_tile"], "", False),
        (["avx512_bf16", "amx_tile"], "AVX512_CORE_BF16", True),
    ],
)
def test_other_processors_keep_their_rules(features, cap, expected, monkeypatch):
    monkeypatch.setattr(cpu_bf16, "_has", features.__contains__)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", cap)
    assert cpu_bf16.multiplies_in_vectors(torch.bfloat16) == expected
    assert not cpu_bf16.multiplies_in_vectors(torch.float32)

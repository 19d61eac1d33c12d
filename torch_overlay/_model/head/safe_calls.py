"""The calls that are known to be right on a tensor that has no values."""

import functools
from typing import Any

import torch


# They read what a tensor says of itself, or act on its place in autograd's graph.
_WITHOUT_OPS = frozenset(
    """
    shape size dim ndim ndimension numel nelement stride storage_offset dtype device
    layout itemsize nbytes element_size get_device names name output_nr dim_order
    is_contiguous is_floating_point is_complex is_signed is_cpu is_cuda is_meta is_mps
    is_xpu is_xla is_ipu is_mtia is_maia is_vulkan is_mkldnn is_nested is_quantized
    is_sparse is_sparse_csr is_conj is_neg is_inference is_leaf has_names volatile
    requires_grad requires_grad_ grad _grad grad_fn _grad_fn grad_dtype retains_grad
    retain_grad register_hook register_post_accumulate_grad_hook backward data _base
    _version _backward_hooks _post_accumulate_grad_hooks _is_view _cdata __len__
    __hash__ __dir__
    """.split()  # noqa: SIM905
)
# They run ops that have other names.
_THROUGH_OPS = frozenset(
    """
    float double half bfloat16 long int short char byte bool type cpu cuda T mT H mH
    __getitem__ __setitem__ __iter__ __reversed__ __contains__ __bool__ __float__
    __int__ __index__ __invert__ __neg__ __pos__ __abs__
    """.split()  # noqa: SIM905
)
_OPERATORS = (
    "add sub mul div truediv floordiv mod pow matmul and or xor eq ne lt le gt ge"
)
_PURE = frozenset(
    "cat cumsum logcumsumexp logsumexp mean neg square stack sum where".split()  # noqa: SIM905
)
# They are ops, but about memory.
_ABOUT_MEMORY = ("is_set_to", "set_", "is_pinned", "pin_memory", "record_stream")
# Their functions are written with tensors' own methods and ops.
_MODULES = ("torch.nn.functional", "torch.functional", "torch.autograd")


def needs_no_values(func: Any) -> bool:
    """Anything else may reach the tensor's memory without the dispatcher."""
    if isinstance(func, (torch._ops.OperatorBase, torch._ops.OpOverloadPacket)):
        return True
    return getattr(func, "__module__", None) in _MODULES or _is_known(name_of(func))


def only_reads(func: Any) -> bool:
    """Say whether its result is surely new, and its operands stay as they are."""
    is_torchs = (getattr(func, "__module__", None) or "torch").startswith("torch")
    return is_torchs and _is_pure(name_of(func))


@functools.cache
def _is_pure(name: str) -> bool:
    if name.startswith("__"):
        return name.strip("_").removeprefix("r") in _OPERATORS.split()
    packet = getattr(torch.ops.aten, name, None)
    if name in _PURE or not isinstance(packet, torch._ops.OpOverloadPacket):
        return name in _PURE
    ops = [getattr(packet, each) for each in packet.overloads()]
    # A composite op may return its operand, as ``positive`` does.
    is_composite = torch._C.DispatchKey.CompositeImplicitAutograd
    pointwise = [each for each in ops if torch.Tag.pointwise in each.tags]
    is_own = pointwise and not pointwise[0].has_kernel_for_dispatch_key(is_composite)
    return bool(is_own) and not name.endswith("_")


def name_of(func: Any) -> str:
    """A property's getter and setter are named for their property."""
    name = getattr(func, "__name__", "")
    if name not in ("__get__", "__set__", "__delete__"):
        return name
    owner = func.__self__
    return getattr(getattr(owner, "fget", owner), "__name__", "")


@functools.cache
def _is_known(name: str) -> bool:
    if name in _WITHOUT_OPS or name in _THROUGH_OPS:
        return True
    if name.startswith("__"):
        forms = ("", "r", "i")
        return name.strip("_") in {f + op for op in _OPERATORS.split() for f in forms}
    return name not in _ABOUT_MEMORY and hasattr(torch.ops.aten, name)

"""What a tape must know of an op, read once from its schema and tags."""

import enum
import functools
import operator
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _dispatch_tls_local_exclude_set, _dispatch_tls_local_include_set
from torch._library import custom_ops

from .._runtime.callbacks import keys_named


# Their ops are known to make no collective. No trial could show that, so on several
# ranks any other library's native op runs once.
KERNEL_LIBRARIES = (
    "bitsandbytes",
    "flash_attn",
    "flash_attn_3",
    "torchao",
    "torchvision",
)
_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional", "symm_mem", "fsdp")
# A schema with any other type may be given a communicator, or an object with state.
_PLAIN_TYPES = re.compile(
    r"(Optional\[|List\[)*(Tensor|(Sym)?[Ii]nt|float|bool|number|str|Device|Generator)\]*"
)
# They alias an operand, though their schemas do not say so.
_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift_fresh")
_BACKENDS = ("CPU", "CUDA", "CompositeExplicitAutograd")
_CHANGE_STORAGE = ("resize_", "resize_as_", "set_")
_HAVE_HIDDEN_STATE = (
    "_cudnn_rnn",
    "miopen_rnn",
    "record_stream",
    "_efficientzerotensor",
)
# On a GPU they add with atomics, so two runs round differently.
UNORDERED_SUMS = (
    *("index_add", "index_put", "_index_put_impl", "index_reduce", "put", "cumsum"),
    *("scatter_add", "scatter_reduce", "_embedding_bag", "bincount"),
)
# Autocast has no rule for them, and so reaches the ops within.
CALL_MATMULS = {"linalg_pinv": "atol_rtol_tensor", "_trilinear": "default"}
# With numbers for their other operands, a second run changes nothing.
IDEMPOTENT = ("clamp_", "clamp_min_", "clamp_max_", "relu_", "abs_", "sign_")
_CONVOLUTIONS = ("conv", "cudnn_conv")
_ALLOCATIONS = (
    "empty",
    "empty_like",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
)

# Their Python bindings take the same arguments, and are quicker than a boxed call.
_BOUND = {
    **{
        f"aten.{n}.default": getattr(torch._C.TensorBase, n)
        for n in ("view", "t", "unsqueeze", "expand", "permute")
    },
    **{
        f"aten.{n}.default": getattr(torch, n)
        for n in ("mm", "bmm", "addmm", "neg", "rsqrt", "cat")
    },
    "aten.transpose.int": torch.transpose,
    "aten.add.Tensor": torch.add,
    "aten.mul.Tensor": torch.mul,
}

# A mode turns these off, so a ``conj()`` within a kernel would do nothing.
_LAZY = keys_named("Conjugate", "Negative", "ZeroTensor")
# A kernel in Python may use ``torch.func`` too.
FOR_PYTHON = _LAZY | keys_named(
    *("FuncTorchBatched", "FuncTorchVmapMode", "FuncTorchGradWrapper"),
    *("FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode"),
)

# An argument's position and name.
Formal = tuple[int, str]


class Insides(enum.Enum):
    """Of an op whose kernel is Python, and whose library is not a known one."""

    UNEXAMINED = enum.auto()
    OPEN = enum.auto()  # to the tape
    HIDDEN = enum.auto()


@dataclass(frozen=True, eq=False, slots=True)
class OpFacts:
    name: str
    call: Any
    is_view: bool = False
    is_pure: bool = False
    is_collective: bool = False
    is_unordered: bool = False
    allocates: bool = False  # and leaves the values unset
    writes: tuple[Formal, ...] = ()
    is_in_place: bool = False  # all that it returns are operands
    draws: bool = False
    dropout: Formal | None = None  # with a probability of 0, it draws nothing
    generator: Formal | None = None
    causal: Formal | None = None  # of attention, which then takes half the time
    call_with_generator: Any = None
    is_foreign: bool = False  # so its kernel may call ops that autocast acts on
    is_plain: bool = False  # pure, and none of the rest
    makes_one: bool = False  # new tensor, and nothing else
    is_unknown: bool = False  # only its schema and a trial say that it is pure
    may_exchange: bool = False  # tensors with other ranks, for all that is known
    has_a_fake: bool = False  # by which its library lets a compiler run it again
    insides: Insides | None = None
    is_composite: bool = False  # which a tape meets only within an opened op
    own_autocasts: tuple[str, ...] = ()  # the devices for which it has a rule
    is_launch: bool = False  # of a Triton kernel
    multiplies: bool = False  # matrices, in such a kernel


@functools.cache
def facts_of(op: Any) -> OpFacts:
    if not isinstance(op, torch._ops.OpOverload):
        return OpFacts(str(op), op)
    schema, call = op._schema, _BOUND.get(str(op), op._op)
    library, _, name = schema.name.partition("::")
    has_kernel = functools.partial(has_a_kernel, op)
    is_composite = has_kernel("CompositeImplicitAutograd")
    is_composite &= not any(map(has_kernel, _BACKENDS))
    if name == "_neg_view":  # its flag is not in a view's strides
        return OpFacts(name, call, writes=((0, "self"),), is_in_place=True)
    changes_view = torch.Tag.inplace_view in op.tags and name not in _CHANGE_STORAGE
    if op.is_view or changes_view or name in _VIEWS or library in ("prim", "profiler"):
        return OpFacts(name, call, is_view=True, is_composite=is_composite)
    formals = {
        each.name: (place, each.name) for place, each in enumerate(schema.arguments)
    }
    is_collective = library in _COLLECTIVES or "group_name" in formals
    # Neither collectives nor batch norms declare what they write.
    writes = tuple(
        formals[each.name]
        for each in schema.arguments
        if (each.alias_info and each.alias_info.is_write)
        or each.name.startswith("running_")
        or is_collective
    )
    is_foreign = library != "aten"
    # The hub's builds have names such as _flash_attn_9e27194.
    may_exchange = is_foreign and not library.lstrip("_").startswith(KERNEL_LIBRARIES)
    is_python = is_foreign and not is_collective and _has_a_python_kernel(op)
    is_examined = is_python and library not in KERNEL_LIBRARIES
    is_functional = is_foreign and not is_collective and _has_a_plain_schema(op, writes)
    is_pure = not is_foreign or (is_functional and not is_examined)
    is_pure &= name not in (*_CHANGE_STORAGE, *_HAVE_HIDDEN_STATE)
    draws = torch.Tag.nondeterministic_seeded in op.tags or "dropout_p" in formals
    draws |= is_foreign and "generator" in formals
    generator, seeded = formals.get("generator"), op
    if draws and generator is None and (twin := _overload_with_a_generator(op)):
        generator, seeded = (len(twin._schema.arguments), "generator"), twin
    is_unordered, allocates = name.rstrip("_") in UNORDERED_SUMS, name in _ALLOCATIONS
    if str(op) not in _BOUND and torch.Tag.pointwise not in op.tags:
        call = functools.partial(with_keys, FOR_PYTHON if is_examined else _LAZY, call)
    is_special = writes or draws or is_unordered or allocates or is_foreign
    devices = ("cpu", "cuda") if is_foreign else ()
    return OpFacts(
        schema.name if is_foreign else name,
        call,
        is_unknown=is_foreign and library not in KERNEL_LIBRARIES,
        may_exchange=may_exchange,
        has_a_fake=is_functional and _has_a_fake(op),
        insides=Insides.UNEXAMINED if is_examined else None,
        is_composite=is_composite,
        own_autocasts=tuple(e for e in devices if has_kernel(f"Autocast{e.upper()}")),
        is_pure=is_pure,
        is_collective=is_collective,
        is_unordered=is_unordered,
        allocates=allocates,
        writes=writes,
        is_in_place=bool(writes) and all(each.alias_info for each in schema.returns),
        draws=draws,
        dropout=formals.get("dropout_p") or formals.get("dropout"),
        generator=generator,
        causal=formals.get("is_causal") or formals.get("causal"),
        call_with_generator=seeded._op,
        makes_one=library == "aten"
        and [str(r.type) for r in schema.returns] == ["Tensor"],
        is_foreign=is_foreign,
        is_plain=is_pure and not (is_special or name in CALL_MATMULS),
    )


def has_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def has_a_kernel(op: Any, key: str) -> bool:
    is_dispatched = torch._C._dispatch_has_kernel(op.name())
    return is_dispatched and torch._C._dispatch_has_kernel_for_dispatch_key(
        op.name(), key
    )


def _has_a_python_kernel(op: Any) -> bool:
    path = op.name().replace("::", "/")
    return any(f"{path}/{each}" in torch.library._impls for each in ("", *_BACKENDS))


def _has_a_fake(op: Any) -> bool:
    """``custom_op`` gives each op one, which raises until the library has set it."""
    if (defined := custom_ops.OPDEFS.get(op.name())) is None:
        return has_a_kernel(op, "Meta")
    return defined._abstract_fn is not None or not op._schema.returns


def _has_a_plain_schema(op: Any, writes: tuple[Formal, ...]) -> bool:
    """An op that takes no tensor, or gives none, is there for some other effect."""
    given, results = (
        [str(each.type) for each in formals]
        for formals in (op._schema.arguments, op._schema.returns)
    )
    gives = writes or any("Tensor" in each for each in results)
    takes = any("Tensor" in each for each in given)
    return bool(gives) and takes and all(map(_PLAIN_TYPES.fullmatch, given + results))


def with_keys(wanted: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call it with these dispatch keys no longer excluded."""
    keys = _dispatch_tls_local_include_set(), _dispatch_tls_local_exclude_set() - wanted
    with torch._C._ForceDispatchKeyGuard(*keys):
        return call(*args, **kwargs)


def with_the_callers_autocast(facts: OpFacts, is_cached: bool = True) -> OpFacts:
    """A mode turns autocast off, which would have reached the ops inside this one."""
    with torch._C._RestorePythonTLSSnapshot():  # type: ignore[attr-defined]
        kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
        reached = (each for each in kinds if each not in facts.own_autocasts)
        casts = tuple((each, torch.get_autocast_dtype(each)) for each in reached)
    under = _under_autocast if is_cached else _under_autocast.__wrapped__
    return under(facts, casts) if casts else facts


@functools.cache
def _under_autocast(facts: OpFacts, casts: Any) -> OpFacts:
    def under(function: Any, *args: Any, **kwargs: Any) -> Any:
        # torch.autocast would also clear the script's cache of casts as it ends.
        earlier = [(kind, torch.get_autocast_dtype(kind)) for kind, _ in casts]
        _set_autocast(casts, True)
        try:
            return function(*args, **kwargs)
        finally:
            _set_autocast(earlier, False)

    return replace(
        facts,
        call=functools.partial(under, facts.call),
        call_with_generator=functools.partial(under, facts.call_with_generator),
    )


def _set_autocast(casts: Any, is_on: bool) -> None:
    for kind, dtype in casts:
        torch.set_autocast_enabled(kind, is_on)
        torch.set_autocast_dtype(kind, dtype)


def rounds_by_thread(device: torch.device, names: Iterable[str]) -> bool:
    """Say whether ops of these names may give other bits on autograd's thread.

    cuDNN's benchmark times its algorithms anew in each thread, and may pick another.
    """
    is_timed = device.type == "cuda" and torch.backends.cudnn.benchmark
    return is_timed and any(
        each.lstrip("_").startswith(_CONVOLUTIONS) for each in names
    )


def argument(formal: Formal, args: Any, kwargs: Any) -> Any:
    """The dispatcher leaves out arguments that have their default values."""
    return args[formal[0]] if formal[0] < len(args) else kwargs.get(formal[1])


def call_unprofiled(op: Any, args: Any, kwargs: Any) -> Any:
    """The script's profiler has seen the op, and would count its FLOPs again."""
    return with_keys(_LAZY, _unprofiled, op, args, kwargs)


def _unprofiled(op: Any, args: Any, kwargs: Any) -> Any:
    tensors = [each for each in args if isinstance(each, torch.Tensor)]
    formals = op._schema.arguments
    has_scalars = any(
        str(formal.type) == "Tensor" and isinstance(given, (int, float, complex))
        for formal, given in zip(formals, args)
    )
    if has_scalars or not tensors or any(each.name == "device" for each in formals):
        # These cannot be redispatched. The ops that they call go unseen too.
        torch.autograd._enable_record_function(False)
        try:
            return op(*args, **kwargs)
        finally:
            torch.autograd._enable_record_function(True)
    keys = functools.reduce(operator.or_, map(torch._C._dispatch_keys, tensors))
    backends = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    return op.redispatch(keys & backends, *args, **kwargs)


def _overload_with_a_generator(op: Any) -> Any:
    own = op._overloadname
    name = "generator" if own == "default" else f"{own}_generator"
    return getattr(op._overloadpacket, name, None)

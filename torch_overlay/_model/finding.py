"""Finding a model's repeated blocks and its head, by structure alone."""

import inspect
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any

from torch import nn
from torch._dynamo.eval_frame import OptimizedModule
from torch.jit import ScriptModule
from torch.nn.parallel import DataParallel, DistributedDataParallel

from .._graphs.rewrites.seeds import LONE_HEAD_WIDENING


_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_WRAPPERS = (DistributedDataParallel, DataParallel)
_FEWEST_CLASSES = 512  # of a head


def blocks_in(model: nn.Module) -> list[nn.Module]:
    """Return the outermost members of containers that repeat and are not mere stages.

    A type repeats if the model has two of it. Its members may differ in width. A lone
    layer in a list of such blocks is one too.
    """
    adapters = set(_adapters_of_heads(model))
    members = [each for module in model.modules() for each in _members(module)]
    members = [each for each in members if each not in adapters]
    types = Counter(map(_type_of, members))
    kinds = {each: kind_of(each) for each in members if types[_type_of(each)] > 1}
    twins = Counter(kinds[each] for each in members if each in kinds)
    has_twins = {_type_of(each) for each, kind in kinds.items() if twins[kind] > 1}

    def is_stage(module: nn.Module) -> bool:
        if _type_of(module) not in has_twins:
            return any(each in kinds for each in module.modules() if each is not module)
        # Experts are shallow, and belong with their router.
        inner = (m for child in (module, *module.children()) for m in _members(child))
        deep = Counter(kinds[m] for m in inner if m in kinds and _height(m) > 1)
        return max(deep.values(), default=0) > 1

    def search(module: nn.Module) -> Iterator[nn.Module]:
        own = {
            each for each in module.children() if each in kinds and not is_stage(each)
        }
        for child in module.children():
            inner = [child] if child in own else list(search(child))
            is_among_them = own and isinstance(module, nn.ModuleList) and not inner
            yield from [child] if is_among_them and _may_be_a_block(child) else inner

    return list(dict.fromkeys(search(model)))


def lone_layers_in(module: nn.Module, blocks: set[nn.Module]) -> Iterator[nn.Module]:
    """Yield the outermost modules beside the blocks that could run as one does."""
    for child in (each for each in module.children() if each not in blocks):
        if blocks.isdisjoint(child.modules()) and _may_be_a_block(child):
            yield child
        else:
            yield from lone_layers_in(child, blocks)


def owners_of(blocks: list[nn.Module], model: nn.Module) -> Iterator[nn.Module]:
    """Yield the modules whose own forward may run code between two of the blocks."""
    known = set(blocks)

    def holds_one(module: nn.Module) -> bool:
        inner = (m for m in module.children() if isinstance(m, _CONTAINERS))
        return any(m in known for m in module.children()) or any(map(holds_one, inner))

    for each in model.modules():
        is_called = not isinstance(each, (nn.ModuleList, nn.ModuleDict))
        if is_called and each not in known and holds_one(each):
            yield each


def whole(model: nn.Module) -> list[nn.Module]:
    """Return what to compile of a model with no repeated blocks."""
    while isinstance(model, _WRAPPERS):
        model = model.module
    if not is_composite(model):
        return []
    if is_compiled_by_the_script(model):
        return [model]
    if not any(map(has_a_head, model.children())):
        return [model]
    # A compiled model would make its logits, so the head stays out if it can.
    parts = [each for each in parts_in(model) if not has_a_head(each)]
    return parts if parts or is_mostly_logits(model) else [model]


def parts_in(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the children that are worth compiling alone, looking into containers."""
    for child in module.children():
        if isinstance(child, (nn.ModuleList, nn.ModuleDict)):
            yield from parts_in(child)
        elif is_composite(child):
            yield child


def kind_of(module: nn.Module) -> Hashable:
    """Modules of one kind can share a compile."""
    parameters = module.named_parameters()
    return _type_of(module), tuple(
        (name, None if nn.parameter.is_lazy(each) else each.shape, each.requires_grad)
        for name, each in parameters
    )


def is_head(module: nn.Module) -> bool:
    is_linear = inspect.getattr_static(type(module), "forward") is nn.Linear.forward
    return is_linear and _widens(module.in_features, module.out_features)


def tables_in(module: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """Yield its own parameters that have the shape of a head's weight."""
    for name, each in module.named_parameters(recurse=False):
        shape = () if nn.parameter.is_lazy(each) else each.shape
        if len(shape) == 2 and _widens(*sorted(shape)):
            yield name, each


def is_composite(module: nn.Module) -> bool:
    """Say whether it has weights and more than one of PyTorch's own layers."""
    if next(module.parameters(), None) is None or isinstance(module, ScriptModule):
        return False
    owner = next(each for each in type(module).__mro__ if "forward" in vars(each))
    is_own = not owner.__module__.startswith("torch.nn.")
    return is_own or any(name != "parametrizations" for name in module._modules)


def is_compiled_by_the_script(module: nn.Module) -> bool:
    return (
        isinstance(module, OptimizedModule)
        or vars(module).get("_compiled_call_impl") is not None
        or uncompiled_forward(module) is not None
    )


def uncompiled_forward(module: nn.Module) -> object:
    """Return what the script gave to ``torch.compile`` to get this forward."""
    forward = vars(module).get("forward")
    # Its attributes are no proof, since functools.wraps copies them to any wrapper.
    code = getattr(forward, "__code__", None)
    is_dynamos = code and code.co_filename == inspect.getfile(OptimizedModule)
    if not is_dynamos or getattr(forward, "_torchdynamo_disable", False):
        return None
    return getattr(forward, "_torchdynamo_orig_callable", None)


def has_a_head(module: nn.Module) -> bool:
    """True of a head, and of the wrapper that puts an adapter beside one."""
    children = list(module.children())
    is_adapted = any(isinstance(each, nn.ModuleDict) for each in children)
    return is_head(module) or (is_adapted and any(map(is_head, children)))


def is_mostly_logits(model: nn.Module) -> bool:
    """Say whether its widest layers outweigh the others, and feed none of them."""
    layers = [each for each in model.modules() if isinstance(each, nn.Linear)]
    classes = max(each.out_features for each in layers)
    others = sum(each.out_features for each in layers if each.out_features < classes)
    return others < classes and all(each.in_features < classes for each in layers)


def _may_be_a_block(module: nn.Module) -> bool:
    """Heads and embeddings have ways of their own."""
    if isinstance(module, (nn.ModuleList, nn.ModuleDict)) or not is_composite(module):
        return False
    return not any(
        is_head(each)
        or isinstance(each, nn.Embedding)
        or is_compiled_by_the_script(each)
        for each in module.modules()
    )


def _adapters_of_heads(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the adapters beside a head, such as LoRA's, which are not blocks."""
    for module in model.modules():
        if any(map(is_head, module.children())):
            named = (m for m in module.children() if isinstance(m, nn.ModuleDict))
            yield from (m for each in named if len(each) == 1 for m in each.values())


def _widens(width: Any, classes: Any) -> bool:
    return classes >= max(LONE_HEAD_WIDENING * width, _FEWEST_CLASSES)


def _members(module: nn.Module) -> list[nn.Module]:
    """Return a container's composite members, each as often as it is held."""
    if not isinstance(module, _CONTAINERS):
        return []
    held = (_unsharded(each) for each in module._modules.values() if each is not None)
    lists = (nn.ModuleList, nn.ModuleDict)
    return [m for m in held if not isinstance(m, lists) and is_composite(m)]


def _unsharded(module: nn.Module) -> nn.Module:
    """FSDP1's wrapper makes collectives. The module inside it has its weights."""
    inner = module._modules.get("_fsdp_wrapped_module")
    return module if inner is None else inner


def _type_of(module: nn.Module) -> Any:
    if isinstance(module, nn.Sequential):
        return type(module), *map(type, module)
    return type(module)


def _height(module: nn.Module) -> int:
    """Return the depth of the module's tree, without adapters' containers."""
    inner = (m for m in module.children() if not isinstance(m, nn.ModuleDict))
    return 1 + max((_height(m) for m in inner if m._modules), default=0)

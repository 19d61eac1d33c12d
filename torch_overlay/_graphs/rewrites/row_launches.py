"""Turning a Triton launch with a program for each row into an op on any rows.

The op names its kernel as Python imports it, since a cached graph outlives the numbers
that Dynamo gives to kernels.
"""

import functools
import json
import operator
import pkgutil
import sys
from typing import Any, NamedTuple

import torch
from torch import fx, Tensor
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

from ..graph.nodes import base_of
from ..graph.ops import op_name
from ..kernels.kernel_rows import row_steps
from ..kernels.kernel_walk import kernel_within
from .editor import Editor
from .formulas import Equality, formula, product, shape_of


NAME = "torch_overlay::launch_on_rows"
_LAUNCH = "higher_order::triton_kernel_wrapper_functional"
_PLAIN = bool, int, float, str, type(None)


class _Launch(NamedTuple):
    kernel: str  # as in "module:name"
    digest: str  # of its source
    grid: list[int]  # beyond the rows
    constants: dict[str, Any]  # a Triton type is a list that holds its name
    given: list[str]  # the parameters that take the op's tensors
    written: dict[str, tuple[int, str]]  # with the width and the type of each


@torch.library.custom_op(
    NAME,
    mutates_args=(),
    schema="(Tensor[] rows, Tensor[] shared, str text) -> Tensor[]",
)
def _run(rows: list[Tensor], shared: list[Tensor], text: str) -> list[Tensor]:
    launch, language = _parsed(text), sys.modules["triton.language"]
    given: dict[str, Any] = {
        name: language.dtype(*value) if isinstance(value, list) else value
        for name, value in launch.constants.items()
    }
    given |= zip(launch.given, (each.contiguous() for each in (*rows, *shared)))
    made = _results(rows, shared, text)
    for name, result in zip(launch.written, made):
        given[name] = result.copy_(given[name]) if name in given else result
    with torch.cuda.device_of(rows[0]):
        _kernel(launch.kernel, launch.digest)[(len(rows[0]), *launch.grid)](**given)
    return made


def _results(rows: list[Tensor], shared: list[Tensor], text: str) -> list[Tensor]:
    return [
        rows[0].new_empty(rows[0].shape[0], width, dtype=getattr(torch, dtype))
        for width, dtype in _parsed(text).written.values()
    ]


_run.register_fake(_results)
OP = torch.ops.torch_overlay.launch_on_rows.default


def open_launches(editor: Editor) -> None:
    """Replace each launch that is shown to keep rows apart."""
    for node in [each for each in editor.graph.nodes if op_name(each) == _LAUNCH]:
        if "recompute" not in node.meta and (found := _read(editor, node)):
            _replace(editor, node, *found)


def _read(editor: Editor, node: fx.Node) -> tuple[_Launch, dict[str, int]] | None:
    """Return the launch, still with no tensors, and the width of each one's rows."""
    call: Any = node.kwargs
    wrapper = kernel_side_table.get_kernel(call["kernel_idx"])
    configs, kernel = getattr(wrapper, "configs", []), kernel_within(wrapper)
    # An autotuner would choose anew for a tile, and may skip a config that cannot run.
    if configs[1:] or call.get("tma_descriptor_metadata") or not _is_named(kernel):
        return None
    tensors = {name: each for name, each in call["kwargs"].items() if _is_tensor(each)}
    given = kernel_side_table.get_constant_args(call["constant_args_idx"])
    given = given | call["kwargs"] | (configs[0].all_kwargs() if configs else {})
    constants = {name: _plain(given[name]) for name in given if name not in tensors}
    count, *grid = map(formula, call["grid"][0])
    if not all(
        isinstance(each, (*_PLAIN, list)) for each in (*constants.values(), *grid)
    ):
        return None
    widths = row_steps(kernel, tensors.keys(), constants)
    if not widths or not all(widths[each] for each in call["tensors_to_clone"]):
        return None
    same = Equality(editor.fake_mode.shape_env)
    for name, each in tensors.items():
        value, wanted = each.meta["val"], count * widths[name]
        stored = formula(value.untyped_storage().nbytes())
        # A view may have a neighbour's row just beyond its end.
        is_whole = same(
            (product(shape_of(each)), stored), (wanted, wanted * value.itemsize)
        )
        if not editor.is_contiguous(each) or (widths[name] and not is_whole):
            return None
    return _Launch(_name_of(kernel), kernel.cache_key, grid, constants, [], {}), widths


def _replace(
    editor: Editor, node: fx.Node, launch: _Launch, widths: dict[str, int]
) -> None:
    call: Any = node.kwargs
    tensors, written = call["kwargs"], call["tensors_to_clone"]
    blank = [each for each in written if "empty" in op_name(base_of(tensors[each]))]
    rows = [e for e in tensors if widths.get(e) and e not in blank]
    shared = [e for e in tensors if widths.get(e) == 0]
    if not rows:
        return
    dtypes = {
        e: str(tensors[e].meta["val"].dtype).removeprefix("torch.") for e in written
    }
    launch = launch._replace(
        given=rows + shared, written={e: (widths[e], dtypes[e]) for e in written}
    )
    editor.anchor, count = node, formula(call["grid"][0][0])
    flat = [editor.view(tensors[each], [count, widths[each]]) for each in rows]
    op = editor.emit(OP, flat, [tensors[each] for each in shared], json.dumps(launch))
    made = {
        user: editor.emit(operator.getitem, op, written.index(user.args[1]))
        for user in node.users
    }
    made = {user: editor.view(new, shape_of(user)) for user, new in made.items()}
    for user, new in made.items():
        editor.replace(user, new)


def _is_tensor(item: Any) -> bool:
    return isinstance(item, fx.Node) and isinstance(item.meta["val"], Tensor)


def _plain(constant: Any) -> Any:
    """Return what JSON can hold of it, or else something that it cannot."""
    language = sys.modules["triton.language"]
    if isinstance(constant, language.constexpr):
        constant = constant.value
    if type(constant) is language.dtype:
        return [constant.name]
    return tuple(constant) if isinstance(constant, list) else formula(constant)


def _name_of(kernel: Any) -> str:
    return f"{kernel.fn.__module__}:{kernel.fn.__qualname__}"


def _is_named(kernel: Any) -> bool:
    try:
        return bool(_kernel(_name_of(kernel), kernel.cache_key).fn is kernel.fn)
    except (AttributeError, ImportError, ValueError):  # it is made inside a function
        return False


@functools.cache
def _kernel(name: str, digest: str) -> Any:
    """By the digest, a graph keeps its kernel when a notebook defines the name anew."""
    return kernel_within(pkgutil.resolve_name(name))


@functools.lru_cache(256)
def _parsed(text: str) -> _Launch:
    return _Launch(*json.loads(text))

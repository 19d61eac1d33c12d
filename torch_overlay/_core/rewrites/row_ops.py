"""How each kind of op acts on a tile. One not shown to be row-wise is refused."""

import operator
from typing import Any

import torch
from torch import fx, Tensor
from torch.utils.checkpoint import CheckpointPolicy

from ..graph.ops import argument, op_name
from ..rules.draws import is_random
from .editor import CannotTile
from .loop import Loop
from .program import Result, ROWS, Value
from .regions import is_flip, is_zero, MATMULS, product, shape_of
from .tile_kernels import summing_dtype
from .totals import reduced_dims


_ATEN = torch.ops.aten


def _names(text: str) -> frozenset[str]:
    return frozenset(name if "::" in name else f"aten::{name}" for name in text.split())


RESHAPES = _names("view _unsafe_view reshape squeeze unsqueeze clone detach alias")
_ELEMENT_WISE = _names(
    "_to_copy prims::convert_element_type prims::fma where masked_fill xlogy "
    "zeros_like ones_like full_like"
)
_ALONG_A_DIMENSION = _names(
    "sum mean amax amin max min argmax argmin logsumexp topk "
    "any all gather scatter scatter_add "
    "_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data"
)
_FILLS = {"aten::zeros": 0, "aten::new_zeros": 0, "aten::ones": 1, "aten::new_ones": 1}
_SLICES = _names("slice slice_backward slice_scatter")


def translate(loop: Loop, node: fx.Node) -> None:
    name = op_name(node)
    if is_random(node) or node.is_impure():
        raise CannotTile(f"{name} is random or has effects")
    if node.meta.get("recompute") == CheckpointPolicy.MUST_SAVE:
        raise CannotTile(f"{node.name} is marked to be saved")
    if name in MATMULS:
        _matmul(loop, node)
    elif name == "aten::sum" and _is_total(loop, node):
        _sum_of_rows(loop, node)
    elif not is_flip(node):
        loop.values[node] = _row_wise(loop, node, name)


def _row_wise(loop: Loop, node: fx.Node, name: str) -> Value:
    source: Any = node.args[0]
    if node.target is operator.getitem and source in loop.values:
        return loop.step(operator.getitem, loop.values[source], node.args[1])
    if name in RESHAPES:
        return _reshape(loop, node, source)
    if name == "aten::expand":
        spread = _broadcast(loop, source, node, always_rows=True)
        return loop.step(_ATEN.expand.default, spread, [-1, *_rest(loop, node)])
    if name in _FILLS or name in ("aten::full", "aten::new_full"):
        return _fill(loop, node, _FILLS.get(name, argument(node, "fill_value")))
    if name in _SLICES:
        return _slice(loop, node, name)
    if name == "aten::constant_pad_nd":
        return _pad(loop, node, source)
    if name in ("aten::nll_loss_forward", "aten::nll_loss_backward"):
        return _likelihood(loop, node)
    if name in _ELEMENT_WISE or torch.Tag.pointwise in getattr(node.target, "tags", ()):
        return _element_wise(loop, node)
    if _is_one_hot(loop, node):
        return _one_hot(loop, node)
    if name in _ALONG_A_DIMENSION:
        return _along_a_dimension(loop, node)
    raise CannotTile(f"{name or node.name} is not known to work row by row")


def _leading(loop: Loop, node: fx.Node) -> list[Any]:
    return shape_of(node)[: loop.region.lead(shape_of(node))[0]]


def _rest(loop: Loop, node: fx.Node) -> list[int]:
    return list(map(int, shape_of(node)[len(_leading(loop, node)) :]))


def _own_rows(loop: Loop, node: fx.Node) -> Value:
    return loop.rows(node, _leading(loop, node))


def _call(
    loop: Loop, node: fx.Node, operand: Any, op: Any = None, **changed: Any
) -> Value:
    """Repeat a call, with ``operand(name, node)`` for each node that it reads."""
    args, kwargs = [], {}
    for parameter in node.target._schema.arguments:  # type: ignore[union-attr]
        value = changed.get(parameter.name, argument(node, parameter.name))
        if isinstance(value, fx.Node):
            value = operand(parameter.name, value)
        elif isinstance(value, (list, tuple)) and any(
            isinstance(v, fx.Node) for v in value
        ):
            raise CannotTile(f"{node.name} takes a list of tensors or dynamic sizes")
        if not parameter.kwarg_only:
            args.append(value)
        elif parameter.name in node.kwargs and parameter.name != "memory_format":
            kwargs[parameter.name] = value
    return loop.step(op or node.target, *args, like=node, **kwargs)


def _reshape(loop: Loop, node: fx.Node, source: fx.Node) -> Value:
    is_same_data = node.meta["val"].dtype == source.meta["val"].dtype
    if not is_same_data or not loop.region.same(
        product(_leading(loop, node)), product(_leading(loop, source))
    ):
        raise CannotTile(f"{node.name} mixes rows")
    value, rest = _own_rows(loop, source), _rest(loop, node)
    if rest == _rest(loop, source):
        return value
    return loop.step(_ATEN.reshape.default, value, [-1, *rest], like=node)


def _fill(loop: Loop, node: fx.Node, number: Any) -> Value:
    if isinstance(number, fx.Node):
        raise CannotTile(f"{node.name} is filled with a dynamic number")
    value, shape = node.meta["val"], [ROWS, *_rest(loop, node)]
    return loop.step(
        _ATEN.full.default,
        shape,
        number,
        like=node,
        dtype=value.dtype,
        device=value.device,
    )


def _pad(loop: Loop, node: fx.Node, source: fx.Node) -> Value:
    ends, within = argument(node, "pad"), 2 * len(_rest(loop, source))
    if any(ends[within:]):
        raise CannotTile(f"{node.name} pads across rows")
    return _call(loop, node, lambda _, each: _own_rows(loop, each), pad=ends[:within])


def _is_one_hot(loop: Loop, node: fx.Node) -> bool:
    """True of one number for each row, scattered over zeros."""
    if node.target is not _ATEN.scatter.value:
        return False
    base, dim, index, number = node.args
    return (
        is_zero(base)
        and not isinstance(number, fx.Node)
        and len(_rest(loop, node)) == 1
        and dim in (-1, len(shape_of(node)) - 1)
        and loop.region.same(shape_of(index), [*_leading(loop, node), 1])  # type: ignore[arg-type]
    )


def _one_hot(loop: Loop, node: fx.Node) -> Value:
    """Inductor fuses a comparison into its readers, and a scatter needs a buffer."""
    value, (width,) = node.meta["val"], _rest(loop, node)
    index = loop.rows(argument(node, "index"), _leading(loop, node))
    whole = {"dtype": torch.int64, "device": value.device, "requires_grad": False}
    columns = loop.step(torch.ops.prims.iota.default, width, start=0, step=1, **whole)
    is_hot = loop.step(_ATEN.eq.Tensor, columns, index, like=node)
    hot, cold = (
        loop.step(_ATEN.full.default, [], n, dtype=value.dtype, device=value.device)
        for n in (argument(node, "value"), 0)
    )
    return loop.step(_ATEN.where.self, is_hot, hot, cold, like=node)


def _broadcast(
    loop: Loop, operand: fx.Node, result: fx.Node, always_rows: bool = False
) -> Value:
    leading, rank = _leading(loop, result), len(shape_of(result))
    shape = [1] * (rank - len(shape_of(operand))) + shape_of(operand)
    own, rest = shape[: len(leading)], shape[len(leading) :]
    if loop.region.same(product(own), 1) and not always_rows:
        value = loop.shared(operand)
        if len(shape_of(operand)) <= len(rest):
            return value
        return loop.step(_ATEN.reshape.default, value, [1, *map(int, rest)])
    if len(shape_of(operand)) < rank:
        if operand in loop.values and loop.region.same(own, leading):
            return loop.values[operand]
        loop.check_outside(operand)
        operand = loop.editor.view(operand, shape)
    return loop.rows(operand, leading)


def _element_wise(loop: Loop, node: fx.Node) -> Value:
    value = node.meta["val"]
    if not isinstance(value, Tensor):
        raise CannotTile(f"{node.name} has several results")
    sources = [each.meta["val"] for each in node.all_input_nodes]
    if any(
        isinstance(s, Tensor) and s.dim() and s.device != value.device for s in sources
    ):
        raise CannotTile(f"{node.name} moves to another device")
    tensors = [n for n in node.all_input_nodes if isinstance(n.meta["val"], Tensor)]

    def operand(name: str, source: fx.Node) -> Value:
        if source in tensors:
            return _broadcast(loop, source, node)
        dtype = (
            torch.int64
            if isinstance(source.meta["val"], torch.SymInt)
            else torch.float64
        )
        return loop.shared(
            loop.editor.emit(
                _ATEN.scalar_tensor.default, source, dtype=dtype, device=value.device
            )
        )

    # A dynamic number becomes a tensor, which may need another overload.
    has_number = len(tensors) < len(node.all_input_nodes)
    op = node.target.overloadpacket if has_number else None  # type: ignore[union-attr]
    return _call(loop, node, operand, op)


def _along_a_dimension(loop: Loop, node: fx.Node) -> Value:
    leading, dims = _leading(loop, node.all_input_nodes[0]), reduced_dims(node)
    is_aligned = all(
        isinstance(each.meta["val"], Tensor)
        and loop.region.same(shape_of(each)[: len(leading)], leading)
        for each in node.all_input_nodes
    )
    if min(dims) < len(leading) or not is_aligned:
        raise CannotTile(f"{op_name(node)} works across rows")
    moved: Any = sorted(dim - len(leading) + 1 for dim in dims)
    moved = moved[0] if isinstance(argument(node, "dim"), int) else moved
    return _call(loop, node, lambda _, source: loop.rows(source, leading), dim=moved)


def _likelihood(loop: Loop, node: fx.Node) -> Value:
    is_per_row = argument(node, "reduction") == 0
    if not is_per_row and op_name(node) == "aten::nll_loss_forward":
        raise CannotTile(f"{node.name} works across rows")

    def operand(name: str, source: fx.Node) -> Value:
        is_tiled = name in ("self", "target") or (name == "grad_output" and is_per_row)
        return _own_rows(loop, source) if is_tiled else loop.shared(source)

    return _call(loop, node, operand)


def _slice(loop: Loop, node: fx.Node, name: str) -> Value:
    """Rows are never removed: those outside the part are junk, or are put back."""
    narrow: Any = (
        node if name == "aten::slice" else node.args[name == "aten::slice_scatter"]
    )
    wide: Any = node.args[0] if name == "aten::slice" else node
    source = wide if name == "aten::slice" else narrow
    if loop.region.same(shape_of(narrow), shape_of(wide)):
        return _own_rows(loop, source)
    dim = argument(node, "dim") % len(shape_of(wide)) - len(_leading(loop, wide)) + 1
    if dim > 0:
        if (
            len(node.all_input_nodes) > 1 + (name == "aten::slice_scatter")
            and name != "aten::slice_backward"
        ):
            raise CannotTile(f"{node.name} has dynamic bounds")
        sizes = [ROWS, *_rest(loop, node)]
        return _call(
            loop, node, lambda _, n: _own_rows(loop, n), dim=dim, input_sizes=sizes
        )
    part, known = (
        loop.region.part_of(node, shape_of(wide), shape_of(narrow)),
        loop.region.part,
    )
    if (
        known is None
        or part[1:] != known[1:]
        or not loop.region.same(part.whole, known.whole)
    ):
        raise CannotTile(f"{node.name} takes rows by more than one fixed shift")
    value = _own_rows(loop, source)
    if name == "aten::slice":
        return value
    if name == "aten::slice_backward":
        return loop.without_junk(value, narrow)
    mask, base = loop.in_part(len(_rest(loop, node)) + 1), _own_rows(loop, node.args[0])  # type: ignore[arg-type]
    return loop.step(_ATEN.where.self, mask, value, base, like=node)


def _is_total(loop: Loop, node: fx.Node) -> bool:
    return reduced_dims(node) == set(
        range(len(_leading(loop, node.all_input_nodes[0])))
    )


def _sum_of_rows(loop: Loop, node: fx.Node) -> None:
    source, value = node.all_input_nodes[0], node.meta["val"]
    rows = loop.without_junk(_own_rows(loop, source), source)
    total = loop.step(
        _ATEN.sum.dim_IntList, rows, [0], dtype=summing_dtype(value.dtype)
    )
    loop.totals[node] = Result("sum", [total], list(map(int, value.shape)), value.dtype)


def _matmul(loop: Loop, node: fx.Node) -> None:
    left: Any
    right: Any
    *_, left, right = node.args
    is_flipped = is_flip(left) and left.args[0] in loop.values
    if is_flipped or right in loop.values:
        if op_name(node) != "aten::mm":
            raise CannotTile(f"{node.name} adds to a total over rows")
        loop.check_outside(left)
        first = (
            left.args[0]
            if is_flip(left)
            else loop.editor.emit(_ATEN.permute.default, left, [1, 0])
        )
        if any(len(_leading(loop, each)) != 1 for each in (first, right)):
            raise CannotTile(f"{node.name} mixes rows")
        values = [
            loop.without_junk(_own_rows(loop, each), each) for each in (first, right)
        ]
        shape = list(map(int, shape_of(node)))
        loop.totals[node] = Result("product", values, shape, node.meta["val"].dtype)
        return
    if len(_leading(loop, left)) != 1:
        raise CannotTile(f"{node.name} mixes rows")

    def operand(name: str, source: fx.Node) -> Value:
        if name == "mat2":
            loop.weight_bytes += loop.region.sizes.dense_bytes(source.meta["val"])
            return loop.shared(source)
        is_bias = name == "self" and op_name(node) == "aten::addmm"
        return _broadcast(loop, source, node) if is_bias else _own_rows(loop, source)

    loop.values[node] = _call(loop, node, operand)

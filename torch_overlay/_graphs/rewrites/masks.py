"""Parting dropout's draw from its product, so that the product can run in tiles.

A mask depends on its operand's size and type, but not on its values. So the same op
draws eager's mask over memory that holds nothing, and the tiles read that mask's bits.
"""

import operator
from collections.abc import Iterable

import torch
from torch import fx, Tensor

from ..graph.ops import argument, needed_by, op_name
from ..rules.draws import is_random
from .editor import Editor
from .formulas import shape_of


_ATEN = torch.ops.aten
_BITS = 8
# Multiplying by it gathers the lowest bit of each of eight bytes into the highest byte.
_GATHER = 0x0102040810204080


@torch.library.custom_op("torch_overlay::pack_bits", mutates_args=())
def _pack(mask: Tensor) -> Tensor:
    words = mask.contiguous().view(torch.int64) * _GATHER
    return words.view(torch.uint8)[..., _BITS - 1 :: _BITS].contiguous()


@_pack.register_fake
def _packed_shape(mask: Tensor) -> Tensor:
    *rows, width = mask.shape
    return mask.new_empty([*rows, width // _BITS], dtype=torch.uint8)


_PACK = torch.ops.torch_overlay.pack_bits.default


def split_dropouts(editor: Editor, among: Iterable[fx.Node]) -> bool:
    """Split those that allow it, and say whether there was one."""
    chosen = set(among)
    draws = [n for n in editor.graph.nodes if n in chosen and _can_split(editor, n)]
    for draw in draws:
        _split(editor, draw)
    return bool(draws)


def _can_split(editor: Editor, draw: fx.Node) -> bool:
    """A GPU's kernel draws in another order for a strided or misaligned operand."""
    if op_name(draw) != "aten::native_dropout" or argument(draw, "train") is False:
        return False
    source, sizes, share = draw.all_input_nodes[0], editor.sizes, argument(draw, "p")
    offset = sizes.of(source.meta["val"].storage_offset())
    is_plain = editor.is_contiguous(source) and not offset
    is_new = op_name(source) != "aten::empty" and editor.in_forward(draw)
    return is_plain and is_new and isinstance(share, float) and 0 < share < 1


def _split(editor: Editor, draw: fx.Node) -> None:
    source, emit = draw.all_input_nodes[0], editor.emit
    value, shape, results = source.meta["val"], shape_of(source), list(draw.users)
    editor.anchor = draw
    how = {"dtype": value.dtype, "device": value.device}
    blank = emit(_ATEN.empty.memory_format, shape, **how)
    draw.replace_input_with(source, blank)
    editor.anchor = results[0]
    mask = kept = emit(operator.getitem, draw, 1)
    if shape and isinstance(shape[-1], int) and not shape[-1] % _BITS:
        kept = emit(_PACK, mask)
        mask = _unpacked(editor, kept, shape)
    scale = 1 / (1 - argument(draw, "p"))
    made = emit(_ATEN.mul.Tensor, emit(_ATEN.mul.Tensor, source, mask), scale), mask
    for each in results:
        editor.replace(each, made[each.args[1]])  # type: ignore[index]
    _hoist(draw, kept)


def _unpacked(editor: Editor, packed: fx.Node, shape: list[int]) -> fx.Node:
    emit, how = editor.emit, {"dtype": torch.uint8, "device": packed.meta["val"].device}
    iota = torch.ops.prims.iota.default
    places = emit(iota, _BITS, start=0, step=1, requires_grad=False, **how)
    bytes_ = emit(_ATEN.unsqueeze.default, packed, -1)
    shifted = emit(_ATEN.bitwise_right_shift.Tensor, bytes_, places)
    bits = emit(_ATEN.bitwise_and.Scalar, shifted, 1)
    return editor.view(editor.convert(bits, torch.bool), shape)


def _hoist(draw: fx.Node, kept: fx.Node) -> None:
    """Draw as early as the order of draws allows, where little else is held."""
    nodes = list(draw.graph.nodes)
    earlier = nodes[: nodes.index(draw)]
    # An input is impure too. An earlier draw is packed before the next one is made.
    last = next(n for n in reversed(earlier) if is_random(n) or n.is_impure())
    while last.next.target in (operator.getitem, _PACK):
        last = last.next
    own = needed_by([kept], earlier[: earlier.index(last) + 1])
    for node in filter(own.__contains__, nodes):
        last.append(node)
        last = node

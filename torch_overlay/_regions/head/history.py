"""The ops that made a deferred tensor, kept so that its values can still be made."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


@dataclass(eq=False)
class Call:
    """An op as it was called, with a ``Call`` for each deferred operand."""

    time: int  # among the calls on the same logits
    op: Callable[..., Any]
    args: Any
    kwargs: Any
    piece: int | None = None  # of an op with several results

    def after(self, write: "Call") -> "Call":
        """Return the same tensor, once this has changed its memory."""
        return Call(write.time + 1, lambda own, _: own, (self, write), {})


def replayed(calls: Iterable[Call]) -> list[Tensor]:
    """Run the calls in their original order, so that writes have the same effects."""
    wanted = list(calls)
    needed = dict.fromkeys(pending := list(wanted))
    for call in pending:
        for each in tree_leaves((call.args, call.kwargs)):
            if isinstance(each, Call) and each not in needed:
                needed[each] = None
                pending.append(each)
    made: dict[Call, Tensor] = {}
    with torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast():
        for call in sorted(needed, key=lambda each: each.time):
            given = call.args, call.kwargs
            args, kwargs = tree_map_only(Call, made.__getitem__, given)
            result = call.op(*args, **kwargs)
            made[call] = result if call.piece is None else result[call.piece]
    return [made[call] for call in wanted]

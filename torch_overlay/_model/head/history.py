"""The ops that made a deferred tensor, kept so that its values can still be made."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..._state import state


@dataclass(eq=False)
class Call:
    """An op as it was called, with a ``Call`` for each deferred operand."""

    time: int  # from ``now()``
    op: Callable[..., Any]
    args: Any
    kwargs: Any
    piece: int | None = None  # of an op with several results

    def after(self, write: "Call") -> "Call":
        """Return the same tensor, once this has changed its memory."""
        return Call(write.time + 1, lambda own, _: own, (self, write), {})


def now() -> int:
    """Times advance by two, so a write's changed views can take the time between."""
    return 2 * next(state.ticks)


def replayed(calls: Iterable[Call]) -> list[Tensor]:
    """Run the calls in their original order, so that writes have the same effects."""
    wanted = list(calls)
    # How many calls, or callers, are still to read each.
    readers, pending = Counter(wanted), list(dict.fromkeys(wanted))
    for call in pending:
        for each in _operands(call):
            if each not in readers:
                pending.append(each)
            readers[each] += 1
    made: dict[Call, Tensor] = {}
    with torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast():
        for call in sorted(pending, key=lambda each: each.time):
            made[call] = _result(call, made)
            for each in _operands(call):
                readers[each] -= 1
                if not readers[each]:
                    del made[each]
    return [made[call] for call in wanted]


def _operands(call: Call) -> list[Call]:
    return [c for c in tree_leaves((call.args, call.kwargs)) if isinstance(c, Call)]


def _result(call: Call, made: dict[Call, Tensor]) -> Tensor:
    args, kwargs = tree_map_only(Call, made.__getitem__, (call.args, call.kwargs))
    result = call.op(*args, **kwargs)
    return result if call.piece is None else result[call.piece]

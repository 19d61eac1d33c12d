"""Computing one class or a few of deferred logits in tiles, as a transducer's blank.

A slice or a selection is a view, so it waits for a call that only reads it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .reductions import REDUCTIONS
from .row_rules import classes_picked
from .safe_calls import only_reads
from .tiles import Subject


def on_a_few_classes(
    deferred: type[Any],
    subject_of: Callable[[Any], Any],
    func: Any,
    args: Any,
    kwargs: Any,
) -> Any:
    """Return the call's result, or None if it reads no such tensor."""
    if (picked := classes_picked(func, args, kwargs)) is not None:
        is_deferred = isinstance(args[0], deferred)
        return _gathered(subject_of(args[0]), picked) if is_deferred else None
    if "out" in kwargs or not only_reads(func):
        return None
    copies = {}
    for each in tree_leaves((args, kwargs)):
        if isinstance(each, deferred) and each._recipe.has_few_classes:
            is_one = each._recipe.wide.is_one_class
            whole = each.unsqueeze(-1) if is_one else each
            classes = torch.arange(whole.shape[-1], device=each.device)
            if (copy := _gathered(subject_of(whole), classes)) is not None:
                copies[id(each)] = copy.squeeze(-1) if is_one else copy
    if not copies:
        return None
    args, kwargs = tree_map_only(
        deferred, lambda t: copies.get(id(t), t), (args, kwargs)
    )
    return func(*args, **kwargs)


def _gathered(subject: Any, classes: Tensor) -> Tensor | None:
    if not isinstance(subject, Subject) or subject.axis != subject.tensor.dim() - 1:
        return None
    if len(classes) > subject.tensor._recipe.most_picked:  # type: ignore[attr-defined]
        return None
    index = classes.expand(*subject.leading, -1)
    return REDUCTIONS[torch.gather](torch.gather, (subject, -1, index), {})

"""How a deferred tensor is computed, once something needs its values."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from .expression import Apply, Interest, Source, without_gradient
from .history import replayed
from .tiles import in_tiles, Subject


@dataclass(eq=False)
class Memory:
    """What a deferred tensor shares with its views."""

    writes: int = 0


@dataclass(eq=False)
class Recipe:
    """How to compute one deferred tensor. Once it is computed, only the values stay."""

    call: Any
    wide: Any
    sources: list[Source]
    # False if the tensor's gradient cannot be derived from ``wide`` alone.
    is_tracked: bool
    memory: Memory = field(default_factory=Memory)
    # ``wide`` is wrong, as after a write to another view, so there are no tiles.
    is_stale: bool = False
    stack: Any = None  # the tensors with their calls, the dimension, and its own call
    values: Tensor | None = None
    is_in_a_checkpoint: bool = False  # whose function was given it with no values
    earlier: "Recipe | None" = None  # then itself, from before they were made
    interests: list[Interest] = field(default_factory=list)  # of its former sources

    @property
    def is_small(self) -> bool:
        """True if its values take less than the hidden states that it holds."""
        held = sum(each.hidden.nbytes for each in self.sources)
        return not self.is_stale and 0 < self.wide.meta.nbytes <= held

    @property
    def most_picked(self) -> int:
        """So many classes take no more than the hidden states do."""
        return self.sources[0].hidden.shape[1]

    @property
    def has_few_classes(self) -> bool:
        if self.values is not None or self.is_stale:
            return False
        _, axis, meta = self.wide
        count = 1 if self.wide.is_one_class else meta.shape[axis]
        return axis >= meta.dim() - 1 and 0 < count <= self.most_picked

    @property
    def is_lower_by_tiles(self) -> bool:
        """A replay of its ops would hold whole logits that it has no need of."""
        meta, (first, *others) = self.wide.meta, self.sources
        is_own = 0 < meta.nbytes == meta.untyped_storage().nbytes()
        is_part = 2 * meta.numel() < len(first.hidden) * len(first.weight)
        is_dense = meta.is_contiguous() and not (
            self.is_stale or self.wide.is_one_class
        )
        return is_own and is_dense and (is_part or bool(others))

    def by_tiles(self) -> Tensor:
        expression, axis, meta = self.wide
        subject = Subject(meta, without_gradient(expression), axis, list)
        (rows,) = in_tiles(subject, Apply(torch.clone, [subject.expression]))
        values = rows.view(*subject.leading, -1).movedim(-1, axis)
        if values.stride() == meta.stride():
            return values.detach()
        return torch.empty_like(meta, device=rows.device).copy_(values)


def make_values(sources: list[Source], reader: object) -> None:
    """Compute all live tensors of these logits together, so that views share memory."""
    family: dict[Recipe, Any] = {}
    for source in sources:
        for recipe in source.living:
            family[recipe] = recipe.call
            sources += (each for each in recipe.sources if each not in sources)
    for source in sources:
        logits = len(source.hidden) * len(source.weight)
        source.head.before_whole_logits(source.hidden.device, logits)
    first, *others = family
    if not others and first.is_lower_by_tiles:
        with torch.inference_mode(False):
            made = [first.by_tiles()]
    else:
        made = replayed(family.values())
    for recipe, values in zip(family, made):
        recipe.earlier = replace(recipe) if recipe.is_in_a_checkpoint else None
        recipe.values, recipe.call, recipe.wide = values, None, None
        recipe.interests = [each.interest for each in recipe.sources]
        recipe.sources, recipe.stack = [], None
    for source in sources:
        source.living.clear()
        source.head.read_by = str(reader)

"""Finding all the wide tensors that are joined to one matmul's result."""

import math
from collections.abc import Iterator

from torch import fx, SymInt, Tensor
from torch.utils.checkpoint import CheckpointPolicy

from ..graph.nodes import base_of, is_view
from ..graph.ops import argument, op_name, results_of
from ..graph.sizes import Sizes
from ..rules.draws import is_random
from .editor import CannotTile, refusal
from .formulas import Equality, shape_of
from .layouts import (
    factors,
    FILLS,
    Follower,
    Layout,
    MATMULS,
    op_of,
    PERMUTATIONS,
    reduced_dims,
)
from .rows import Rows
from .seeds import inner_size


class Scope:
    """The wide tensors that are tiled together, and the ends that they lead to.

    An end is made from a wide tensor, and is narrow or a total over rows.
    """

    def __init__(self, seed: fx.Node, sizes: Sizes, takes_all: bool = False) -> None:
        """With ``takes_all``, no tensor is narrow, not even an empty slice."""
        self.seed, self.sizes, self._takes_all = seed, sizes, takes_all
        self.same = Equality(seed.meta["val"].fake_mode.shape_env)
        self.follower, shape = Follower(self.same), shape_of(seed)
        self.rows = shape[-2]
        layout = Layout(Rows(self.same), (len(shape) - 2,))
        width = math.prod(layout.columns(shape))
        # A fused matmul's result is cut in two or three, and each part is wide.
        narrow = max(width // 4, width // shape[-1] * inner_size(seed, sizes))
        self._widest_narrow = -1 if takes_all else narrow
        self.wide: dict[fx.Node, Layout] = {seed: layout}
        # For a total, the layout is that of the wide tensor that it adds up.
        self.ends: dict[fx.Node, Layout] = {}
        self.totals: dict[fx.Node, fx.Node] = {}
        self.refusals: dict[fx.Node, CannotTile] = {}
        self._order = {node: place for place, node in enumerate(seed.graph.nodes)}
        self._spread([seed])
        # A loss that is linear in the logits has a gradient that never reads them.
        if not any(op_name(end) in MATMULS for end in self.ends):
            likely = (each for each in _beside(seed) if each not in self.wide)
            gradients = [each for each in likely if self._can_make(each, layout)]
            self.wide |= dict.fromkeys(gradients, layout)
            self._spread(gradients)
        self.wide = {n: each for n, each in self.wide.items() if n.op != "placeholder"}

    def _spread(self, found: list[fx.Node]) -> None:
        while found:
            found = self._spread_back(found + self._spread_on(found))

    def _spread_on(self, sources: list[fx.Node]) -> list[fx.Node]:
        """Add wide tensors' readers, in order, so that a join sees all pieces."""
        found: list[fx.Node] = []
        waiting = {user for each in sources for user in _readers(each)}
        while waiting:
            waiting.remove(node := min(waiting, key=self._order.__getitem__))
            if node in self.wide or node in self.ends:
                continue
            try:
                self._add(node)
            except CannotTile as cause:
                self.refusals[node] = cause
            if node in self.wide:
                found.append(node)
                waiting.update(_readers(node))
        return found

    def _add(self, node: fx.Node) -> None:
        op = op_of(node)
        check_can_rerun(op)
        self.refusals.pop(node, None)
        for source in filter(self.wide.__contains__, op.all_input_nodes):
            if _adds_up(op, source, self.wide[source]):
                self.ends[node], self.totals[node] = self.wide[source], source
                return
        layout = self.follower.result(node, self.wide)
        (self.wide if self._is_wide(node, layout) else self.ends)[node] = layout

    def _spread_back(self, users: list[fx.Node]) -> list[fx.Node]:
        """Add wide operands. One that cannot be made in tiles stays outside, whole."""
        ends = self.ends if self._takes_all else self.ends.keys() - self.totals.keys()
        found, pending = [], [*users, *ends]
        pending.sort(key=self._order.__getitem__)
        for node in pending:
            for each, layout in self._operands(node).items():
                is_new = each not in self.wide and each not in self.ends
                if (
                    is_new
                    and self._is_wide(each, layout)
                    and self._can_make(each, layout)
                ):
                    self.wide[each] = layout
                    found.append(each)
                    pending.append(each)
        return found

    def _operands(self, node: fx.Node) -> dict[fx.Node, Layout]:
        if node.op == "placeholder":
            return {}
        if node in self.totals:
            return summed_factors(node, self.ends[node].rows)
        try:
            return self.follower.operands(node, self.wide.get(node) or self.ends[node])
        except CannotTile as cause:
            self.refusals[node] = cause
            return {}

    def _can_make(self, node: fx.Node, layout: Layout) -> bool:
        # An input that gets no gradient is the only link between its readers.
        if node.op == "placeholder":
            return self._takes_all
        if node.op != "call_function" or any(map(is_random, node.all_input_nodes)):
            return False
        try:
            check_can_rerun(op_of(node))
            self.follower.operands(node, layout)
        except CannotTile:
            return False
        return True

    def _is_wide(self, node: fx.Node, layout: Layout) -> bool:
        shape = self.sizes.shape(node.meta["val"])
        columns = (size for dim, size in enumerate(shape) if dim not in layout.dims)
        return math.prod(columns) > self._widest_narrow


def check_can_rerun(op: fx.Node) -> None:
    if is_random(op) or op.is_impure():
        raise refusal(op, "is random or has effects")
    if op.meta.get("recompute") == CheckpointPolicy.MUST_SAVE:
        raise refusal(op, "is marked to be saved")


def summed_factors(total: fx.Node, rows: Rows) -> dict[fx.Node, Layout]:
    """Return the layouts of both factors, if it is a product over these rows."""
    pairs = zip(factors(total), (1, 2)) if op_name(total) in MATMULS else ()
    return {each: Layout(rows, (len(shape_of(each)) - back,)) for each, back in pairs}


def is_zero(item: object) -> bool:
    """Say whether a number or a node is zero throughout."""
    return bool((filling(item) if isinstance(item, fx.Node) else item) == 0)


def filling(node: fx.Node) -> object:
    """Return the number that an op fills its result with, or None."""
    name = op_name(node)
    if name == "aten::scalar_tensor":
        return node.args[0]
    if name not in FILLS:
        return None
    return argument(node, "fill_value") if "full" in name else int("ones" in name)


def _beside(seed: fx.Node) -> Iterator[fx.Node]:
    """Yield what has the seed's shape, and is multiplied by one of its factors."""
    views = list(map(base_of, factors(seed)))
    for user in (user for view in views for user in view.users):
        if is_view(user):
            views.append(user)
        elif op_name(user) in MATMULS and user is not seed:
            for each in factors(user):
                each = each.args[0] if op_name(each) in PERMUTATIONS else each
                if each not in views and shape_of(each) == shape_of(seed):
                    yield each


def _readers(node: fx.Node) -> list[fx.Node]:
    """A constant is made anew in each tile, so its other readers are no concern."""
    if op_name(node) in FILLS:
        return []
    readers = (u for u in node.users if u.op != "output" and op_name(u) not in FILLS)
    return [
        result
        for user in readers
        if not isinstance(user.meta.get("val"), SymInt)
        for result in (results_of(user) if user.users else ())
        if isinstance(result.meta["val"], Tensor)
    ]


def _adds_up(op: fx.Node, source: fx.Node, layout: Layout) -> bool:
    """True of a sum or a product over just the rows."""
    shape = shape_of(source)
    if op_name(op) == "aten::sum":
        return {d for d in reduced_dims(op) if shape[d] != 1} == set(layout.dims)
    if op_name(op) not in MATMULS - {"aten::addmm"}:
        return False
    return layout.dims == (len(shape) - (1 if source is factors(op)[0] else 2),)

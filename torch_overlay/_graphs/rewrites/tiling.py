"""Running a graph's wide tensors in tiles of rows."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import fx

from ..costs.flops import flops_of
from ..costs.model import CostModel
from ..graph.joint import JointGraph
from ..graph.ops import op_name
from ..graph.sizes import Sizes
from ..policy.setting import replay_devices
from ..rules.constraints import Constraints, find_constraints
from .early_gradients import scale_later
from .editor import CannotTile, Editor
from .head_groups import split_by_heads
from .layouts import MATMULS, op_of
from .loop import Loop
from .masks import split_dropouts
from .program import parse, Program
from .row_launches import open_launches
from .row_ops import Translator
from .scope import Scope
from .seeds import heads_in, mlps_in
from .stages import ends_by_stage
from .tile_costs import TileCosts
from .tile_op import FLOPS, OP
from .totals import split_totals


WHOLE_BLOCK = ", as do the block's other ops that keep rows apart"
_TILE_COUNTS = (4, 8, 16, 32)
_FEWEST_TILE_ROWS = 16
# A GPU's matmuls gain nothing from more rows than this.
_AMPLE_ROWS = 2048
# The graph as it was traced still works, so a bug here must not stop a compile.
_BUGS = (AttributeError, LookupError, RuntimeError, TypeError, ValueError)


class Tiled(NamedTuple):
    joint: JointGraph
    rerun_flops: int  # that its backward spends on rebuilding tiles
    extra_time: int  # of that, and of running in tiles at all
    description: str


class TileOptions(NamedTuple):
    tile_bytes: int  # the most that a loop should hold; with too little, it holds least
    early_gradients: bool  # for heads
    mlps: bool = False
    fits_bytes: bool = False  # tiles take those, however many there then are
    whole_block: bool = False  # around its largest MLP, as far as rows stay apart
    head_groups: bool = False  # for the backward of a whole block's attention


class _Outcome(NamedTuple):
    rerun_flops: int
    extra_time: int
    tile_rows: int


def tiled(joint: JointGraph, options: TileOptions, costs: CostModel) -> Tiled:
    """Tile each head or MLP that allows it. If none does, raise ``CannotTile``."""
    heads = heads_in(joint)
    refusals: list[str] = []
    seeds = heads + (mlps_in(joint) if options.mlps else [])
    seeds = seeds[:1] if options.whole_block else seeds
    while seeds:
        editor, outcomes, seed = Editor(joint), {}, seeds[0]
        try:
            if options.mlps:
                open_launches(editor)
            groups = options.head_groups and split_by_heads(editor)
            if options.head_groups and not groups:
                raise CannotTile("it has no attention whose heads can be parted")
            for seed in seeds:
                # It may have been tiled with an earlier matmul.
                if not (copy := editor.copy_of(seed))._erased:
                    is_early = options.early_gradients and seed in heads
                    own = options._replace(
                        early_gradients=is_early, mlps=seed not in heads
                    )
                    outcomes[seed] = _tile_scope(editor, copy, own, costs)
            flops, time, _ = map(sum, zip(*outcomes.values()))
            words = _described(outcomes, joint.sizes) + refusals[:1]
            if options.whole_block:
                words[0] += WHOLE_BLOCK
            if groups:
                words.insert(
                    1, f"attention's backward runs in {groups} groups of heads"
                )
            return Tiled(editor.finish(), flops, time, "; ".join(words))
        except (CannotTile, *_BUGS) as error:
            cause = (
                error
                if isinstance(error, CannotTile)
                else f"that failed: {error!r:.200}"
            )
            refusals.append(
                f"{_subject(seed, joint.sizes)} is not tiled, since {cause}"
            )
            # Like layers would fail alike, and each failure costs a copy of the graph.
            seeds = [
                each
                for each in seeds
                if each is not seed and (each in heads or not _are_alike(each, seed))
            ]
    raise CannotTile(refusals[0] if refusals else "")


def constraints_of(joint: JointGraph) -> Constraints:
    """Only a lone MLP's loop may run again.

    A head's results are small, and those of like layers are the cuts between them.
    """
    loops = joint.graph.find_nodes(op="call_function", target=OP)
    alike = Counter(each.args[1] for each in loops)
    kept = {each for each in loops if FLOPS not in each.meta or alike[each.args[1]] > 1}
    return find_constraints(joint, True, replay_devices(joint), never_rerun=kept)


def _subject(seed: fx.Node, sizes: Sizes) -> str:
    shape = " x ".join(map(str, sizes.shape(seed.meta["val"])))
    return f"the {shape} result of {seed.name}"


def _are_alike(first: fx.Node, second: fx.Node) -> bool:
    traits = (
        (str(n.meta["val"].shape), n.meta.get("stack_trace")) for n in (first, second)
    )
    return len(set(traits)) == 1


def _described(outcomes: dict[fx.Node, _Outcome], sizes: Sizes) -> list[str]:
    groups: dict[tuple[str, int], list[fx.Node]] = {}
    for seed, outcome in outcomes.items():
        key = str(seed.meta["val"].shape), outcome.tile_rows
        groups.setdefault(key, []).append(seed)
    return [
        f"{_subject(first, sizes)} runs in tiles of {rows} rows"
        + (f", as do {len(others)} more" if others else "")
        for (_, rows), (first, *others) in groups.items()
    ]


def _tile_scope(
    editor: Editor, seed: fx.Node, options: TileOptions, costs: CostModel
) -> _Outcome:
    sizes = editor.sizes
    if options.whole_block:
        split_dropouts(editor, editor.graph.nodes)
    scope = Scope(seed, sizes, options.whole_block)
    while split_dropouts(editor, map(op_of, scope.refusals)):
        scope = Scope(seed, sizes)
    _read_sizes_elsewhere(editor, scope)
    if not options.whole_block:
        # A gradient may join the scope only through an op that has been split.
        while split_totals(editor, scope):
            scope = Scope(seed, sizes)
        for cause in scope.refusals.values():
            raise cause
    _read_sizes_elsewhere(editor, scope)
    matmuls = [n for n in scope.wide if op_name(n) in MATMULS and editor.in_forward(n)]
    flops = {node: flops_of(node, sizes) for node in matmuls}
    times = {node: costs.rerun_time(node, flops[node], sizes, {}) for node in matmuls}
    rows = sizes.shape(seed.meta["val"])[-2]
    on_gpu, programs = costs.is_gpu(seed.meta["val"].device), []

    def costs_of(program: Program) -> TileCosts:
        return TileCosts(program, on_gpu, costs.inductor)

    def tile_rows(program: Program) -> int:
        return _tile_rows(costs_of(program), rows, options, on_gpu)

    def run(ends: list[fx.Node], anchor: fx.Node) -> list[fx.Node]:
        editor.anchor = anchor
        op, body = _replace_by_loop(editor, scope, ends, tile_rows, costs.inductor)
        programs.append(parse(str(op.args[1])))
        if options.mlps and costs.estimator is None:
            op.meta[FLOPS] = sum(flops.get(node, 0) for node in body)
        return body

    backward = _ends(editor, scope)[1]
    rerun: list[fx.Node] = []
    if options.early_gradients:
        scale_later(editor, scope, [n for n in backward if n not in scope.wide])
        editor.sort()
        scope = Scope(seed, sizes)
        run(sum(_ends(editor, scope), []), seed)
    elif options.whole_block:
        for ends in filter(None, ends_by_stage(editor, scope)):
            is_backward, body = not editor.in_forward(ends[0]), run(ends, ends[0])
            rerun += (node for node in body if is_backward and node in flops)
    else:
        if backward:
            rerun = [node for node in run(backward, backward[0]) if node in flops]
        if forward := _ends(editor, scope)[0]:
            run(forward, forward[0])
    time = sum(times[node] for node in rerun)
    time += sum(costs_of(each).extra_time(rows, each.tile_rows) for each in programs)
    return _Outcome(sum(map(flops.__getitem__, rerun)), time, programs[-1].tile_rows)


def _tile_rows(costs: TileCosts, rows: int, options: TileOptions, on_gpu: bool) -> int:
    """Return the largest tile that fits, which is the quickest, or else the lowest.

    On a GPU that may not be the smallest, since many tiles need a total in fp32.
    """
    if options.fits_bytes:
        fitting = max(options.tile_bytes // costs.tile_bytes(1), _FEWEST_TILE_ROWS)
        return 2 ** fitting.bit_length() // 2
    counts = (2, *_TILE_COUNTS) if on_gpu and rows <= 2 * _AMPLE_ROWS else _TILE_COUNTS
    # An MLP's tile of ample rows is small beside the rest of its block.
    fewest = (
        min(_AMPLE_ROWS, rows // 4) if on_gpu and options.mlps else _FEWEST_TILE_ROWS
    )
    choices = [max(math.ceil(rows / count), fewest) for count in counts]

    def held(choice: int) -> int:
        return costs.scratch(rows, choice) if on_gpu else costs.tile_bytes(choice)

    return min(choices, key=lambda choice: max(held(choice), options.tile_bytes))


def _read_sizes_elsewhere(editor: Editor, scope: Scope) -> None:
    for user in [user for node in scope.wide for user in node.users]:
        if isinstance(size := user.meta.get("val"), torch.SymInt):
            editor.anchor = user
            editor.replace(user, editor.size(size))


def _ends(editor: Editor, scope: Scope) -> tuple[list[fx.Node], list[fx.Node]]:
    """Return the forward's ends and the backward's, wide outputs among them."""
    found = {*scope.ends, *scope.wide.keys() & editor.output.all_input_nodes}
    ordered = [node for node in editor.graph.nodes if node in found]
    forward = list(filter(editor.in_forward, ordered))
    return forward, [node for node in ordered if not editor.in_forward(node)]


def _replace_by_loop(
    editor: Editor,
    scope: Scope,
    ends: Sequence[fx.Node],
    tile_rows: Callable[[Program], int],
    compiles: bool,
) -> tuple[fx.Node, list[fx.Node]]:
    """Return the loop's op, and the nodes that now run in it."""
    editor.sort()
    nodes = list(editor.graph.nodes)
    # Narrow tensors join the loop if they lie between two of its wide ones.
    later = set(ends)
    for node in nodes:
        if not later.isdisjoint(node.all_input_nodes):
            later.add(node)
    inside = {*ends, *map(op_of, ends)}
    for node in reversed(nodes):
        if node in inside:
            taken = [n for n in node.all_input_nodes if n in scope.wide or n in later]
            inside.update(taken, map(op_of, taken))
    loop = Loop(editor, scope)
    translator = Translator(loop, inside)
    layouts = {node: scope.wide.get(node) or scope.ends[node] for node in ends}
    for node in reversed(ends):
        translator.result(node, layouts[node])
    layouts = translator.layouts | layouts
    exits = {
        node: (translator.result(node, layouts[node]), layouts[node])
        for node in nodes
        if node in layouts
        and node in later
        and (node in ends or node not in scope.wide)
        if any(user not in inside for user in node.users)
    }
    return loop.install(exits, tile_rows, compiles), list(translator.layouts)

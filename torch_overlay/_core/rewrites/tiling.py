"""Running the wide regions of a joint graph in tiles of rows."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import fx

from ..costs.flops import flops_of
from ..costs.model import CostModel
from ..graph.joint import JointGraph
from ..graph.ops import op_name, results_of
from ..rules.obligations import find_obligations, Obligations
from ..setting import replay_devices
from .early_gradients import scale_later
from .editor import CannotTile, Editor
from .loop import Loop
from .program import Program
from .regions import is_flip, MATMULS, Region, widening_matmuls
from .row_ops import translate
from .tile_costs import TileCosts
from .tile_op import OP
from .totals import split_totals


_TILE_COUNTS = (4, 8, 16, 32)
_FEWEST_TILE_ROWS = 16
# A GPU's matmuls gain nothing from more rows than this.
_AMPLE_ROWS = 2048


class Tiled(NamedTuple):
    joint: JointGraph
    rerun_flops: int  # that its backward spends on rebuilding tiles
    extra_time: int  # of that, and of running in tiles at all
    description: str


class Request(NamedTuple):
    tile_bytes: int  # the most that a loop should hold; with too little, it holds least
    early_gradients: bool


def tiled(joint: JointGraph, request: Request, costs: CostModel) -> Tiled:
    """Tile each region that allows it. If none does, raise ``CannotTile``."""
    words, refusals, rerun_flops, extra_time = [], [], 0, 0
    for name in [seed.name for seed in widening_matmuls(joint)]:
        seed = next((node for node in joint.graph.nodes if node.name == name), None)
        if seed is None:
            continue  # it lay in an earlier region
        rows, width = joint.sizes.shape(seed.meta["val"])
        subject = f"the {rows} x {width} result of {name}"
        try:
            joint, flops, time, outcome = _with_one_region(joint, seed, request, costs)
        except CannotTile as cause:
            refusals.append(f"{subject} is not tiled, since {cause}")
            continue
        # The graph as it was traced still works, so a bug here must not stop a compile.
        except (
            AttributeError,
            LookupError,
            RuntimeError,
            TypeError,
            ValueError,
        ) as bug:
            refusals.append(f"{subject} is not tiled, since that failed: {bug!r:.200}")
            continue
        rerun_flops, extra_time = rerun_flops + flops, extra_time + time
        words.append(f"{subject} {outcome}")
    if not words:
        raise CannotTile(refusals[0] if refusals else "")
    return Tiled(joint, rerun_flops, extra_time, "; ".join(words + refusals[:1]))


def obligations_of(joint: JointGraph) -> Obligations:
    """Tiles would all run again for the sake of a few narrow results."""
    return find_obligations(joint, True, replay_devices(joint), never_rerun=[OP])


def _with_one_region(
    joint: JointGraph, seed: fx.Node, request: Request, costs: CostModel
) -> Tiled:
    editor = Editor(joint)
    seed = editor.copy_of(seed)
    region = Region(seed, joint.sizes)
    region.find_part()
    _read_sizes_elsewhere(editor, region)
    split_totals(editor, region)
    matmuls = [n for n in region.wide if op_name(n) in MATMULS and editor.in_forward(n)]
    flops = {node: flops_of(node, joint.sizes) for node in matmuls}
    times = {n: costs.rerun_time(n, flops[n], joint.sizes, {}) for n in matmuls}
    rows, on_gpu = joint.sizes.of(region.rows), costs.is_gpu(seed.meta["val"].device)
    programs: list[Program] = []

    def costs_of(program: Program) -> TileCosts:
        return TileCosts(program, on_gpu, costs.inductor)

    def tile_rows(program: Program) -> int:
        return _tile_rows(costs_of(program), rows, request.tile_bytes, on_gpu)

    def run(ends: list[fx.Node], anchor: fx.Node) -> list[fx.Node]:
        editor.anchor = anchor
        program, body = _replace_by_loop(
            editor, region, ends, tile_rows, costs.inductor
        )
        programs.append(program)
        return body

    backward = _ends(editor, region)[1]
    rerun = []
    if request.early_gradients:
        scale_later(editor, [n for n in backward if n not in region.wide], seed)
        editor.sort()
        region = Region(seed, joint.sizes, region.part)
        run(sum(_ends(editor, region), []), seed)
    else:
        if backward:
            rerun = [node for node in run(backward, backward[0]) if node in flops]
        if forward := _ends(editor, region)[0]:
            run(forward, forward[0])
    time = sum(times[node] for node in rerun)
    time += sum(costs_of(each).extra_time(rows, each.tile_rows) for each in programs)
    outcome = f"runs in tiles of {programs[-1].tile_rows} rows"
    return Tiled(editor.finish(), sum(flops[node] for node in rerun), time, outcome)


def _tile_rows(costs: TileCosts, rows: int, most_bytes: int, on_gpu: bool) -> int:
    """Return the largest tile that fits, which is the quickest, or else the lowest.

    On a GPU that may not be the smallest, since many tiles need a total in fp32.
    """
    counts = (2,) * (on_gpu and rows <= 2 * _AMPLE_ROWS) + _TILE_COUNTS
    choices = [max(math.ceil(rows / count), _FEWEST_TILE_ROWS) for count in counts]

    def held(choice: int) -> int:
        return costs.scratch(rows, choice) if on_gpu else costs.tile_bytes(choice)

    return min(choices, key=lambda choice: max(held(choice), most_bytes))


def _read_sizes_elsewhere(editor: Editor, region: Region) -> None:
    for user in [user for node in region.wide for user in node.users]:
        if isinstance(size := user.meta.get("val"), torch.SymInt):
            editor.anchor = user
            editor.replace(user, editor.size(size))


def _ends(editor: Editor, region: Region) -> tuple[list[fx.Node], list[fx.Node]]:
    """Return, by half, what is made from wide tensors but is narrow or returned."""
    found = set()
    for node in (each for each in region.wide if not each._erased):
        for user in node.users:
            if user is editor.output:
                found.add(node)
            elif is_flip(user):
                if any(op_name(each) not in MATMULS for each in user.users):
                    raise CannotTile(f"{user.name} transposes it")
                found.update(user.users)
            elif user not in region.wide:
                if not results_of(user):
                    raise CannotTile(f"{user.name} reads all of it")
                found.update(results_of(user))
    ordered = [node for node in editor.graph.nodes if node in found]
    forward = list(filter(editor.in_forward, ordered))
    return forward, [node for node in ordered if not editor.in_forward(node)]


def _replace_by_loop(
    editor: Editor,
    region: Region,
    ends: Sequence[fx.Node],
    tile_rows: Callable[[Program], int],
    compiles: bool,
) -> tuple[Program, list[fx.Node]]:
    """Return the loop's program, and the nodes that now run in the loop."""
    editor.sort()
    nodes = list(editor.graph.nodes)
    # Narrow tensors join the loop if they lie between two of its wide ones.
    later = set(ends)
    for node in nodes:
        if not later.isdisjoint(node.all_input_nodes):
            later.add(node)
    inside = set(ends)
    for node in reversed(nodes):
        if node in inside:
            inside.update(
                each
                for each in node.all_input_nodes
                if each in region.wide or each in later or _wraps_wide(each, region)
            )
    body = [node for node in nodes if node in inside]
    loop = Loop(editor, region)
    for node in body:
        translate(loop, node)
    exits = [
        node
        for node in body
        if node in later and (node in ends or node not in region.wide)
        if any(user not in inside for user in node.users)
    ]
    return loop.install(exits, tile_rows, compiles), body


def _wraps_wide(node: fx.Node, region: Region) -> bool:
    """True of a wide tensor's transpose, and of a tuple of results made from one."""
    is_tuple = isinstance(node.meta.get("val"), (tuple, list))
    return (is_tuple or is_flip(node)) and any(
        n in region.wide for n in node.all_input_nodes
    )

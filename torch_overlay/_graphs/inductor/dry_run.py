"""Asking Inductor what it would allocate for a choice of saved tensors."""

from collections import Counter
from typing import Any

import torch
from torch import fx
from torch._functorch import config, partitioners

from ..costs.handover import handover_bytes
from ..costs.model import CostModel
from ..graph.halves import Halves
from ..graph.joint import JointGraph
from ..graph.nodes import base_of, tensors_of
from ..planner.other_memory import OtherMemory, Phases
from .heap import Block, Heap
from .lowered import LoweredRun
from .lowering import lower


def lowered_phases(
    joint: JointGraph,
    halves: Halves,
    costs: CostModel,
    other_memory: OtherMemory,
) -> Phases:
    """Return the bytes on the fullest device. Lowering edits the halves in place."""
    heap, saved = Heap(), halves.saved()
    returned = halves.returned
    outputs = {base_of(n) for n in returned[: halves.outputs] if isinstance(n, fx.Node)}
    private = {
        n for n in saved if base_of(n).op != "placeholder" and base_of(n) not in outputs
    }
    values: dict[str, Any] = {}

    def fullest(counts: Counter[torch.device]) -> int:
        return max(counts[device] for device in joint.limited_devices)

    def run_forward(graph: Any) -> None:
        run = LoweredRun(graph, heap, joint.sizes, costs)
        results = zip(returned, run.run([]), graph.graph_outputs)
        for position, (node, blocks, result) in enumerate(results):
            heap.assign(position if position < halves.outputs else node.name, blocks)
            if position >= halves.outputs and node in private:
                values[node.name] = _restrided(node.meta["val"], result, graph)
        run.end()

    def run_backward(graph: Any) -> None:
        for tangent in joint.tangents:
            blocks = [
                Block(costs.allocated(joint.sizes.storage_bytes(t), t.device), t.device)
                for t in tensors_of(tangent)
            ]
            heap.assign(tangent.name, blocks)
            if not costs.lets_go_of_tangents(joint):
                heap.assign(tangent, blocks)
        run = LoweredRun(graph, heap, joint.sizes, costs)
        if other_memory.retains_graph:
            heap.assign("retained", heap.blocks_of(*(node.name for node in saved)))
        names = [node.name for node in (*saved, *joint.tangents)]
        heap.assign("gradients", sum(run.run(names), ()))
        run.end()

    backward = partitioners.reordering_to_mimic_autograd_engine(halves.backward)
    # The rest of what the partitioner does. This step came in 2.8.
    raise_getitems = getattr(partitioners, "raise_getitems", lambda module: module)
    forward, backward = raise_getitems(halves.forward), raise_getitems(backward)
    _mark_visible(forward, halves.outputs)
    lower(forward, _input_values(forward, {}), None, run_forward)
    forward_peak, positions = fullest(heap.peaks), range(halves.outputs)
    if other_memory.drops_outputs:
        for position in positions:
            heap.delete(position)
    kept = set(heap.blocks_of(*positions))
    held: Counter[torch.device] = Counter()
    for block in set(heap.blocks_of(*(node.name for node in saved))) - kept:
        held[block.device] += block.size
    heap.forget_peaks()

    inputs = backward.graph.find_nodes(op="placeholder")
    donates = config.donated_buffer and not other_memory.retains_graph
    donated = [i for i, n in enumerate(inputs) if n.name in values and donates]
    _mark_visible(backward, None)
    lower(backward, _input_values(backward, values), donated, run_backward)
    for device, size in handover_bytes(joint).items():
        heap.touch(size, device)
    return Phases(forward_peak, fullest(held), fullest(heap.peaks))


def _mark_visible(module: fx.GraphModule, count: int | None) -> None:
    """Inductor keeps the strides of these outputs, and may choose those of others."""
    output = module.graph.find_nodes(op="output")[0]
    visible = enumerate(output.args[0][:count])
    output.meta["user_visible_output_idxs"] = [
        i for i, n in visible if isinstance(n, fx.Node)
    ]


def _input_values(module: fx.GraphModule, known: dict[str, Any]) -> list[Any]:
    inputs = module.graph.find_nodes(op="placeholder")
    return [known.get(node.name, node.meta.get("val")) for node in inputs]


def _restrided(value: torch.Tensor, result: Any, graph: Any) -> torch.Tensor:
    """Return a saved tensor as the lowered forward lays it out."""
    shape_env = graph.sizevars.shape_env
    strides = [
        int(stride)
        if not getattr(stride, "free_symbols", ())
        else shape_env.create_symintnode(stride, hint=None)
        for stride in result.get_stride()
    ]
    if str(strides) == str(list(value.stride())):
        return value
    with value.fake_mode:  # type: ignore[attr-defined]
        return torch.empty_strided(
            value.shape, strides, dtype=value.dtype, device=value.device
        )

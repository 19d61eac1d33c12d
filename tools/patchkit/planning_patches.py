"""The patches for random draws and a peak limit, which carry the overlay's core.

Edits sit among lines that releases share, so that they share a folder in patches/.
"""

import textwrap
from collections.abc import Callable

from reporting import ROOT

from .recipe import CACHE, CONFIG, FOLDER, NotNeeded, PARTITIONERS, Recipe
from .solver_patches import SOLVER, SOLVER_MODULE
from .tree import Tree


CORE = ROOT / "torch_overlay/_graphs"
PACKAGE = f"{FOLDER}/planning"

MODULE = PACKAGE.replace("/", ".")
_PEAK_HELPERS = "test/functorch/ac_peak_utils.py"
_PARTITION = "def min_cut_rematerialization_partition(\n"


def _editor(
    files: str, wire: Callable[[Tree], None] | None = None, needs_inductor: bool = True
) -> Callable[[Tree], None]:
    """Return an edit that carries these modules of the core as they are."""

    def edit(tree: Tree) -> None:
        if "_get_memory_budget_annotation" not in tree.text(PARTITIONERS):
            raise NotNeeded("it needs PyTorch 2.13 or later")
        if needs_inductor and not (tree.root / "torch/_inductor").is_dir():
            raise NotNeeded("the tree has no torch/_inductor")
        for name in files.split():
            folder = name.rpartition("/")[0]
            for each in ("__init__", f"{folder}/__init__".lstrip("/"), name):
                text = (CORE / f"{each}.py").read_text("utf-8")
                tree.edited[f"{PACKAGE}/{each}.py"] = text
        if wire:
            wire(tree)

    return edit


def _wire_draws(tree: Tree) -> None:
    if "def _save_random_draws(" in tree.text(PARTITIONERS):
        return
    helper = """\
def _save_random_draws(
    saved_values: list[fx.Node], joint_graph: fx.Graph, node_info: NodeInfo
) -> list[fx.Node]:
    from ._activation_checkpointing.planning.graph.ops import needed_by
    from ._activation_checkpointing.planning.rules import draws

    def bytes_of(nodes: list[fx.Node]) -> int:
        return sum(map(_size_of, nodes))

    # A random op that ran again would draw other numbers than the forward did.
    # Those under a checkpoint are replayed by functionalize_rng_ops.
    saved = OrderedSet(saved_values)
    in_forward = node_info.is_required_fw
    needed = needed_by(node_info.required_bw_nodes, saved)
    for node in filter(in_forward, joint_graph.nodes):
        if node in needed and draws.is_random(node) and not must_recompute(node):
            saved.update(draws.smallest_record(node, in_forward, bytes_of))
    return list(saved)


"""
    tree.replace(PARTITIONERS, _PARTITION, helper + _PARTITION)
    indent = "    " * ("def _plan_for_peak_limit(" in tree.text(PARTITIONERS))
    choice, draws = (textwrap.indent(each, indent) for each in (_CHOICE, _DRAWS))
    tree.insert_after(PARTITIONERS, choice, draws)


_CHOICE = """\
    saved_values = choose_saved_values_set(
        joint_graph,
        node_info,
        memory_budget=memory_budget,
    )
"""
_DRAWS = """\
    if memory_budget < 1:
        saved_values = _save_random_draws(saved_values, joint_graph, node_info)
"""


def _wire_barrier(tree: Tree) -> None:
    scheduler = "torch/_inductor/scheduler.py"
    if "bars_fusion" in tree.text(scheduler):
        return

    importing = f"        from {MODULE}.inductor import barrier\n\n"
    tree.insert_after(
        scheduler,
        "        if not V.choices.can_fuse(self, node1, node2, shared_data_score):\n"
        "            return False\n\n",
        f"{importing}"
        "        if barrier.bars_fusion(node1, node2):\n            return False\n\n",
    )
    tree.insert_after(
        "torch/_inductor/codegen/wrapper.py",
        "    def push(self, key: ReuseKey, item: FreeIfNotReusedLine) -> None:\n",
        f"{importing}        if barrier.bars_reuse():\n            return\n",
    )
    tree.insert_after(
        "torch/_inductor/codecache.py",
        "        self.cache_key_tag = cconfig.cache_key_tag\n",
        f"\n{importing}        self.is_peak_planned = barrier.is_protected(gm)\n",
    )


def _wire_lowering(tree: Tree) -> None:
    graph = "torch/_inductor/graph.py"
    if "lowering.run(super()" in tree.text(graph):
        return
    timed = '        with dynamo_timed("GraphLowering.run"):\n'
    tree.replace(
        graph,
        f"{timed}            return super().run(*args)\n",
        f"        from {MODULE}.inductor import (\n"
        "            lowering,\n        )\n\n"
        f"{timed}            return lowering.run(super().run, self, *args)\n",
    )


def _wire_limit(tree: Tree) -> None:
    if "activation_memory_peak_limit" in tree.text(CONFIG):
        return
    tree.insert_after(
        CONFIG,
        '\nactivation_memory_budget_runtime_estimator = "flops"\n',
        """
# The most bytes that one compiled graph may hold during its forward and backward,
# above what was live before: activations, temporaries and gradients. The
# partitioner recomputes what takes the least time within it, and ignores
# activation_memory_budget. If no plan fits, it warns and uses the lowest.
activation_memory_peak_limit: int | None = None
""",
    )
    tree.insert_after(
        CACHE,
        " = _get_custom_estimator_solver_uuids(config)\n",
        f"""\
        if config.activation_memory_peak_limit is not None:
            from {MODULE}.policy import (
                setting,
            )

            # The limit itself is in the config. A plan depends on these too.
            self.peak_setting = (
                torch.get_num_threads(),
                str(setting.current_accelerators()),
            )
""",
    )
    tree.insert_after(
        "torch/_inductor/fx_passes/joint_graph.py",
        "    from .post_grad import remove_noop_ops\n\n",
        f"""\
    if torch._functorch.config.activation_memory_peak_limit is not None:
        from {MODULE}.rules import inputs

        # A clone is how a user keeps a plan from rereading an input that changes.
        remove_noop_ops = functools.partial(inputs.keep_snapshots, remove_noop_ops)

""",
    )
    # Any solver whose plans fit will do, so this does not wait for the exact one.
    solver = SOLVER if tree.read(SOLVER_MODULE) else "greedy_knapsack"
    call = f"joint, limit, budget, {solver}, may_replay"
    call = call if solver != SOLVER else f"\n        {call}\n    "
    helper = f"""\
def _plan_for_peak_limit(
    joint_graph: fx.Graph, node_info: NodeInfo, num_fwd_outputs: int, budget: float
) -> Any:
    if (limit := config.activation_memory_peak_limit) is None:
        return None
    from ._activation_checkpointing.planning.graph.joint import JointGraph
    from ._activation_checkpointing.planning.policy.entry import plan_for_limit

    # Traced hooks are written for activations, and might round a generator's state.
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    may_replay = not (hooks and isinstance(hooks[0], fx.GraphModule))
    joint = JointGraph(joint_graph, node_info, num_fwd_outputs)
    return plan_for_limit({call})


"""
    tree.replace(PARTITIONERS, _PARTITION, helper + _PARTITION)
    choice = _CHOICE + _DRAWS * (_DRAWS in tree.text(PARTITIONERS))
    tree.replace(
        PARTITIONERS,
        choice,
        """\
    peak_plan = _plan_for_peak_limit(
        joint_graph, node_info, num_fwd_outputs, memory_budget
    )
    if peak_plan is not None:
        saved_values = list(peak_plan.choice.saved)
    else:
"""
        + textwrap.indent(choice, "    "),
    )
    rest = "        joint_module,\n        saved_values,\n        # pyrefly"
    tree.replace(
        PARTITIONERS,
        f"    fw_module, bw_module = _extract_fwd_bwd_modules(\n{rest}",
        "    extract = peak_plan.extract if peak_plan else _extract_fwd_bwd_modules\n"
        f"    fw_module, bw_module = extract(\n{rest}",
    )


RANDOM_DRAWS = Recipe(
    "random-draws",
    "Save random draws that the backward would otherwise draw again",
    "Below activation_memory_budget 1 the partitioner may recompute a random op, and "
    "replays only those under a checkpoint. The backward then sees other dropout masks "
    "than the forward did, and the gradients are wrong (pytorch/pytorch#190758). This "
    "saves each such op's result, or a smaller tensor made from it, on top of the "
    "budget. Under Inductor that is mostly a seed.",
    _editor("graph/ops rules/draws", _wire_draws, needs_inductor=False),
    "test/functorch/test_ac_random_draws.py",
)


def _stack(*patches: tuple[str, str, str, Callable[[Tree], None]]) -> list[Recipe]:
    """Each patch needs the one before it."""
    recipes: list[Recipe] = []
    for name, subject, why, edit in patches:
        test = f"test/functorch/test_ac_peak_{name.replace('-', '_')}.py"
        needs = tuple(each.slug for each in recipes[-1:])
        recipe = Recipe(f"peak-{name}", subject, why, edit, test, needs, context=2)
        helpers = (_PEAK_HELPERS,) if name == "rules" else ()
        recipes.append(recipe._replace(test_helpers=helpers))
    return recipes


PEAK_STACK = _stack(
    (
        "simulator",
        "Simulate the memory of a forward and its backward",
        "Given ops, sizes and a set of saved tensors, this gives the bytes held at "
        "each op, in the order that the partitioner runs them. It is plain Python. "
        "It can add what the rest of a step holds, which this stack leaves at nothing.",
        _editor("planner/op_graph planner/other_memory planner/liveness"),
    ),
    (
        "search",
        "Search for the quickest saved tensors within a peak",
        "The search cuts the forward where few bytes cross it, so that the backward "
        "rebuilds one segment at a time, and spends the room that is left with the "
        "knapsack solver. It uses no clock and no hash order, so ranks agree.",
        _editor(
            "planner/range_minimum planner/spending planner/cuts planner/descent "
            "planner/search planner/checked"
        ),
    ),
    (
        "rules",
        "Keep gradients right for any choice of saved tensors",
        "A search may recompute anything, so what it must not is found first. Random "
        "ops are saved or replayed, collectives and effects run once, and an input "
        "that may change is copied before the backward rereads it.",
        _editor(
            "graph/nodes graph/ops graph/sizes graph/bounds graph/joint graph/halves "
            "rules/draws rules/inputs rules/replay rules/constraints rules/split"
        ),
    ),
    (
        "reader",
        "Read a joint graph's sizes, times and scratch memory",
        "This turns a joint graph into the simulator's input. An op's time is its "
        "FLOPs or the bytes that it moves, by fixed rates. Rules give what kernels "
        "hold while they run: the CPU's are measured, and CUDA's are from its sources.",
        _editor(
            "costs/call costs/common_scratch costs/cpu_bf16 costs/cpu_convolution "
            "costs/cpu_scratch costs/gpu_scratch costs/flops costs/fusion "
            "costs/timing costs/handover costs/model prediction/reader"
        ),
    ),
    (
        "barrier",
        "Let a partitioner keep Inductor from undoing its plan",
        "Recomputation does not depend on the gradient, so Inductor may fuse one "
        "layer's with another's and hold both. It also keeps dead buffers for reuse. A "
        "mark in the metadata of a graph's inputs turns both off. Nothing sets it yet.",
        _editor("inductor/barrier", _wire_barrier),
    ),
    (
        "lowering",
        "Let a partitioner see how Inductor would lower a graph",
        "A graph whose metadata asks for it is lowered, shown to the caller, and not "
        "compiled.",
        _editor("inductor/lowering", _wire_lowering),
    ),
    (
        "dry-run",
        "Count what Inductor would allocate for a pair of graphs",
        "Inductor fuses and reorders after the partitioner, so a simulation alone can "
        "be wrong. A dry run follows the generated code on the CPU, and the schedule "
        "on a GPU.",
        _editor("inductor/heap inductor/lowered inductor/dry_run"),
    ),
    (
        "choice",
        "Choose saved tensors for a limit on the peak",
        "This joins the search to the dry run. With dynamic shapes it plans for the "
        "top of a range of sizes, and guards the compile with that range.",
        _editor(
            "dynamic/size_range dynamic/size_guards policy/budget policy/peak "
            "policy/setting policy/limits policy/entry"
        ),
    ),
    (
        "limit",
        "Add activation_memory_peak_limit",
        "activation_memory_budget limits what the forward saves, and not what the "
        "backward rebuilds, so a lower budget can raise the peak "
        "(pytorch/pytorch#197838). This option bounds the peak itself, in bytes. It is "
        "None by default, and part of the cache key.",
        _editor("", _wire_limit),
    ),
)
PEAK_LIMIT = PEAK_STACK[-1]

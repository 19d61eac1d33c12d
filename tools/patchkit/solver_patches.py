"""The patches for the knapsack solver."""

import ast
import re

from reporting import ROOT

from .recipe import ANY_SOLVER, CACHE, CONFIG, FOLDER, NotNeeded, PARTITIONERS, Recipe
from .tree import PatchError, Tree


SOLVER = "dp_knapsack_sliding_hirschberg"
KNAPSACK = f"{FOLDER}/knapsack.py"
SOLVER_MODULE = f"{FOLDER}/knapsack_hirschberg.py"
GENERAL_MODULE = f"{FOLDER}/knapsack_general.py"

_BUDGET_TEST = "test/functorch/test_ac_hirschberg_budget.py"
_DP_TEST = "test/functorch/test_ac_dp_budget.py"
_SOLVER_TEST = "test/functorch/test_ac_hirschberg.py"
_CACHE_TEST = "test/functorch/test_ac_solver_cache_key.py"


def _stock_solver(tree: Tree) -> str | None:
    """Return the source of a solver of that name in knapsack.py."""
    text = tree.text(KNAPSACK)
    try:
        statements = ast.parse(text).body
    except SyntaxError as error:
        raise PatchError(f"cannot patch {tree.root / KNAPSACK}: {error}") from None
    for statement in statements:
        if isinstance(statement, ast.FunctionDef) and statement.name == SOLVER:
            return ast.get_source_segment(text, statement)
    return None


def _fix_split(tree: Tree) -> None:
    stock = _stock_solver(tree)
    if stock is None:
        raise NotNeeded("the tree does not hold PyTorch's own Hirschberg solver")
    faulty = "right_capacity = capacity - best_split\n"
    has_fault = faulty in stock and "capacity = capacity + 1\n" in stock
    if not has_fault and "right_capacity = " in stock:
        raise NotNeeded("the tree already has the fix")
    indent = " " * 8
    tree.replace(
        KNAPSACK,
        indent + faulty,
        f"{indent}# Here capacity is the row's length, one more than its last index.\n"
        f"{indent}right_capacity = capacity - 1 - best_split\n",
    )


def _keep_dp_budget(tree: Tree) -> None:
    if "by_density = sorted(" in tree.text(KNAPSACK):
        return
    tree.insert_after(
        KNAPSACK,
        "    max_runtime = dp[n][quantized_max_memory].item()\n",
        """
    # The table's sizes are rounded, and the smallest to zero, so the true ones may not
    # fit. Then drop the least runtime per byte, and refill the room that this leaves.
    room = max_memory * (1 + 1e-12) - sum(memory[i] for i in saved_items)
    if room < 0:
        saved = set(saved_items)
        sized = (i for i in range(n) if memory[i] > 0)
        by_density = sorted(sized, key=lambda i: runtime[i] / memory[i])
        for i in by_density:
            if room < 0 and i in saved:
                saved.remove(i)
                room += memory[i]
        for i in reversed(by_density):
            if i not in saved and memory[i] <= room:
                saved.add(i)
                room -= memory[i]
        saved_items = sorted(saved)
        recomputable_items = [i for i in reversed(range(n)) if i not in saved]
        max_runtime = float(sum(runtime[i] for i in saved_items))
""",
    )


def _carry(tree: Tree, name: str) -> str:
    """Return the start of a statement that imports from the file."""
    source = ROOT / "torch_overlay/_solver" / name.rpartition("/")[2]
    tree.edited[name] = source.read_text("utf-8")
    return _import_from(name)


def _import_from(name: str) -> str:
    return f"from {name.removesuffix('.py').replace('/', '.')} import"


def _carry_solver(tree: Tree) -> None:
    tree.find(KNAPSACK, "def dp_knapsack(")
    start = _carry(tree, SOLVER_MODULE)
    if stock := _stock_solver(tree):
        tree.replace(KNAPSACK, f"\n\n{stock}\n", "")
    if not any(s in tree.text(KNAPSACK) for s in (start, _import_from(GENERAL_MODULE))):
        export = f"{start} (\n    {SOLVER},  # noqa: F401\n)\n"
        first = re.search(r"^import torch\n", tree.text(KNAPSACK), re.MULTILINE)
        anchor = "\nimport torch\n" if first and first.start() else "import torch\n"
        tree.insert_after(KNAPSACK, anchor, export)
    if (quantized := "# used memory-efficient quantized DP solution\n") in tree.text(
        CONFIG
    ):
        exact = "# is exact on the unrounded sizes, and needs little memory.\n"
        tree.replace(CONFIG, quantized, exact)


def _generalize_solver(tree: Tree) -> None:
    if (start := _carry(tree, GENERAL_MODULE)) not in tree.text(KNAPSACK):
        tree.replace(KNAPSACK, _import_from(SOLVER_MODULE), start)


def _add_solver(tree: Tree) -> None:
    _carry_solver(tree)
    if SOLVER not in tree.text(PARTITIONERS):
        tree.insert_after(
            PARTITIONERS, "knapsack import (\n    dp_knapsack,\n", f"    {SOLVER},\n"
        )
        tree.insert_after(
            PARTITIONERS,
            "        return dp_knapsack(memory, runtimes, max_memory)\n",
            f'    elif SOLVER == "{SOLVER}":\n'
            f"        return {SOLVER}(memory, runtimes, max_memory)\n",
        )
    if SOLVER not in tree.text(CONFIG):
        setting = 'activation_memory_budget_solver = "dp"\n'
        comment = f'# "{SOLVER}" is exact on the unrounded sizes.\n'
        tree.replace(CONFIG, setting, comment + setting)


def _key_on_solver(tree: Tree) -> None:
    unsaved = re.search(r"_save_config_ignore = \[[^\]]*", tree.text(CONFIG))
    if not unsaved or '"activation_memory_budget_solver"' not in unsaved[0]:
        raise NotNeeded(
            "the solver's name is already in the key, with the whole config"
        )
    if "self.builtin_estimator_solver_names" in tree.text(CACHE):
        raise NotNeeded("the tree already has it")
    tree.insert_after(
        CACHE,
        " = _get_custom_estimator_solver_uuids(config)\n",
        """\
        # Built-in choices have no uuid, so their names stand for them.
        self.builtin_estimator_solver_names = [
            choice if isinstance(choice, str) else None
            for choice in (
                config.activation_memory_budget_runtime_estimator,
                config.activation_memory_budget_solver,
            )
        ]
""",
    )


_CREDIT = (
    "The sliding row and Hirschberg's split are Jędrzej Maczan's method "
    "(pytorch/pytorch#160914, arXiv:2608.08740)."
)
FIX_SPLIT = Recipe(
    "fix-hirschberg-split",
    "Fix an off-by-one in the Hirschberg knapsack solver's split",
    "The split takes the left half's share from the row's length, which is one more "
    "than the capacity. Every split so hands out one unit that does not exist, and the "
    "plan can exceed activation_memory_budget (pytorch/pytorch#197871). Sizes are "
    "still rounded after this patch, so a plan can still overrun by that rounding.",
    _fix_split,
    _BUDGET_TEST,
)
KEEP_DP_BUDGET = Recipe(
    "keep-dp-budget",
    "Keep the default knapsack solver within activation_memory_budget",
    "dp_knapsack rounds each size to 1/10,000 of the whole, so it takes every smaller "
    "tensor for free. On 54 knapsacks recorded from nine models, 16 of its plans are "
    "over the budget, by a median of 5% and at worst 39%. Such a plan now drops its "
    "least valuable bytes until it fits, and refills what is left. All 16 then fit, "
    "and save within 1.1% of the most runtime that can. A plan that fitted is "
    "unchanged. Rounding sizes up would also fit, but loses up to 15%.",
    _keep_dp_budget,
    _DP_TEST,
    context=2,  # so that it does not depend on what follows the function
)
REPLACE_SOLVER = Recipe(
    "replace-hirschberg-solver",
    "Make the Hirschberg knapsack solver exact and fast",
    "The solver rounds sizes to 1/10,000 and holds float32 rows, so plans overrun the "
    "budget or lose value, and its row is as wide as the budget's number. This one "
    "compares integers on the true sizes, groups identical items, settles most groups "
    f"by the fractional bound, and limits its own memory and work. {_CREDIT}",
    _carry_solver,
    _SOLVER_TEST,
)
ADD_SOLVER = Recipe(
    "add-hirschberg-solver",
    "Add an exact knapsack solver that needs little memory",
    "dp_knapsack rounds sizes to 1/10,000 and fills a whole float32 table, so plans "
    f"overrun the budget or lose value. {SOLVER} is exact on the true sizes, keeps one "
    f"row, and needs no SciPy. The default solver is unchanged. {_CREDIT}",
    _add_solver,
    _SOLVER_TEST,
)
KEY_ON_SOLVER = Recipe(
    "key-cache-on-solver",
    "Put the knapsack solver's name in the AOTAutograd cache key",
    "The solver and the runtime estimator are left out of the saved config, and only "
    "custom ones add a uuid to the key. After a change from one built-in name to "
    "another, the cache serves the old plan. This patch stands alone.",
    _key_on_solver,
    _CACHE_TEST,
)
GENERALIZE_SOLVER = Recipe(
    "generalize-hirschberg-solver",
    "Make the Hirschberg knapsack solver cope with hard instances",
    "No recorded model needs this, so it is not in the default series. Dense rows "
    "solve "
    "instances in which the fractional bound settles little, as in published "
    "benchmarks. Recovering the grid that the sizes lie on makes ties fall the same "
    "way in any unit. At the limit of work, coarser values narrow the gap, and a "
    "direct call can pass exact=True to lift that limit.",
    _generalize_solver,
    _SOLVER_TEST,
    needs=(ANY_SOLVER,),
    test_prefix="test_general_",
    context=1,  # so that one file serves most releases
)

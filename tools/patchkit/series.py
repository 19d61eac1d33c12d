"""Which patches a tree needs, judged by what it holds, and what each one changes."""

import ast
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from reporting import ROOT

from .planning_patches import PEAK_LIMIT, PEAK_STACK, RANDOM_DRAWS
from .recipe import ANY_SOLVER, NotNeeded, PARTITIONERS, Recipe
from .solver_patches import (
    ADD_SOLVER,
    FIX_SPLIT,
    GENERALIZE_SOLVER,
    KEEP_DP_BUDGET,
    KEY_ON_SOLVER,
    REPLACE_SOLVER,
    SOLVER,
)
from .tree import PatchError, Tree


RECIPES = [
    *(FIX_SPLIT, REPLACE_SOLVER, ADD_SOLVER, KEY_ON_SOLVER, KEEP_DP_BUDGET),
    *(GENERALIZE_SOLVER, RANDOM_DRAWS, *PEAK_STACK),
]
# Each is named for its last patch, and needs none of the others.
PULL_REQUESTS = [
    *(FIX_SPLIT, KEY_ON_SOLVER, KEEP_DP_BUDGET, REPLACE_SOLVER, ADD_SOLVER),
    *(RANDOM_DRAWS, PEAK_LIMIT),
]


class Change(NamedTuple):
    name: str
    before: str | None
    after: str


class Patch(NamedTuple):
    recipe: Recipe
    changes: list[Change]


def build_series(tree: Tree, only: str | None = None) -> tuple[list[Patch], list[str]]:
    """Return the patches that the tree needs, and a note on each that it does not.

    ``only`` names one patch, which comes with those that it depends on.
    """
    patches, notes = [], []
    for recipe in _chosen(tree, only):
        before = Tree(tree.root)
        before.edited = dict(tree.edited)
        try:
            recipe.edit(tree)
            if all(before.read(name) == text for name, text in tree.edited.items()):
                raise NotNeeded("the tree already has it")
        except NotNeeded as reason:
            notes.append(f"skipped {recipe.slug}: {reason}")
            if recipe.slug == only:
                return [], notes[-1:]
            continue
        _carry_test(tree, recipe)
        changes = [
            Change(n, before.read(n), tree.edited[n]) for n in sorted(tree.edited)
        ]
        patches.append(Patch(recipe, [c for c in changes if c.before != c.after]))
    return patches, notes


def pull_requests(root: Path, patches: list[Patch]) -> dict[str, list[Patch]]:
    """Return those of a series, each made for the tree with no other applied."""
    present = {patch.recipe for patch in patches}
    names = (recipe.slug for recipe in PULL_REQUESTS if recipe in present)
    return {name: build_series(Tree(root), name)[0] for name in names}


def _chosen(tree: Tree, only: str | None) -> list[Recipe]:
    solver, other = REPLACE_SOLVER, ADD_SOLVER
    if SOLVER not in tree.text(PARTITIONERS):
        solver, other = other, solver
    if only == other.slug:
        raise PatchError(f"{only} is for other releases: this tree takes {solver.slug}")
    wanted, chosen = {only}, []
    for recipe in reversed(RECIPES):
        names = {recipe.slug, ANY_SOLVER} if recipe is solver else {recipe.slug}
        is_default = only is None and recipe is not GENERALIZE_SOLVER
        if recipe is not other and (is_default or names & wanted):
            wanted.update(recipe.needs)
            chosen.append(recipe)
    return chosen[::-1]


def _carry_test(tree: Tree, recipe: Recipe) -> None:
    later = RECIPES[RECIPES.index(recipe) + 1 :]
    prefixes = [r.test_prefix for r in later if r.test == recipe.test and r.needs]
    for name in recipe.test_helpers:
        tree.edited[name] = (ROOT / name).read_text("utf-8")
    text = _without_tests((ROOT / recipe.test).read_text("utf-8"), prefixes)
    if tree.classifies_tests():
        text = text.replace(
            "common_utils import run_tests, TestCase\n",
            "common_utils import (\n"
            "    HardwareClassification,\n    run_tests,\n    TestCase,\n)\n",
        ).replace(
            "(TestCase):\n",
            "(TestCase):\n    hw_classification = HardwareClassification.GENERIC\n\n",
        )
    tree.edited[recipe.test] = text


def _without_tests(text: str, prefixes: Sequence[str]) -> str:
    lines, unwanted = text.splitlines(True), set[int]()
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.FunctionDef) and node.name.startswith(tuple(prefixes)):
            first = min([node.lineno, *(each.lineno for each in node.decorator_list)])
            # With the blank line above it.
            unwanted.update(range(first - 1, (node.end_lineno or first) + 1))
    return "".join(line for n, line in enumerate(lines, 1) if n not in unwanted)

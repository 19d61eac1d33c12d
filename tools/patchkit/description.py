"""The text of the pull request for some patches."""

import textwrap
from pathlib import Path
from typing import Any

from benchmarks import solver_report

from .planning_patches import PEAK_LIMIT, PEAK_STACK, RANDOM_DRAWS
from .recipe import Recipe
from .solver_patches import (
    ADD_SOLVER,
    FIX_SPLIT,
    GENERALIZE_SOLVER,
    KEY_ON_SOLVER,
    REPLACE_SOLVER,
)


_TOPICS = {
    "the knapsack solver": {FIX_SPLIT, REPLACE_SOLVER, ADD_SOLVER, GENERALIZE_SOLVER},
    "the solver's cache key": {KEY_ON_SOLVER},
    "random draws": {RANDOM_DRAWS},
    "a peak limit": set(PEAK_STACK),
}
_ISSUES = {
    FIX_SPLIT: "Fixes #197871",
    RANDOM_DRAWS: "Fixes #190758, as #190759 and #191684 also set out to",
    PEAK_LIMIT: "Fixes #197838",
}
_CHANGES_IN_BEHAVIOUR = {
    FIX_SPLIT: "The fix changes plans that it had put over the budget.",
    REPLACE_SOLVER: "The solver's name and arguments stay, and so does the default. "
    "For those who select it, plans change where they were over budget, not optimal "
    "or tied, and invalid input raises `ValueError`.",
    RANDOM_DRAWS: "Below budget 1, a graph with random ops may save more than before.",
    PEAK_LIMIT: "The peak limit is off by default.",
}
_WHY_NOT_GREEDY = (
    "`greedy` always fits too, is faster, and loses little on these models, so it is a "
    "sound choice. An exact solver is worth having where a few large items make up the "
    "budget, since `greedy` has no bound there, or as a reference. `dp` is near the "
    "optimum whenever it fits, and its fault is the overruns."
)


def describe(recipes: list[Recipe], only: str | None, run: dict[str, Any]) -> str:
    summary = [f"{n}. **{r.subject}.** {r.why}" for n, r in enumerate(recipes, 1)]
    if only == PEAK_LIMIT.slug or (only is None and PEAK_LIMIT in recipes):
        rfc = Path(__file__).with_name("peak_limit_rfc.md").read_text("utf-8").strip()
        summary = [rfc, "### The patches", *summary] if only else [*summary, rfc]
    if {ADD_SOLVER, REPLACE_SOLVER, GENERALIZE_SOLVER} & set(recipes):
        summary += [
            "### The solver's figures",
            "Knapsacks recorded from the partitioner on full-size models, on "
            f"{run['machine']}. `ours` has the optional patch for hard instances, and "
            "`ours, first patch` does not. Time is a geometric mean. One solve is a "
            "small part of partitioning, so the gain is mainly plans that are right.",
            solver_report.suite_table(run["rows"], "models"),
            _WHY_NOT_GREEDY,
        ]
    issues = [_ISSUES[r] for r in recipes if r in _ISSUES]
    issue = "\n".join(issues) or "Fixes #<!-- an actionable issue -->"
    changes = (_CHANGES_IN_BEHAVIOUR.get(recipe) for recipe in recipes)
    breaking = " ".join(["No.", *filter(None, changes)])
    quoted = textwrap.indent("\n\n".join(summary), "> ", lambda line: True)
    return f"""\
# {_title(recipes, only)}

## Issue

{issue}

## Summary

<!-- Say in your own words why this change matters. AI_POLICY.md requires it. -->

The code, its tests and the text quoted here were written by a language model.

{quoted.replace("> " + chr(10), ">" + chr(10))}

## Checklist

- [ ] PyTorch's full lint passes
- [x] Each patch has tests
- [x] Docstrings describe the new behaviour
- [x] Benchmark figures come with the change that affects speed

## BC-breaking?

{breaking}
"""


def _title(recipes: list[Recipe], only: str | None) -> str:
    if only or len(recipes) == 1:
        return "[RFC] " * (recipes[-1] is PEAK_LIMIT) + recipes[-1].subject
    topics = [topic for topic, own in _TOPICS.items() if own.intersection(recipes)]
    listed = " and ".join(filter(None, (", ".join(topics[:-1]), topics[-1])))
    return f"Activation memory: {listed}"

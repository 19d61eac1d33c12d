"""The text of each pull request, and of the list of them."""

import textwrap
from pathlib import Path
from typing import Any

from benchmarks import solver_report
from reporting import markdown_table

from .planning_patches import PEAK_LIMIT, RANDOM_DRAWS
from .recipe import Recipe
from .solver_patches import (
    ADD_SOLVER,
    FIX_SPLIT,
    GENERALIZE_SOLVER,
    KEEP_DP_BUDGET,
    REPLACE_SOLVER,
)


_ISSUES = {
    FIX_SPLIT: "Fixes #197871",
    RANDOM_DRAWS: "Fixes #190758, as #190759 and #191684 also set out to",
    PEAK_LIMIT: "Fixes #197838",
}
_CHANGES_IN_BEHAVIOUR = {
    FIX_SPLIT: "The fix changes plans that it had put over the budget.",
    KEEP_DP_BUDGET: "Only plans that were over the budget change. They save less.",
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


def describe(recipes: list[Recipe], run: dict[str, Any]) -> str:
    last = recipes[-1]
    summary = [f"{n}. **{r.subject}.** {r.why}" for n, r in enumerate(recipes, 1)]
    summary = summary if recipes[1:] else [last.why]
    if last is PEAK_LIMIT:
        summary = [_page("peak_limit_rfc.md"), "### The patches", *summary]
    if last is RANDOM_DRAWS:
        summary.append(_page("random_draws_comparison.md"))
    if {ADD_SOLVER, REPLACE_SOLVER, GENERALIZE_SOLVER} & set(recipes):
        summary += [
            "### The solver's figures",
            "Knapsacks recorded from the partitioner on full-size models, on "
            f"{run['machine']}. `ours, first patch` is this solver, and `ours` adds an "
            "extension for hard instances that no model needs. Time is a geometric "
            "mean. One solve is a small part of partitioning, so the gain is mainly "
            "plans that are right.",
            solver_report.suite_table(run["rows"], "models"),
            _WHY_NOT_GREEDY,
        ]
    issues = [_ISSUES[r] for r in recipes if r in _ISSUES]
    issue = "\n".join(issues) or "Fixes #<!-- an actionable issue -->"
    changes = (_CHANGES_IN_BEHAVIOUR.get(recipe) for recipe in recipes)
    breaking = " ".join(["No.", *filter(None, changes)])
    quoted = textwrap.indent("\n\n".join(summary), "> ", lambda line: True)
    return f"""\
# {"[RFC] " * (last is PEAK_LIMIT)}{last.subject}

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


def _page(name: str) -> str:
    return Path(__file__).with_name(name).read_text("utf-8").strip()


def overview(pull_requests: list[Recipe]) -> str:
    rows = [
        [f"[`{each.slug}`]({each.slug}/PULL_REQUEST.md)", each.subject]
        for each in pull_requests
    ]
    return f"""\
# Pull requests for PyTorch

Each folder is one pull request, with its description and its patches. It needs none of
the others: apply it with `git am FOLDER/*.patch`.

{markdown_table(["Folder", "Change"], rows)}

The patches beside this file are all of them as one series, for a PyTorch that you build
yourself. The code, its tests and these texts were written by a language model.
"""

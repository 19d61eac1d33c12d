"""A series as files: ``git format-patch`` mails and a pull request description.

The diffs are written here, since git's own output varies with its version and config.
"""

import datetime
import difflib
import json
import textwrap
from email.utils import format_datetime, formataddr, parseaddr
from typing import Any

from benchmarks import solver_report

from .description import describe, overview
from .series import Change, Patch, pull_requests
from .tree import PatchError, Tree


DESCRIPTION = "PULL_REQUEST.md"


def render(
    tree: Tree, patches: list[Patch], author: str, only: str | None = None
) -> dict[str, str]:
    """Return the text of each output file, by its path in the output folder.

    A whole series also gets a folder for each of its pull requests.
    """
    if not patches:
        return {}
    name, address = parseaddr(author)
    if not name or "@" not in address:
        raise PatchError(f"the author must read 'Name <address>', got {author!r}")
    run = _saved_benchmark()
    # Any fixed date makes the output repeatable. This one says when the figures held.
    date = datetime.datetime.fromisoformat(f"{run['date']}T00:00+00:00")
    files = {}
    for number, (recipe, changes) in enumerate(patches, 1):
        files[f"{number:04}-{recipe.slug}.patch"] = (
            f"From {'0' * 40} Mon Sep 17 00:00:00 2001\n"
            f"From: {formataddr((name, address))}\n"
            f"Date: {format_datetime(date)}\n"
            f"Subject: [PATCH] {recipe.subject}\n"
            "MIME-Version: 1.0\n"
            "Content-Type: text/plain; charset=UTF-8\n"
            "Content-Transfer-Encoding: 8bit\n\n"
            f"{textwrap.fill(recipe.why, 72, break_on_hyphens=False)}\n---\n"
            + "".join(_diff(tree, change, recipe.context) for change in changes)
        )
    if only:
        return files | {DESCRIPTION: describe([p.recipe for p in patches], run)}
    parts = pull_requests(tree.root, patches)
    files[DESCRIPTION] = overview([each[-1].recipe for each in parts.values()])
    for slug, part in parts.items():
        texts = render(tree, part, author, slug)
        files |= {f"{slug}/{path}": text for path, text in texts.items()}
    return files


def _saved_benchmark() -> dict[str, Any]:
    if not solver_report.SAVED_RUN.exists():
        raise PatchError(
            f"{solver_report.SAVED_RUN} is missing: run tools/benchmark_solver.py"
        )
    return json.loads(solver_report.SAVED_RUN.read_text())


def _diff(tree: Tree, change: Change, context: int) -> str:
    name, before, after = change
    header = f"diff --git a/{name} b/{name}\n"
    if before is None:
        header += "new file mode 100644\n"
    ending = "\r\n" if tree.is_committed_with_crlf(name) else "\n"
    old, new = (t.replace("\n", ending).splitlines(True) for t in (before or "", after))
    source = "/dev/null" if before is None else f"a/{name}"
    return header + "".join(
        line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"
        for line in difflib.unified_diff(old, new, source, f"b/{name}", n=context)
    )

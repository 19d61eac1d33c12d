"""PyTorch's static rules, applied to what a series adds."""

import ast
import difflib
import re
import subprocess
import sys
from collections.abc import Iterator

from reporting import ROOT

from .recipe import PARTITIONERS
from .series import Change


_LINE_RULES = {
    r"\t": "a tab",
    r"[ \t]$": "trailing space",
    r"#\s*noqa(?!:)": "an unqualified noqa",
    r"#\s*type:\s*ignore(?!\[)": "an unqualified type: ignore",
}
_TEST_RULES = {
    r'\A# Owner\(s\): \["module: functorch"\]\n': "an owner on the first line",
    r"from torch\.testing\._internal\.common_utils import [^)]*TestCase": "TestCase",
    r"\n    run_tests\(\)\n\Z": "a closing run_tests()",
}


def problems(change: Change, classifies_tests: bool) -> Iterator[str]:
    """Yield each broken rule. Faults that the file had before do not count."""
    name, before, after = change
    diff = difflib.unified_diff((before or "").splitlines(), after.splitlines(), n=0)
    added = "\n".join(line[1:] for line in list(diff)[2:] if line.startswith("+"))
    rules = dict(_LINE_RULES)
    if name.startswith("torch/"):
        rules[r"^\s*assert\b"] = "a bare assert"
    if name == PARTITIONERS:
        rules[r"\bset[(\[]"] = "set in place of OrderedSet"
    for pattern, fault in rules.items():
        if re.search(pattern, added, re.MULTILINE):
            yield f"{name} adds {fault}"
    if name.startswith("test/") and "/test_" in name:
        yield from _test_problems(name, after, classifies_tests)

    spelling = _run(added, "codespell_lib", "-")
    if spelling.returncode:
        yield f"{name} fails codespell: {spelling.stdout}{spelling.stderr}"
    for check in (["check", "--output-format=concise"], ["format", "--check"]):
        ruff = ["ruff", *check, f"--config={ROOT / 'pyproject.toml'}", "--no-cache"]
        ruff += ["--quiet", f"--stdin-filename={name}", "-"]
        new, old = _run(after, *ruff), _run(before or "", *ruff)
        if _faults(new) > _faults(old):
            yield f"{name} fails ruff {check[0]}: {_news(new, old)}{new.stderr}"


def _test_problems(name: str, text: str, classifies_tests: bool) -> Iterator[str]:
    for pattern, wanted in _TEST_RULES.items():
        if not re.search(pattern, text):
            yield f"{name} lacks {wanted}"
    for node in ast.parse(text).body:
        if isinstance(node, ast.ClassDef):
            declared = "hw_classification" in ast.unparse(node)
            if declared != classifies_tests:
                yield f"{name}: hw_classification on {node.name} is wrong here"


def _run(text: str, *module: str) -> "subprocess.CompletedProcess[str]":
    command = [sys.executable, "-m", *module]
    return subprocess.run(command, input=text, capture_output=True, encoding="utf-8")


def _news(
    new: "subprocess.CompletedProcess[str]", old: "subprocess.CompletedProcess[str]"
) -> str:
    """Return the faults that are not the old ones on other lines."""
    known = {line.partition(" ")[2] for line in old.stdout.splitlines()}
    lines = new.stdout.splitlines(keepends=True)
    return "".join(
        each for each in lines if each.strip().partition(" ")[2] not in known
    )


def _faults(result: "subprocess.CompletedProcess[str]") -> int:
    return result.returncode and max(result.stdout.count("\n"), 1)

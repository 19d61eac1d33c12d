"""The patch generator, on copies of the installed PyTorch's sources."""

import json
import shutil
from pathlib import Path

import pytest
from benchmarks import solver_report
from patchkit import lint, published
from patchkit.series import (
    build_series,
    CACHE,
    Change,
    KNAPSACK,
    PARTITIONERS,
    SOLVER_MODULE,
)
from patchkit.tree import Tree
from patchkit.verify import git
from support import python, ROOT

import torch


AUTHOR = "Tëst Author <author@example.invalid>"


@pytest.fixture
def tree(tmp_path):
    root = tmp_path / "py torch"
    installed = Path(torch.__file__).parent
    skip = shutil.ignore_patterns("__pycache__")
    shutil.copytree(installed / "_functorch", root / "torch/_functorch", ignore=skip)
    shutil.copy(installed / "version.py", root / "torch")
    return root


def make_patch(*arguments, **variables):
    return python(ROOT / "tools/make_patch.py", *arguments, **variables)


def generate(tree, name="out", *more):
    out = tree.parent / name
    return make_patch("--torch-src", tree, "--out", out, "--author", AUTHOR, *more), out


def commit_all(tree):
    git(tree, "init")
    git(tree, "add", "--all")
    git(tree, "commit", "--message=base")


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*.*")}


def test_the_series_applies_carries_our_files_and_is_then_skipped(tree):
    before = contents(tree)
    _, out = generate(tree)
    assert contents(tree) == before
    assert contents(out) == contents(generate(tree, "again")[1])

    commit_all(tree)
    git(tree, "am", *sorted(out.glob("*.patch")))
    assert git(tree, "log", "-1", "--format=%an <%ae>").strip() == AUTHOR
    ours = (ROOT / "torch_overlay/solver.py").read_bytes()
    assert (tree / SOLVER_MODULE).read_bytes() == ours

    result, _ = generate(tree)
    assert result.stdout.count("skipped") == 3
    assert not list(out.glob("*.patch"))


def test_a_tree_with_the_first_patch_gets_the_rest(tree):
    first, *rest = sorted(generate(tree)[1].glob("*.patch"))
    commit_all(tree)
    git(tree, "am", first)
    _, out = generate(tree, "rest")
    assert [p.name[5:] for p in sorted(out.glob("*.patch"))] == [
        p.name[5:] for p in rest
    ]


def test_the_version_number_does_not_choose_the_patches(tree):
    names = set(contents(generate(tree)[1]))
    (tree / "torch/version.py").write_text("__version__ = '3.0.0a0+git1234'\n")
    result, out = generate(tree, "main", "--verify")
    assert result.returncode == 0, result.stderr
    assert set(contents(out)) == names
    assert "HardwareClassification.GENERIC" in next(out.glob("*.patch")).read_text()
    assert "not run: the tests" in result.stdout


@pytest.mark.parametrize("committed_with_crlf", [False, True])
def test_a_crlf_checkout(tree, committed_with_crlf):
    git(tree, "init")
    git(tree, "config", "core.autocrlf", str(not committed_with_crlf))
    for path in tree.rglob("*.py"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    commit_all(tree)
    result, out = generate(tree)
    assert ("--keep-cr" in result.stdout) == committed_with_crlf
    git(tree, "am", *["--keep-cr"][:committed_with_crlf], *sorted(out.glob("*.patch")))
    assert "knapsack_hirschberg" in (tree / KNAPSACK).read_text()


def test_an_unknown_tree_is_named_and_nothing_is_written(tree):
    path = tree / KNAPSACK
    path.write_text(path.read_text().replace("def dp_knapsack(", "def renamed("))
    result, out = generate(tree)
    assert result.returncode == 1
    assert str(path) in result.stderr
    assert "def dp_knapsack(" in result.stderr
    assert not out.exists()


def test_another_series_in_the_folder_is_kept(tree):
    other = tree.parent / "out/0001-mine.patch"
    other.parent.mkdir()
    other.write_text("mine")
    result, out = generate(tree)
    assert "0001-mine.patch" in result.stderr
    assert list(out.iterdir()) == [other]


def test_the_author_comes_from_git(tree):
    git(tree, "init")
    git(tree, "config", "user.name", "Author, Test")
    git(tree, "config", "user.email", "a@example.invalid")
    make_patch("--torch-src", tree, "--out", tree.parent / "out")
    mail = next(tree.parent.glob("out/*.patch")).read_text()
    assert 'From: "Author, Test" <a@example.invalid>' in mail


def test_the_description_follows_the_saved_benchmark(tree, monkeypatch):
    run = json.loads(solver_report.SAVED_RUN.read_text())
    for row in run["rows"]:
        if "seconds" in row:
            row["seconds"] = 1 if row["peer"] == "ours" else 777
    monkeypatch.setattr(solver_report, "SAVED_RUN", tree.parent / "run.json")
    solver_report.SAVED_RUN.write_text(json.dumps(run))
    assert "777x" in published.series_of(tree)["PULL_REQUEST.md"]


def test_check_finds_a_stale_series(tree):
    _, out = generate(tree)
    assert generate(tree, "out", "--check")[0].returncode == 0
    mail = next(out.glob("*.patch"))
    mail.write_text(mail.read_text() + "+edited\n")
    assert str(mail) in generate(tree, "out", "--check")[0].stderr


@pytest.mark.parametrize(
    "name, text, fault",
    [
        (CACHE, "assert 1\n", "bare assert"),
        (CACHE, "x = 1  # no" + "qa\n", "unqualified noqa"),
        (CACHE, "x = 1 \n", "trailing space"),
        (CACHE, "# rec" + "ieve\n", "codespell"),
        (CACHE, "import os\n", "ruff check"),
        (CACHE, "x=1\n", "ruff format"),
        (PARTITIONERS, "x = set()\n", "OrderedSet"),
        ("test/test_x.py", "x = 1\n", "owner"),
        ("test/test_x.py", "class T:\n    pass\n", "hw_classification"),
    ],
)
def test_lint_finds_each_kind_of_fault(name, text, fault):
    assert fault in "\n".join(lint.problems(Change(name, None, text), True))


def test_verify_runs_each_patchs_tests_on_the_installed_torch():
    result = make_patch("--verify", "--author", AUTHOR)
    assert result.returncode == 0, result.stderr
    patches, _ = build_series(Tree(Path(torch.__file__).parents[1]))
    for outcome in ("fails before", "passes after"):
        assert result.stdout.count(outcome) == len(patches)
    assert "CLA" in result.stdout

"""The patch generator, on copies of the installed PyTorch's sources."""

import ast
import json
import math
import shutil
import subprocess
from pathlib import Path

import pytest
from benchmarks import solver_report
from benchmarks.solver_cases import model_cases
from patchkit import lint, published
from patchkit.planning_patches import CORE, PACKAGE, PEAK_STACK
from patchkit.recipe import CACHE, PARTITIONERS
from patchkit.series import build_series, Change, RECIPES
from patchkit.solver_patches import GENERAL_MODULE, KNAPSACK, SOLVER_MODULE
from patchkit.tree import Tree
from patchkit.verify import git
from support import python, ROOT

import torch
from torch._functorch._activation_checkpointing.knapsack import dp_knapsack


AUTHOR = "Tëst Author <author@example.invalid>"
WIRED = ["codecache", "graph", "scheduler", "codegen/wrapper", "fx_passes/joint_graph"]

needs_2_13 = pytest.mark.skipif(torch.__version__ < "2.13", reason="it needs 2.13")


@pytest.fixture
def tree(tmp_path):
    root = tmp_path / "py torch"
    installed = Path(torch.__file__).parent
    skip = shutil.ignore_patterns("__pycache__")
    shutil.copytree(installed / "_functorch", root / "torch/_functorch", ignore=skip)
    for name in ("version.py", *(f"_inductor/{name}.py" for name in WIRED)):
        (root / "torch" / name).parent.mkdir(exist_ok=True)
        shutil.copy(installed / name, root / "torch" / name)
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
    ours = ROOT / "torch_overlay/_solver" / Path(SOLVER_MODULE).name
    assert (tree / SOLVER_MODULE).read_bytes() == ours.read_bytes()
    assert not (tree / GENERAL_MODULE).exists()
    carried = contents(tree / PACKAGE)
    assert carried.items() <= contents(CORE).items()
    assert bool(carried) == (torch.__version__ >= "2.13")

    result, _ = generate(tree)
    assert result.stdout.count("skipped") == len(RECIPES) - 2
    assert not list(out.iterdir())


def slugs(out):
    return [path.stem[5:] for path in sorted(out.glob("*.patch"))]


@needs_2_13
@pytest.mark.parametrize(
    "name, needs, title",
    [
        ("fix-hirschberg-split", [], "# Fix an off-by-one"),
        (
            "replace-hirschberg-solver",
            [],
            "# Make the Hirschberg knapsack solver exact",
        ),
        ("key-cache-on-solver", [], "# Put the knapsack solver's name"),
        ("generalize-hirschberg-solver", ["replace-hirschberg-solver"], "# Make the"),
        ("keep-dp-budget", [], "# Keep the default knapsack solver within"),
        ("random-draws", [], "# Save random draws"),
        (
            "peak-limit",
            [recipe.slug for recipe in PEAK_STACK[:-1]],
            "# [RFC] Add activation_memory_peak_limit",
        ),
    ],
)
def test_only_writes_one_change_with_what_it_needs(tree, name, needs, title):
    _, out = generate(tree, "out", "--only", name)
    assert slugs(out) == [*needs, name]
    description = (out / "PULL_REQUEST.md").read_text()
    assert description.startswith(title)
    assert ("#197871" in description) == (name == "fix-hirschberg-split")
    assert ("**Alternatives.**" in description) == (name == "peak-limit")
    assert ("#191684 keeps less" in description) == (name == "random-draws")
    commit_all(tree)
    git(tree, "am", *sorted(out.glob("*.patch")))
    assert f"skipped {name}" in generate(tree, "out", "--only", name)[0].stdout
    assert not slugs(out)
    # The rest of the series still follows.
    git(tree, "am", *sorted(generate(tree)[1].glob("*.patch")))


def test_each_pull_request_applies_with_no_other(tree):
    _, out = generate(tree)
    commit_all(tree)
    base, found = git(tree, "rev-parse", "HEAD").strip(), []
    overview = (out / "PULL_REQUEST.md").read_text()
    for folder in (path for path in out.iterdir() if path.is_dir()):
        git(tree, "am", *sorted(folder.glob("*.patch")))
        git(tree, "reset", "--hard", base)
        assert f"({folder.name}/PULL_REQUEST.md)" in overview
        assert "## Summary" in (folder / "PULL_REQUEST.md").read_text()
        found += slugs(folder)
    assert sorted(found) == sorted(slugs(out))


def test_the_patched_dp_fits_every_recorded_model(tree):
    build_series(target := Tree(tree), "keep-dp-budget")
    exec(target.text(KNAPSACK), patched := {})
    mended = 0
    for case in model_cases(tree):
        memory, runtime, budget = problem = case[2:5]
        before, after = (f(*problem)[1] for f in (dp_knapsack, patched["dp_knapsack"]))
        assert math.fsum(memory[i] for i in after) <= budget * (1 + 1e-12)
        if after != before:
            assert math.fsum(memory[i] for i in before) > budget
            assert sum(runtime[i] for i in after) >= (1 - 0.011) * case.optimum
            mended += 1
    assert mended == 16


def test_only_names_the_choices_for_a_wrong_name(tree):
    assert "random-draws" in generate(tree, "out", "--only", "draws")[0].stderr
    names = ["add-hirschberg-solver", "replace-hirschberg-solver"]
    wrong, right = names if torch.__version__ >= "2.10" else names[::-1]
    assert f"takes {right}" in generate(tree, "out", "--only", wrong)[0].stderr


def test_an_older_tree_skips_the_new_changes_with_a_note(tree):
    path = tree / PARTITIONERS
    path.write_text(path.read_text().replace("_get_memory_budget_annotation", "older"))
    result, out = generate(tree)
    assert "skipped peak-limit: it needs PyTorch 2.13" in result.stdout
    assert slugs(out)[-1] == "keep-dp-budget"
    assert not slugs(generate(tree, "one", "--only", "peak-limit")[1])


def test_the_solver_is_short_and_has_no_hook_for_its_extension():
    path = ROOT / "torch_overlay/_solver" / Path(SOLVER_MODULE).name
    text = path.read_text("utf-8")
    assert len(text.splitlines()) <= 300
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.FunctionDef):
            names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
            assert {each.arg for each in node.args.args} <= names, node.name


@needs_2_13
def test_the_core_brings_no_function_that_pytorch_would_not_call(tree):
    build_series(target := Tree(tree))
    defined, used = set(), set()
    for name, text in target.edited.items():
        for node in ast.walk(ast.parse(text)) if name.startswith("torch/") else ():
            if isinstance(node, ast.FunctionDef) and name.startswith(PACKAGE):
                defined.add(node.name)
            used.add(getattr(node, "id", None) or getattr(node, "attr", None))
    assert "plan_for_limit" in defined
    assert [name for name in defined - used if not name.startswith("__")] == []


def test_a_large_patch_is_stored_once():
    stored = (p for p in published.PATCHES.rglob("*.patch") if not p.is_symlink())
    large = [text for p in stored if (text := p.read_text("utf-8")).count("\n") > 500]
    assert len(large) == len(set(large)) > 2


@pytest.mark.parametrize("start, is_shared", [(1, False), (2, True), (12, True)])
def test_a_patch_is_shared_only_where_git_finds_its_hunk(tmp_path, start, is_shared):
    def series(line):
        hunk = f"@@ -{line},3 +{line},3 @@\n a\n-b\n+c\n d\n"
        return {"0001.patch": f"--- a/file\n+++ b/file\n{hunk}"}

    (tmp_path / "0001.patch").write_text(series(start)["0001.patch"])
    (tmp_path / "file").write_text("above\n" * 4 + "a\nb\nd\n")
    applying = subprocess.run(["git", "apply", "0001.patch"], cwd=tmp_path)
    assert (applying.returncode == 0) == is_shared
    assert (published.stale_files(tmp_path, series(5)) == []) == is_shared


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
    assert set(contents(generate(tree, "main")[1])) == names
    result, out = generate(
        tree, "one", "--verify", "--only", "generalize-hirschberg-solver"
    )
    assert result.returncode == 0, result.stderr
    assert "HardwareClassification.GENERIC" in min(out.glob("*.patch")).read_text()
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
    files = published.series_of(tree)
    (name,) = (name for name in files if "777x" in files[name])
    assert name.endswith("hirschberg-solver/PULL_REQUEST.md")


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


def test_lint_reports_only_what_a_change_adds():
    change = Change("torch/a.py", "old = lost\n", "new = missing\nold = lost\n")
    (problem,) = lint.problems(change, classifies_tests=False)
    assert "`missing`" in problem and "`lost`" not in problem


@pytest.mark.slow
def test_verify_runs_a_patchs_tests_on_the_installed_torch(tmp_path):
    only = "--only", "keep-dp-budget", "--out", tmp_path
    result = make_patch("--verify", *only, "--author", AUTHOR, seconds=1800)
    assert result.returncode == 0, result.stderr
    for outcome in ("fails before", "passes after"):
        assert result.stdout.count(outcome) == 1
    assert "CLA" in result.stdout

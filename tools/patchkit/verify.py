"""Checking a series on a scratch copy of its target."""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from . import lint
from .planning_patches import MODULE
from .published import write_folder
from .render import DESCRIPTION, render
from .series import build_series, Patch, pull_requests
from .tree import PatchError, Tree


FOR_THE_SUBMITTER = """\
Only you can do the rest:
- sign PyTorch's CLA, and run its full lint and CI;
- have a maintainer label the issue `actionable`;
- follow AI_POLICY.md: this code is model-written, so read it, disclose that, and add
  your own commentary. PyTorch refuses fully autonomous contributions."""


def git(repository: Path, *arguments: str | Path) -> str:
    """Run git with none of the user's config, hooks or repository variables."""
    variables = {k: v for k, v in os.environ.items() if not k.startswith("GIT_")}
    variables |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    identity = ["-c", "user.name=scratch", "-c", "user.email=scratch@example.invalid"]
    result = subprocess.run(
        ["git", *identity, *map(str, arguments)],
        cwd=repository,
        env=variables,
        capture_output=True,
        encoding="utf-8",
    )
    if result.returncode:
        raise PatchError(f"git {arguments[0]} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def scratch_repository(root: Path, patches: list[Patch], scratch: Path) -> None:
    """Commit a copy of everything that the series can touch."""
    names = {change.name for patch in patches for change in patch.changes}
    folders = {name.split("/")[1] for name in names if name.startswith("torch/")}
    for folder in {"_functorch", *folders}:
        shutil.copytree(
            root / "torch" / folder,
            scratch / "torch" / folder,
            ignore=shutil.ignore_patterns("__pycache__"),
        )
    tree = Tree(root)
    for name in names:
        if (text := tree.read(name)) is not None:
            ending = "\r\n" if tree.is_committed_with_crlf(name) else "\n"
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / name).write_text(text, "utf-8", newline=ending)
    git(scratch, "init")
    git(scratch, "add", "--all")
    git(scratch, "commit", "--message=base")


def verify(
    root: Path,
    patches: list[Patch],
    files: dict[str, str],
    author: str,
    only: str | None = None,
) -> None:
    """Print each check as it passes, and raise ``PatchError`` at the first to fail."""
    for module in ("ruff", "codespell_lib"):
        if not importlib.util.find_spec(module):
            raise PatchError(f'--verify needs {module}: pip install ".[test]"')
    again = Tree(root)
    regenerated = render(again, build_series(again, only)[0], author, only)
    _require(regenerated == files, "regenerates")
    if only:
        sections = ["## Issue", "## Summary", "## Checklist", "## BC-breaking"]
        has_all = all(each in files[DESCRIPTION] for each in sections)
        _require(has_all, "description's sections")
    broken = [
        problem
        for patch in patches
        for change in patch.changes
        for problem in lint.problems(change, again.classifies_tests())
    ]
    _require(not broken, "ruff, codespell and PyTorch's own rules", "\n".join(broken))

    with tempfile.TemporaryDirectory() as temporary:
        scratch, series = Path(temporary, "pytorch"), Path(temporary, "series")
        write_folder(series, files)
        mails = sorted(series.glob("*.patch"))
        scratch_repository(root, patches, scratch)
        git(scratch, "am", "--keep-cr", *mails)
        written = Tree(scratch)
        matches = all(written.read(name) == text for name, text in again.edited.items())
        _require(matches, "applies with git am")
        for mail in reversed(mails):
            git(scratch, "apply", "--reverse", "--index", mail)
        _require(not git(scratch, "diff", f"HEAD~{len(mails)}"), "reverses")
        if only:
            return _run_tests(root, scratch, patches, mails)
    for slug, part in pull_requests(root, patches).items():
        print(f"{slug}, with no other pull request applied:", flush=True)
        verify(root, part, render(Tree(root), part, author, slug), author, slug)


def _require(passed: bool, check: str, detail: str = "") -> None:
    if not passed:
        raise PatchError(f"FAILED: {check}\n{detail}".strip())
    print(f"ok: {check}", flush=True)


def make_importable(root: Path, scratch: Path) -> dict[str, str]:
    """Link the rest of torch into the copy. Returns the variables that import it."""
    for entry in (root / "torch").iterdir():
        link = scratch / "torch" / entry.name
        if entry.name != "__pycache__" and not link.exists():
            link.symlink_to(entry)
    # In CI, run_tests() would write reports and retry failures.
    unwanted = ("CI", "PYTHONDONTWRITEBYTECODE")
    variables = {
        name: value
        for name, value in os.environ.items()
        if "TORCH_OVERLAY" not in name and name not in unwanted
    }
    return variables | {
        "PYTHONPATH": os.pathsep.join(map(str, (scratch, root))),
        "PYTHONPYCACHEPREFIX": str(scratch.parent / "bytecode"),
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
        "TORCHINDUCTOR_CACHE_DIR": str(scratch.parent / "cache"),
    }


def _run_tests(
    root: Path, scratch: Path, patches: list[Patch], mails: list[Path]
) -> None:
    variables = make_importable(root, scratch)

    def python(*arguments: str) -> "subprocess.CompletedProcess[str]":
        command = [sys.executable, *arguments]
        return subprocess.run(
            command, cwd=scratch, env=variables, capture_output=True, text=True
        )

    probe = python(
        "-c",
        "import torch.testing._internal.common_utils as u; print(u.torch.__file__)",
    )
    if not probe.stdout.startswith(str(scratch)):
        cause = (probe.stderr.strip() or "it holds only part of torch").splitlines()[-1]
        print(
            f"not run: the tests, since this Python cannot import the target ({cause})"
        )
        return
    for (recipe, _), mail in zip(patches, mails):
        test = recipe.test, "-k", recipe.test_prefix
        git(scratch, "apply", "--include=test/*", mail)
        before = python(*test, "--failfast")
        lacks_module = f"No module named '{MODULE}" in before.stderr
        failed = "\nFAILED (" in before.stderr or lacks_module
        _require(failed, f"{recipe.test} fails before {mail.name}", before.stderr)
        git(scratch, "apply", "--exclude=test/*", mail)
        after = python(*test)
        passed = not after.returncode and "Ran 0 tests" not in after.stderr
        _require(passed, f"{recipe.test} passes after it", after.stderr)

"""Check the patch series on every supported release, and run the tests on some.

Sources come from PyPI's macOS wheels, the smallest that hold the Python files. Real
installs come from conda-forge's pytorch-cpu, through micromamba, or from PyPI.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from patchkit import published
from patchkit.render import render
from patchkit.series import build_series
from patchkit.tree import PatchError, Tree
from patchkit.verify import git, scratch_repository, verify
from reporting import markdown_table, ROOT


RELEASES = [
    *("2.6.0", "2.7.1", "2.8.0", "2.9.1", "2.10.0", "2.11.0"),
    *("2.12.1", "2.13.0", "2.14.1", "2.15.0", "2.16.0"),
]
INSTALLS = ["conda:2.6.0", "conda:2.10.0", "pypi:2.16.0"]


def execute(*command: str | Path) -> None:
    print("+", *command, flush=True)
    subprocess.run(list(map(str, command)), cwd=ROOT, check=True)


def fetch_sources(release: str, work: Path) -> Path:
    folder = work / "sources" / release
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=work) as download:
            execute(
                *(sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"),
                *("--only-binary=:all:", "--python-version=3.12", f"--dest={download}"),
                *("--platform=macosx_14_0_arm64", "--platform=macosx_11_0_arm64"),
                f"torch=={release}",
            )
            with zipfile.ZipFile(next(Path(download).glob("*.whl"))) as wheel:
                sources = [name for name in wheel.namelist() if name.endswith(".py")]
                wheel.extractall(Path(download, "tree"), sources)
            folder.parent.mkdir(exist_ok=True)
            Path(download, "tree").rename(folder)
    return folder


def check_series(root: Path) -> None:
    """Verify a fresh series, and apply the one that patches/ holds for the release."""
    tree = Tree(root)
    patches, _ = build_series(tree)
    verify(root, patches, render(tree, patches, published.AUTHOR), published.AUTHOR)
    if stale := published.check(root):
        raise PatchError(f"stale, so pass --write-patches: {', '.join(stale)}")
    with tempfile.TemporaryDirectory() as scratch:
        scratch_repository(root, patches, Path(scratch))
        git(Path(scratch), "am", *sorted(published.folder_for(tree).glob("*.patch")))


def run_suite(install: str, work: Path) -> None:
    source, release = install.split(":")
    prefix = work / "installs" / f"{source}-{release}"
    python = prefix / "bin" / "python"
    if source == "conda" and not python.exists():
        if not shutil.which("micromamba"):
            raise PatchError(
                f"{install} needs micromamba on PATH; or use pypi:{release}"
            )
        packages = ["python=3.12", "pip", f"pytorch-cpu={release}"]
        execute(
            "micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", *packages
        )
    elif not python.exists():
        execute(sys.executable, "-m", "venv", prefix)
    execute(python, "-m", "pip", "install", "-q", f"torch=={release}", "-e", ".[test]")
    # conda-forge's Inductor looks for its headers under CONDA_PREFIX.
    pytest = [python, "-m", "pytest", "-q", "--numprocesses=2", "--dist=loadgroup"]
    execute("env", f"CONDA_PREFIX={prefix}", *map(str, pytest))


def outcome(work: Callable[[], None]) -> str:
    try:
        work()
    except (PatchError, subprocess.CalledProcessError) as error:
        print(error, file=sys.stderr)
        return "FAILED"
    return "passed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--work", type=Path, default=ROOT / ".matrix", help="download cache"
    )
    parser.add_argument(
        "--installs",
        nargs="*",
        default=INSTALLS,
        metavar="SOURCE:RELEASE",
        help=f"where to run the tests (default: {' '.join(INSTALLS)})",
    )
    parser.add_argument(
        "--write-patches", action="store_true", help="only regenerate patches/"
    )
    arguments = parser.parse_args()
    for install in arguments.installs:
        if not install.startswith(("conda:", "pypi:")):
            parser.error(f"{install!r} must read conda:RELEASE or pypi:RELEASE")
    work = arguments.work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    # Each install must test its own torch, with the project installed beside it.
    os.environ.pop("PYTHONPATH", None)

    sources = {r.rpartition(".")[0]: fetch_sources(r, work) for r in RELEASES}
    if arguments.write_patches:
        published.rewrite(sources)
        return
    checks = {
        f"series on {r}": partial(check_series, root) for r, root in sources.items()
    }
    checks |= {f"tests on {i}": partial(run_suite, i, work) for i in arguments.installs}
    rows = []
    for name, check in checks.items():
        print(f"== {name}", flush=True)
        rows.append([name, outcome(check)])
    print(markdown_table(["Check", "Result"], rows))
    sys.exit(any(result != "passed" for _, result in rows))


if __name__ == "__main__":
    main()

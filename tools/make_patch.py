"""Write the patch series that takes this project's changes into a PyTorch tree."""

import argparse
import importlib.util
import subprocess
import sys
from pathlib import Path

from patchkit import published
from patchkit.render import render
from patchkit.series import build_series, RECIPES
from patchkit.tree import PatchError, Tree
from patchkit.verify import FOR_THE_SUBMITTER, verify


def installed_torch() -> Path:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise PatchError("torch is not installed: name a tree with --torch-src")
    return Path(spec.origin).parents[1]


def configured_author(tree: Tree) -> str:
    def setting(key: str) -> str:
        # A checkout may have an identity of its own.
        folder = tree.root if (tree.root / ".git").exists() else None
        command = ["git", "config", key]
        result = subprocess.run(
            command, cwd=folder, capture_output=True, encoding="utf-8"
        )
        if not result.stdout.strip():
            raise PatchError(
                f"git has no {key}: set it, or pass --author 'Name <address>'"
            )
        return result.stdout.strip()

    name = setting("user.name").replace('"', r"\"")
    return f'"{name}" <{setting("user.email")}>'


def fail_if_stale(stale: list[str], remedy: str) -> None:
    if stale:
        raise PatchError("\n".join(["these files are stale:", *stale, remedy]))
    print("the series is up to date")


def run(arguments: argparse.Namespace) -> None:
    tree = Tree(arguments.torch_src or installed_torch())
    if arguments.check and not arguments.out:
        remedy = "Run python tools/release_matrix.py --write-patches"
        fail_if_stale(published.check(tree.root), remedy)
        if not arguments.verify:
            return
    patches, notes = build_series(tree, arguments.only)
    author = arguments.author or configured_author(tree)
    files = render(tree, patches, author, arguments.only)
    print(*notes, sep="\n", end="\n" if notes else "")
    if not patches:
        print(
            "there is no patch to write"
            if arguments.only
            else "the tree needs no patch"
        )
    if arguments.out and arguments.check:
        fail_if_stale(
            published.stale_files(arguments.out, files), "Drop --check to rewrite them"
        )
    elif arguments.out:
        published.write_folder(arguments.out, files)
        for name in files:
            print(f"wrote {arguments.out / name}")
        if any("\r\n" in text for text in files.values()):
            print("this tree is committed with CRLF: apply with git am --keep-cr")
    if arguments.verify and patches:
        verify(tree.root, patches, files, author, arguments.only)
        print(FOR_THE_SUBMITTER)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--torch-src",
        type=Path,
        metavar="DIR",
        help="a checkout or unpacked wheel, never modified (default: installed torch)",
    )
    parser.add_argument("--out", type=Path, help="the folder to write the series to")
    parser.add_argument(
        "--only",
        choices=[recipe.slug for recipe in RECIPES],
        metavar="NAME",
        help="one change, with those that it needs: %(choices)s",
    )
    parser.add_argument("--author", help="'Name <address>' (default: from git config)")
    parser.add_argument(
        "--verify", action="store_true", help="check it on a scratch copy"
    )
    parser.add_argument(
        "--check", action="store_true", help="fail if OUT, or else patches/, is stale"
    )
    arguments = parser.parse_args()
    if not (arguments.out or arguments.verify or arguments.check):
        parser.error("give --out, --verify or --check")
    if arguments.only and arguments.check and not arguments.out:
        parser.error("patches/ holds whole series: give --only an --out to check")
    try:
        run(arguments)
    except (PatchError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()

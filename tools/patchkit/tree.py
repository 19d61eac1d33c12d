"""A PyTorch source tree, read from disk and edited in memory only."""

import re
import subprocess
from pathlib import Path


class PatchError(Exception):
    """Something that the user can mend; printed without a traceback."""


class Tree:
    """Files are named from the checkout's root, and always hold LF line ends."""

    def __init__(self, root: Path) -> None:
        root = root.resolve()
        if (root / "_functorch").is_dir() and root.name == "torch":
            root = root.parent
        if not (root / "torch/_functorch").is_dir():
            raise PatchError(
                f"{root / 'torch/_functorch'} is missing: --torch-src needs a PyTorch "
                "checkout or an unpacked wheel"
            )
        self.root = root
        self.edited: dict[str, str] = {}

    def read(self, name: str) -> str | None:
        if name in self.edited:
            return self.edited[name]
        path = self.root / name
        try:
            return path.read_text(encoding="utf-8") if path.exists() else None
        except (OSError, UnicodeError) as error:
            raise PatchError(f"cannot read {path}: {error}") from None

    def text(self, name: str) -> str:
        text = self.read(name)
        if text is None:
            raise PatchError(
                f"{self.root / name} is missing: PyTorch 2.6 and later have it"
            )
        return text

    def find(self, name: str, wanted: str) -> int:
        """Return the offset of text that must occur exactly once."""
        text = self.text(name)
        if text.count(wanted) != 1:
            raise PatchError(
                f"cannot patch {self.root / name}: looked for one {wanted.strip()!r}, "
                f"and found {text.count(wanted)}"
            )
        return text.index(wanted)

    def replace(self, name: str, old: str, new: str) -> None:
        self.find(name, old)
        self.edited[name] = self.text(name).replace(old, new)

    def insert_after(self, name: str, anchor: str, new: str) -> None:
        self.replace(name, anchor, anchor + new)

    def release(self) -> tuple[int, int] | None:
        # A checkout has no torch/version.py until it is built.
        text = self.read("torch/version.py") or self.read("version.txt") or ""
        found = re.search(r"(?:__version__ = ['\"]|\A)(\d+)\.(\d+)", text)
        return (int(found[1]), int(found[2])) if found else None

    def classifies_tests(self) -> bool:
        """Say whether new test classes must declare their hardware."""
        utilities = self.read("torch/testing/_internal/common_utils.py")
        if utilities is None:
            return (self.release() or (0, 0)) >= (2, 14)
        return "class HardwareClassification" in utilities

    def is_committed_with_crlf(self, name: str) -> bool:
        """A patch must match git's index, where most CRLF checkouts hold LF."""
        if not (self.root / ".git").exists():
            return False
        command = ["git", "ls-files", "--eol", name]
        listing = subprocess.run(command, cwd=self.root, capture_output=True)
        return listing.stdout.startswith(b"i/crlf")

"""What the tools share: where things are, and how results are written."""

import json
import platform
import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any


ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "docs" / "results"


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    processor = model[1] if model else platform.machine()
    return (
        f"{processor}, Python {platform.python_version()}, PyTorch {version('torch')}"
    )


def save_run(path: Path, facts: dict[str, Any], rows: list[dict[str, Any]]) -> None:
    """Write JSON with one row to a line, so that a new run gives a readable diff."""
    fields = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in facts.items()]
    fields.append('"rows": [\n' + ",\n".join(map(json.dumps, rows)) + "\n]")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("{\n" + ",\n".join(fields) + "\n}\n")

"""Sizes and tables as text."""

import re
from collections.abc import Sequence


_DYNAMO_WORDS = ("__dict__", "_buffers", "_modules", "_parameters", "slice", "None")


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.2f} {unit}"
        count /= 1024
    return f"{count:.2f} TiB"


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows)]
    return "\n".join(
        "  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows)
    )


def dotted_path(source: str) -> str:
    """Turn ``L['self']._modules['blocks'][0].up`` into ``self.blocks.0.up``."""
    words = re.findall(r"\w+", re.sub(r"^[LG](?=\[)", "", source))
    return ".".join(word for word in words if word not in _DYNAMO_WORDS)

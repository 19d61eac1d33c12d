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


def typed_size(count: int) -> str:
    """Return a size as a person would type it, rounded down to three digits."""
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    if not power:
        return f"{count}B"
    hundredths = (100 * count + 99) // 1024**power  # reading one drops part of a byte
    hundredths -= hundredths % 10 ** min(len(str(hundredths)) - 3, 2)
    return f"{hundredths / 100:g}{'KMGT'[power - 1]}iB"


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows)]
    return "\n".join(
        "  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows)
    )


def dotted_path(source: str) -> str:
    """Turn ``L['self']._modules['blocks'][0].up`` into ``self.blocks.0.up``."""
    words = re.findall(r"\w+", re.sub(r"^[LG](?=\[)", "", source))
    return ".".join(word for word in words if word not in _DYNAMO_WORDS)

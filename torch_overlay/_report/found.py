"""What is said of the models that ``memory_limit`` has found."""

from dataclasses import dataclass


_NAMES_SHOWN = 4


@dataclass(frozen=True)
class BlockRecord:
    """One kind of block."""

    name: str  # of the first such block in the model
    type: str
    count: int
    is_compiled: bool
    reason: str  # why it is not, under the compile option
    recomputed: float = 0  # the most that an eager call dropped, of what it saved
    remark: str = ""  # what keeps its saved tensors from being replayed
    tiles: str = ""  # as a last resort, without the compile option

    def __str__(self) -> str:
        more = f" and {self.count - 1} more" if self.count > 1 else ""
        facts = [f"not compiled, since {self.reason}"] if self.reason else []
        if self.is_compiled:
            facts = ["compiled"]
        elif self.recomputed:
            facts.append(f"recomputes up to {self.recomputed:.0%} of what a call saves")
        elif not (self.remark or self.tiles):
            facts.append("has recomputed nothing")
        if self.remark and not (self.reason and self.remark.endswith(self.reason)):
            facts.append(self.remark)
        facts += [self.tiles] * bool(self.tiles)
        return (
            f"{self.type} ({self.name or 'the whole model'}{more}): {'; '.join(facts)}"
        )


@dataclass(frozen=True)
class HeadRecord:
    name: str
    tile_rows: int | None  # None if nothing has been computed from it in tiles
    read_by: str  # what last needed all of the logits at once

    def __str__(self) -> str:
        facts = [f"runs in tiles of {self.tile_rows} rows"] if self.tile_rows else []
        if self.read_by:
            facts.append(f"its whole result was made for {self.read_by}")
        return f"head ({self.name}): {'; '.join(facts) or 'has not run in tiles'}"


@dataclass(frozen=True)
class ModelRecord:
    type: str
    blocks: tuple[BlockRecord, ...]
    heads: tuple[HeadRecord, ...]
    eager: tuple[str, ...]  # the other modules that have parameters

    def __str__(self) -> str:
        lines = [f"model {self.type}:", *map(str, (*self.blocks, *self.heads))]
        if self.eager:
            hidden = len(self.eager) - _NAMES_SHOWN
            more = f" and {hidden} more" if hidden > 0 else ""
            lines.append(f"left eager: {', '.join(self.eager[:_NAMES_SHOWN])}{more}")
        return "\n  ".join(lines)

"""What runs on each tile of rows, as text that a graph and its caches can hold."""

import functools
import json
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .tile_kernels import product_dtype, summing_dtype


class Value(NamedTuple):
    """An input of the program, or else the result of the step with the next number."""

    number: int


# Stands for the number of rows in the tile.
ROWS = Value(-1)


class Step(NamedTuple):
    op: str  # as in "aten.mm.default", or "getitem"
    args: Sequence[Any]
    kwargs: dict[str, Any]
    row_bytes: int  # of its result; none for a view

    @property
    def reads(self) -> list[Value]:
        found: list[Value] = []
        mapped((self.args, self.kwargs), Value, found.append)
        return found


class Result(NamedTuple):
    """Tiles' rows are joined. Sums, and products over the rows, are added up."""

    kind: Literal["rows", "sum", "product"]
    values: Sequence[Value]
    shape: Sequence[int]  # of one row, or of the total
    dtype: torch.dtype

    def total_dtype(self, tiles: int, on_gpu: bool) -> torch.dtype:
        """Return the type in which it is kept until the last tile has run."""
        if self.kind == "product":
            return product_dtype(self.dtype, tiles, on_gpu)
        return summing_dtype(self.dtype) if self.kind == "sum" else self.dtype


class Program(NamedTuple):
    is_tiled: Sequence[bool]  # for each input; the others are shared by all tiles
    steps: Sequence[Step]
    results: Sequence[Result]
    tile_rows: int  # at most
    compiles: bool  # whether Inductor generates the tiles' kernels
    weight_bytes: int  # that each tile's matmuls read whole
    widening_per_row: int  # more on the CPU, which copies half precision to fp32

    @property
    def wanted(self) -> list[Value]:
        return [value for result in self.results for value in result.values]

    def run_tile(self, *inputs: Tensor) -> list[Tensor]:
        values: dict[int, Any] = dict(enumerate(inputs))
        values[ROWS.number] = inputs[self.is_tiled.index(True)].shape[0]
        dying = last_reads(self.steps, self.wanted)
        for index, (op, args, kwargs, _) in enumerate(self.steps):
            args, kwargs = mapped((args, kwargs), Value, lambda v: values[v.number])
            values[len(inputs) + index] = function_named(op)(*args, **kwargs)
            del args, kwargs
            for number in dying[index]:
                del values[number]
        return [values[value.number] for value in self.wanted]

    def text(self) -> str:
        return json.dumps(_plain(self), separators=(",", ":"))


def last_reads(steps: Sequence[Step], wanted: Sequence[Value]) -> list[set[int]]:
    """Return, for each step, the values that nothing needs after it."""
    seen, dying = {value.number for value in (*wanted, ROWS)}, []
    for step in reversed(steps):
        read = {value.number for value in step.reads}
        dying.append(read - seen)
        seen |= read
    return dying[::-1]


@functools.lru_cache(256)
def parse(text: str) -> Program:
    is_tiled, steps, results, *numbers = json.loads(text, object_hook=_revived)
    steps, results = [Step(*s) for s in steps], [Result(*r) for r in results]
    return Program(is_tiled, steps, results, *numbers)


def mapped(item: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """Apply a function to all of one kind, among a call's arguments."""
    if isinstance(item, kind):
        return function(item)
    if isinstance(item, dict):
        return {key: mapped(each, kind, function) for key, each in item.items()}
    if isinstance(item, list) or type(item) is tuple:
        return [mapped(each, kind, function) for each in item]
    return item


def function_named(op: str) -> Any:
    return operator.getitem if op == "getitem" else operator.attrgetter(op)(torch.ops)


def _plain(item: Any) -> Any:
    if isinstance(item, Value):
        return {"@value": item.number}
    if isinstance(item, torch.device):
        return {"@device": str(item)}
    if isinstance(item, (torch.dtype, torch.layout, torch.memory_format)):
        return {"@torch": str(item).removeprefix("torch.")}
    if isinstance(item, dict):
        return {key: _plain(each) for key, each in item.items()}
    return list(map(_plain, item)) if isinstance(item, (list, tuple)) else item


def _revived(item: dict[str, Any]) -> Any:
    if "@value" in item:
        return Value(item["@value"])
    if "@device" in item:
        return torch.device(item["@device"])
    return getattr(torch, item["@torch"]) if "@torch" in item else item

"""Counting the bytes that a program's variables keep alive."""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import torch


@dataclass(eq=False)
class Block:
    size: int
    device: torch.device
    references: int = 0


class Heap:
    """A block is live while any variable refers to it."""

    def __init__(self) -> None:
        self._variables: dict[Hashable, tuple[Block, ...]] = {}
        self._live: Counter[torch.device] = Counter()
        self.peaks: Counter[torch.device] = Counter()

    def __contains__(self, variable: Hashable) -> bool:
        return variable in self._variables

    def blocks_of(self, *variables: Hashable) -> tuple[Block, ...]:
        return tuple(b for each in variables for b in self._variables.get(each, ()))

    def assign(self, variable: Hashable, blocks: Iterable[Block]) -> None:
        blocks = tuple(blocks)
        for block in blocks:
            self._live[block.device] += 0 if block.references else block.size
            block.references += 1
        self.peaks |= self._live
        self.delete(variable)
        self._variables[variable] = blocks

    def delete(self, variable: Hashable) -> None:
        for block in self._variables.pop(variable, ()):
            block.references -= 1
            self._live[block.device] -= 0 if block.references else block.size

    def forget_peaks(self) -> None:
        self.peaks = self._live.copy()

    def touch(self, size: int, device: torch.device) -> None:
        """Hold some more bytes, for this moment only."""
        self.peaks[device] = max(self.peaks[device], self._live[device] + size)

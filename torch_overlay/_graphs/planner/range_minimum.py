"""The least of many numbers, while whole prefixes of them change."""

import math


class RangeMinimum:
    """Slots that start at infinity. Each change takes logarithmic time."""

    def __init__(self, slots: int) -> None:
        self._leaves = 1 << slots.bit_length()
        # A binary tree in an array. A node holds the least slot below it, counting
        # what was added at that node and below but not what was added above.
        self._least: list[float] = [math.inf] * (2 * self._leaves)
        self._added: list[float] = [0] * (2 * self._leaves)

    def least(self) -> tuple[float, int]:
        """Return the least number and its slot; of equal ones, the last."""
        least, node = self._least, 1
        while node < self._leaves:
            node = 2 * node + (least[2 * node + 1] <= least[2 * node])
        return least[1], node - self._leaves

    def put(self, slot: int, number: float) -> None:
        leaf = node = slot + self._leaves
        while node := node // 2:
            number -= self._added[node]
        self._least[leaf] = number
        self._update_above(leaf)

    def add_before(self, slot: int, change: float) -> None:
        leaf = node = slot + self._leaves
        while node > 1:
            if node % 2:
                self._least[node - 1] += change
                self._added[node - 1] += change
            node //= 2
        self._update_above(leaf)

    def _update_above(self, node: int) -> None:
        least = self._least
        while node := node // 2:
            least[node] = min(least[2 * node], least[2 * node + 1]) + self._added[node]

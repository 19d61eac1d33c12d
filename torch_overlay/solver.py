"""An exact 0/1 knapsack solver that needs O(items + row) memory."""

from ._solver.knapsack_general import dp_knapsack_sliding_hirschberg


__all__ = ["dp_knapsack_sliding_hirschberg"]

# A pickle of it must name a module that every release has.
dp_knapsack_sliding_hirschberg.__module__ = __name__

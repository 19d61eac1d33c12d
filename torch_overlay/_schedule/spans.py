"""Which blocks keep their input, when there is no room for all: binomial checkpointing.

A chain of blocks is gone through backwards. A snapshot is an input that is held, and
the first block's is one. The running block's own input is not counted. The results are
Griewank and Walther's, for blocks of equal size and cost.
"""

import functools
import math


# The most times that spans may run a block's forward, its first run included. It is the
# second where there is a place to offload to, or the limit is out of reach anyway.
MOST_SWEEPS, FEW_SWEEPS = 4, 2


def sweeps(blocks: int, snapshots: int) -> int:
    """Return the most times that any block's forward runs, besides for its backward."""
    count = 0
    while math.comb(snapshots + count, count) < blocks:
        count += 1
    return count


def fewest_snapshots(blocks: int, most_sweeps: int) -> int:
    count = 1
    while math.comb(count + most_sweeps, count) < blocks:
        count += 1
    return count


def forwards(blocks: int, snapshots: int) -> int:
    """Return the fewest forwards that give each block's backward its input."""
    most = sweeps(blocks, snapshots)
    return most * blocks - math.comb(snapshots + most, snapshots + 1)


@functools.lru_cache(1024)
def kept_inputs(blocks: int, snapshots: int) -> frozenset[int]:
    """Return the blocks whose inputs the first sweep keeps, apart from the last's."""
    kept, first = {0}, 0
    while snapshots > 1 and blocks - first > 2:
        first += _first_span(blocks - first, snapshots)
        kept.add(first)
        snapshots -= 1
    return frozenset(kept)


def _first_span(blocks: int, snapshots: int) -> int:
    """Return the longest that is optimal, so that the oldest inputs can go first."""
    most = sweeps(blocks, snapshots)
    least_after = math.comb(snapshots + most - 2, snapshots - 1)
    return min(math.comb(snapshots + most - 1, snapshots), blocks - least_after)

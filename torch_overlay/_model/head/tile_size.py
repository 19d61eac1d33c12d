"""How many rows a head's tile gets."""

import math

from ..._graphs.rewrites.tile_kernels import MOST_ROUNDINGS


# The fewest and the most rows. With fewer, reading the weight and its gradient for each
# tile takes most of the time. With more, tiles get no quicker.
_GPU_ROWS, _CPU_ROWS = (256, 1024), (16, 512)
# A tile holds more for each row than whole logits do, and the weight's gradient too. So
# fewer tiles than this could take more memory than none.
_FEWEST_TILES = 4


def rows_in_a_tile(
    rows: int, bytes_per_row: int, room: int, on_gpu: bool, wider_total: int = 0
) -> int:
    """Return a power of two, unless the tiles can be so few that they round less.

    ``wider_total`` is the further bytes that adding up many tiles in fp32 takes.
    """
    fewest, most = _GPU_ROWS if on_gpu else _CPU_ROWS
    fewest = min(fewest, math.ceil(rows / _FEWEST_TILES))
    few = math.ceil(rows / MOST_ROUNDINGS)

    def fitting(room: int) -> int:
        count = max(room // bytes_per_row, fewest)
        return min(2 ** (count.bit_length() - 1), most)

    if (size := fitting(room)) >= few or not (on_gpu and wider_total):
        return size
    size = fitting(room - wider_total)
    return few if (few - size) * bytes_per_row <= wider_total else size

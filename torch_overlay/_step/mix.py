"""How many of a kind's calls run a compiled plan, and how many run eagerly after them.

A plan saves whole tensors in every call, and so leaves room that eager calls can use.
"""

from typing import NamedTuple

from .._graphs.costs.timing import overhead_time
from .rooms import Fit


# Beyond a fused call, an eager one moves this many bytes for each that it saves, and
# starts this many kernels for each op of its forward.
_UNFUSED_COPIES, _UNFUSED_LAUNCHES = 6, 2


class EagerCosts(NamedTuple):
    items: list[tuple[int, float]]  # each saved value's bytes, and its time to replay
    ops: int

    @classmethod
    def usual(cls, saved: int, forward_time: float) -> "EagerCosts":
        """Return a transformer layer's: half of its bytes are from element-wise ops."""
        half = max(saved // 2, 1)
        return cls([(half, 0.1 * forward_time), (half, 0.9 * forward_time)], 40)

    def replay_time(self, saved: int, room: float) -> float:
        """Return the time of a call that saves these bytes, and has this room."""
        scale = saved / max(sum(size for size, _ in self.items), 1)
        excess, total = max(saved - room, 0), 0.0
        for size, time in sorted(self.items, key=lambda item: item[1] / item[0]):
            dropped = min(excess, size * scale)
            excess, total = excess - dropped, total + time * dropped / size
        return total


def compiled_calls(
    fit: Fit, held: int, time: float, eager: EagerCosts, fuses: bool, on_gpu: bool
) -> int | None:
    """Return the quickest count of calls for a plan, or None for all of them."""
    count = next(room.copies for room in fit.rooms if room.phase == "between")
    moved, launches = _UNFUSED_COPIES * fit.eager_saved, _UNFUSED_LAUNCHES * eager.ops
    unfused = overhead_time(launches, moved, on_gpu) if fuses else 0
    best: tuple[float, int | None] = count * time, None
    for compiled in range(count - 1, 0, -1) if time > unfused else ():
        if (room := _room_for_each(fit, compiled, held)) >= 0:
            each = unfused + eager.replay_time(fit.eager_saved, room)
            if (total := compiled * time + (count - compiled) * each) < best[0]:
                best = total, compiled
    return best[1]


def _room_for_each(fit: Fit, compiled: int, held: int) -> float:
    """Return what an eager call may hold. It is negative if none fits."""
    least = float(fit.eager_saved)
    for phase, copies, room in fit.rooms:
        if copies >= compiled:
            left = (
                room - compiled * held - (0 if phase == "between" else fit.eager_peak)
            )
            if left < 0:
                return left
            if copies > compiled:
                least = min(least, left / (copies - compiled))
    return least

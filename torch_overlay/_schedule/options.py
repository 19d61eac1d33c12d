"""The options of one call, from what was measured of it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from .terms import Machine, Option, Way


# The host's time for each op of a forward, in launches of the least op: as the script
# runs it and its backward, and what our hooks, a tape, a replay and a checkpoint add.
_EAGER, _HOOKS, _TAPE, _REPLAY, _CHECKPOINT = 8, 1, 6, 3, 6
# And for finding and copying what one call offloads.
_OFFLOADING = 100
# A step takes this many times its forward.
STEP_OVER_FORWARD = 3
# Copies that only save time take this share of the room off the device. The script may
# have a use for the rest.
_SHARE_FOR_SPEED = 1 / 3
# Tensors are large, so a copy that takes this many forwards may be the best that fits.
_NEARLY_HIDDEN = 1.25


class Rung(NamedTuple):
    """Saved values that are dropped together, after those of the rungs before it."""

    sizes: tuple[int, ...]
    time: float  # that it adds to a replay
    ops: int
    places: tuple[int, ...] = ()  # among the values that the call saves


class Timing(NamedTuple):
    """Of one eager forward."""

    time: float
    cover: float  # in matmuls and attention, whose time is the surest
    rerun: float  # up to its last save, where a checkpoint stops
    ops: int

    def scaled(self, by: float) -> "Timing":
        return Timing(self.time * by, self.cover * by, self.rerun * by, self.ops)


class Costs(NamedTuple):
    """What one eager call saves, and what it would take to do without."""

    saved: int
    sizes: tuple[int, ...]  # of what it saves, and no rung has
    inputs: tuple[int, ...]  # that earlier calls made, and that it may offload
    timing: Timing
    rungs: tuple[Rung, ...] = ()  # the cheapest for a byte is first
    has_checkpoint: bool = False

    def scaled(self, by: float) -> "Costs":
        def grown(sizes: tuple[int, ...]) -> tuple[int, ...]:
            return tuple([int(by * each) for each in sizes])

        if by == 1:
            return self
        rungs = tuple(Rung(grown(r.sizes), by * r.time, r.ops) for r in self.rungs)
        sizes = int(by * self.saved), grown(self.sizes), grown(self.inputs)
        return Costs(*sizes, self.timing.scaled(by), rungs, self.has_checkpoint)

    def without_replays(self) -> "Costs":
        kept = (size for rung in self.rungs for size in rung.sizes)
        return self._replace(sizes=(*self.sizes, *kept), rungs=())


NOTHING = Costs(0, (), (), Timing(0, 0, 0, 0))  # of a call that has no choice


class Rises(NamedTuple):
    """How far memory rises in each half of an eager call."""

    forward: int
    backward: int  # beyond all that it saved
    has_replayed: bool  # so ``backward`` covers that too
    lean: int  # a forward that keeps nothing as it goes, which needs a checkpoint


def eager_options(
    costs: Costs, rises: Rises, machine: Machine, may_span: bool
) -> list[Option]:
    forward, backward, has_replayed, lean = rises
    saved, timing, launch = costs.saved, costs.timing, machine.launch_time
    each_op = timing.ops * launch
    times = STEP_OVER_FORWARD * timing.time, _EAGER * each_op, timing.cover
    keep = Option(Way.KEEP, saved, forward, saved + backward, *times)
    # A second run may hold as much as the forward did. So may a replay, until measured.
    again = keep._replace(backward=max(keep.backward, forward))
    kept = [size for rung in costs.rungs for size in rung.sizes] + list(costs.sizes)
    found = [(keep, kept)]
    if costs.has_checkpoint:
        own = again._replace(way=Way.CHECKPOINT, held=0, forward=lean, dropped=1)
        found.insert(0, (_slower(own, timing.rerun, _CHECKPOINT * each_op), []))
    option = (keep if has_replayed else again)._replace(way=Way.REPLAY)
    option = _slower(option, 0, _TAPE * each_op)
    for rung in costs.rungs:
        held, kept = option.held - sum(rung.sizes), kept[len(rung.sizes) :]
        option = option._replace(held=held, dropped=1 - held / max(saved, 1))
        option = _slower(option, rung.time, _REPLAY * rung.ops * launch)
        if costs.has_checkpoint and not held:
            option = option._replace(forward=lean)
        found.append((option, kept))
    options = [each for each, _ in found]
    for each, sizes in found:
        hooked = _slower(each, 0, _HOOKS * each_op * (each.way is Way.KEEP))
        options += offloading(hooked, [*sizes, *costs.inputs], machine)
    if may_span and costs.rungs and costs.inputs:
        spanned = spanning(option, sum(costs.inputs), timing.time, _REPLAY * each_op)
        options += [spanned, *offloading(spanned, kept, machine)]
    return options


def offloading(
    option: Option, sizes: Iterable[int], machine: Machine
) -> Iterator[Option]:
    """Yield it with as much away as a forward hides, a little more, and all."""
    large = sorted((n for n in sizes if n >= machine.least_copy), reverse=True)
    most = _SHARE_FOR_SPEED * machine.link_room * machine.hides_copies
    hidden = option.cover / (machine.link_time or 1e-9)
    rooms = min(hidden, most), min(_NEARLY_HIDDEN * hidden, most), machine.link_room
    for size in dict.fromkeys(sum(largest_within(large, each)) for each in rooms):
        if size:
            away = option._replace(held=option.held - size, link_bytes=size)
            yield _slower(away, 0, _OFFLOADING * machine.launch_time)


def spanning(
    option: Option, inputs: int, device_time: float, host_time: float
) -> Option:
    """The times are those of the forward that makes its input again."""
    spanned = option._replace(held=option.held - inputs, is_spanned=True)
    return _slower(spanned, device_time, host_time)


def largest_within(sizes: Sequence[int], room: float) -> Iterator[int]:
    """The sizes are in falling order."""
    for each in sizes:
        if each <= room:
            room -= each
            yield each


def _slower(option: Option, device_time: float, host_time: float) -> Option:
    return option._replace(
        device_time=option.device_time + device_time,
        host_time=option.host_time + host_time,
    )

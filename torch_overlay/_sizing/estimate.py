"""A step's peak and time, for each way to train."""

import bisect
import enum
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from .._graphs.costs.model import CostModel
from .._graphs.costs.timing import overhead_time
from .._model.blocks.first_pass import need_bound, stream_among
from .._schedule import terms
from .._schedule.decision import schedule
from .._schedule.spans import fewest_snapshots, forwards, MOST_SWEEPS
from .._schedule.terms import Limit, Machine, Option, Slot
from .eager_block import BlockCost
from .hollow import tensors_in
from .op_times import is_gpu
from .outline import Outline, Outliner, Run
from .planned_block import PlannedBlocks
from .resting import Resting
from .tiled_head import LOGITS, PRODUCT, TABLE, Tiles


class Way(enum.Enum):
    PLAIN = "no recomputation"
    CHECKPOINTS = "checkpointing"
    TILED_LOSS = "checkpointing, tiled loss"
    REPLAYS = "memory_limit"
    SPANS = "memory_limit, spans"
    COMPILE = "compile=True"
    COMPILED_SPANS = "compile=True, spans"
    OFFLOADING = "compile=True, offloading"
    TILES = "memory_limit, tiles"
    ON_THE_HOST = "memory_limit, on the host"

    @property
    def offloads(self) -> bool:
        return self in (Way.OFFLOADING, Way.ON_THE_HOST)

    @property
    def spans(self) -> bool:
        return self.offloads or self in (Way.SPANS, Way.COMPILED_SPANS, Way.TILES)

    @property
    def is_compiled(self) -> bool:
        """True of tiles too, whose plans are traced and run op by op."""
        return self.value.startswith("compile") or self is Way.TILES

    @property
    def is_ours(self) -> bool:
        return self.is_compiled or self.value.startswith("memory_limit")


class Sizes(NamedTuple):
    batch: int
    length: int | None


# FSDP holds the running block's weights, the next one's, and the buffer that they
# arrived in. In the backward that is the last block's gradients, being reduced.
_GATHERED_BLOCKS = 3
# A block is traced again if more of the pass's bytes than this share were scaled.
_MOST_EXTRAPOLATED = 0.03
# The eager peak stands for the compiled one, if scaling shows that so near.
_MOST_GAIN_UNTRACED = 0.05
# Measured on the CPU, a pass takes up to this share more than its moments add up to.
_MARGIN = 0.025
# Its times have the host's in them, and it reckons with copies apart.
_MACHINE = Machine(launch_time=0)


@dataclass
class Estimator:
    outliner: Outliner
    planned: PlannedBlocks
    resting: Resting
    costs: CostModel
    limit: int
    accumulate: int
    ranks: int
    host: int  # the bytes that may be offloaded
    holds_gradients: bool = True  # and does not send each block's to the host

    def pass_peak(self, way: Way, sizes: Sizes, is_eager: bool = False) -> int:
        """Return the least that the forward and backward need, with all that rests."""
        outline = self.outliner.outline(*sizes)
        options = self._options(Way.REPLAYS if is_eager else way, outline)
        lowest = [each[0] for each in options]
        absent = self._most_absent(way, outline)
        return self._with_margin(self._walk(way, outline, lowest, 0, {}, absent))

    def first_peak(self, way: Way, sizes: Sizes) -> int:
        """Return that of a first pass, in which a kind's first call may be eager.

        Training goes by a guess there, which knows nothing of attention's scores.
        """
        outline = self.outliner.outline(*sizes)
        lowest = [each[0] for each in self._options(way, outline)]
        eager, runs = (
            self._options(Way.REPLAYS, outline),
            Counter(r.call for r in outline.runs),
        )
        room = self.limit - self.resting.weights
        for place, run in enumerate(outline.runs):
            count, stream = (
                runs.pop(run.call, 0),
                stream_among(tensors_in(run.call.inputs)),
            )
            if not count or stream is None:
                continue
            need = need_bound(run.call.block, stream, count)
            if room >= max(need, count * stream.nbytes):
                lowest[place] = eager[place][0]
        peak = self._walk(way, outline, lowest, 0, {}, self._most_absent(way, outline))
        return self._with_margin(peak) - self.resting.state

    def peak(self, way: Way, sizes: Sizes) -> int:
        """Return a whole step's. A trace is spared where it could change little."""
        peak = self.pass_peak(way, sizes)
        if way.is_compiled:
            # Under compile, blocks stay eager where that takes less.
            eager = self.pass_peak(way, sizes, is_eager=True)
            if eager - peak > _MOST_GAIN_UNTRACED * eager:
                self.retrace(way, sizes)
                eager = min(self.pass_peak(way, sizes), eager)
            peak = eager
        return max(peak, self.resting.least)

    def unrecomputed_peak(self, sizes: Sizes) -> int:
        """Return the peak of ``compile=True`` with PyTorch's default plans."""
        outline = self.outliner.outline(*sizes)
        default = [each[-1] for each in self._options(Way.COMPILE, outline)]
        return self._with_margin(self._walk(Way.COMPILE, outline, default, 0, {}))

    def time(self, way: Way, sizes: Sizes) -> float:
        """Return a token's share of a step on the quickest plans that fit."""
        outline = self.outliner.outline(*sizes)
        options = self._options(way, outline)
        tiles, most = dict[int, Tiles](), self._most_absent(way, outline)

        def fits(costs: list[BlockCost], absent: int) -> bool:
            peak = self._walk(way, outline, costs, self.limit, tiles, absent)
            return self._with_margin(peak) <= self.limit

        lowest = [each[0] for each in options]
        fits(lowest, most)  # tiles are sized while the plans are frugal
        absent = bisect.bisect(range(most), False, key=lambda n: fits(lowest, n))
        slots = self._slots(way, outline, options, self.limit, tiles, absent)[0]
        time = schedule(slots, _MACHINE, Limit(self.limit)).time if slots else 0
        time += outline.times.total()
        # Copies to the host are taken to overlap.
        if absent and not way.offloads:
            blocks = len(links := _links(outline))
            reruns = forwards(blocks, blocks - absent - 1) - (blocks - 1)
            time += reruns * sum(run.call.forward_time for run in links) / blocks
        if tiles:
            time += sum(each.time for each in tiles.values()) - outline.times[LOGITS]
        moved = 3 * self.resting.trained + 2 * self.resting.state
        time += overhead_time(0, moved, is_gpu(self.costs)) / self.accumulate
        return time / (sizes.batch * (sizes.length or 1))

    def offloaded(self, sizes: Sizes) -> int:
        outline = self.outliner.outline(*sizes)
        absent = self._most_absent(Way.OFFLOADING, outline)
        return min(sum(run.input_bytes for run in _links(outline)[:absent]), self.host)

    def retrace(self, way: Way, sizes: Sizes) -> bool:
        """Trace the blocks that are far from these sizes, and say if any was."""
        outline = self.outliner.outline(*sizes)
        own = self.pass_peak(way, sizes) - self._rest
        runs = Counter(run.call for run in outline.runs)
        most = _MOST_EXTRAPOLATED * own
        far = [call for call in runs if self.planned.doubt(call) > most]
        for call in far:
            self.planned.trace(call, runs[call])
        return bool(far)

    @property
    def _rest(self) -> int:
        weights, trained, state, _ = self.resting
        return weights + state + trained * (self.accumulate > 1)

    def _with_margin(self, peak: int) -> int:
        return peak + int(_MARGIN * (peak - self._rest))

    def _options(self, way: Way, outline: Outline) -> list[Sequence[BlockCost]]:
        runs = Counter(run.call for run in outline.runs)
        if way.is_compiled:
            found = {call: self.planned.plans(call, n) for call, n in runs.items()}
        elif way.is_ours:
            found = {call: call.replayed for call in runs}
        elif way is Way.PLAIN:
            found = {call: [call.plain] for call in runs}
        else:
            found = {call: [call.checkpointed] for call in runs}
        options: list[Sequence[BlockCost]] = []
        for run in outline.runs:
            options.append(plans := found[run.call])
            if (
                way.is_ours
                and runs.pop(run.call, 0)
                and plans[0] == run.call.replayed[0]
            ):
                # Its result is made by then.
                peak = run.call.trial_peak * run.call.has_backward + run.input_bytes
                options[-1] = [
                    p._replace(forward=max(p.forward, peak))
                    if p in run.call.replayed
                    else p
                    for p in plans
                ]
            elif way.is_compiled and run is outline.runs[0]:
                original = run.call.stream_bytes  # the model holds it, beside the copy
                options[-1] = [p._replace(casts=p.casts + original) for p in plans]
        return options

    def _walk(
        self,
        way: Way,
        outline: Outline,
        costs: Sequence[BlockCost],
        limit: int,
        tiles: dict[int, Tiles],
        inputs_away: int = 0,
    ) -> int:
        """Return the peak, if each run has these costs."""
        options = [[each] for each in costs]
        slots, rest = self._slots(way, outline, options, limit, tiles, inputs_away)
        return schedule(slots, _MACHINE, Limit(sys.maxsize, rest=rest)).peak

    def _slots(
        self,
        way: Way,
        outline: Outline,
        options: Sequence[Sequence[BlockCost]],
        limit: int,
        tiles: dict[int, Tiles],
        inputs_away: int,
    ) -> tuple[list[Slot], int]:
        """Return what the scheduler would be given, and the peak while no block holds.

        A head that is not in ``tiles`` gets those that fit beside the lowest options.
        ``inputs_away`` blocks lack their input as the forward ends.
        """
        logits, absent = outline.logits, [TABLE] if way.is_ours else []
        has_tiles = (way.is_ours or way is Way.TILED_LOSS) and not logits.read_by
        if has_tiles:
            absent += [LOGITS, PRODUCT]
        links, pending, latest = _links(outline), 0, -1
        # The oldest go. As the backward goes on, as many as before stay on the device.
        away = list(accumulate((run.input_bytes for run in links), initial=0))
        kept = len(links) - inputs_away
        fixed, early, casts, lowest = self._rest + self._gathered(outline), 0, 0, 0
        levels = Counter[tuple[str, int]]()
        for live, event, index in outline.moments:
            outside, running = live.total() - sum(live[label] for label in absent), 0
            pending += event == "forward" and outline.runs[index].input_bytes > 0
            outside -= away[max(pending - kept, 0)]
            pending -= event == "backward" and outline.runs[index].input_bytes > 0
            casts *= event != "middle"
            early *= event != "head's backward"
            now = outside + fixed + early + casts
            if event in ("forward", "backward"):
                cost, levels[event, index] = options[index][0], now
                if event == "forward":
                    fixed, casts = fixed + cost.cached, casts + cost.casts
                    latest, lowest = index, lowest + cost.held
                    continue
                latest, lowest = index - 1, lowest - cost.held
                if self.accumulate == 1 and self.holds_gradients:
                    fixed += outline.runs[index].gradient_bytes // self.ranks
                continue
            if event == "head" and has_tiles:
                if index not in tiles:
                    how = is_gpu(self.costs), self.costs.inductor, logits
                    time = outline.times[LOGITS] / len(logits.heads)
                    room = limit - now - lowest
                    tiles[index] = logits.heads[index].in_tiles(room, *how, time)
                running, early = tiles[index].peak, early + tiles[index].held
            levels["after", latest] = max(levels["after", latest], now + running)
        menus = {id(own): [_option_of(each) for each in own] for own in options}
        slots = [
            Slot(menus[id(own)], *(levels[each, n] for each in Slot._fields[1:]))
            for n, own in enumerate(options)
        ]
        return slots, max(
            levels["after", -1], self._after_sharded_backward(outline, fixed)
        )

    def _most_absent(self, way: Way, outline: Outline) -> int:
        """Return how many blocks can do without their input."""
        links = _links(outline)
        if not (links and way.spans):
            return 0
        # A span needs the weights of earlier blocks, which sharding has freed.
        earlier = len(links) - 1  # the last block's input is never made again
        spanned = earlier - fewest_snapshots(earlier, MOST_SWEEPS)
        spanned = max(spanned, 0) if self.ranks == 1 else 0
        if not way.offloads:
            return spanned
        totals = list(accumulate(run.input_bytes for run in links))
        # The model holds the first, the running block has its own, and one is copied.
        return max(min(bisect.bisect(totals, self.host), len(links) - 3), spanned)

    def _gathered(self, outline: Outline) -> int:
        if self.ranks == 1:
            return 0
        block = max((run.weight_bytes for run in outline.runs), default=0)
        outer = sum(each.nbytes for each in self.outliner.outer_weights)
        return outer + _GATHERED_BLOCKS * block

    def _after_sharded_backward(self, outline: Outline, held: int) -> int:
        """The gradients outside the blocks are copied into one buffer, and reduced."""
        if self.ranks == 1:
            return 0
        outer = sum(w.nbytes for w in self.outliner.outer_weights if w.requires_grad)
        return held - self._gathered(outline) + 2 * outer + outer // self.ranks


def _option_of(cost: BlockCost) -> Option:
    return Option(
        terms.Way.REPLAY, cost.held, cost.forward, cost.backward, cost.time, 0
    )


def _links(outline: Outline) -> list[Run]:
    return [run for run in outline.runs if run.input_bytes]

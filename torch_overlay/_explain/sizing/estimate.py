"""A step's peak and time, for each way to train."""

import bisect
import enum
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..._core.costs.model import CostModel
from ..._core.costs.timing import overhead_time
from .eager_block import BlockCost
from .op_times import is_gpu
from .outline import Outline, Outliner
from .planned_block import PlannedBlocks
from .resting import Resting
from .tiled_head import LOGITS, PRODUCT, TABLE, Tiles


class Way(enum.Enum):
    PLAIN = "no recomputation"
    CHECKPOINTS = "checkpointing"
    TILED_LOSS = "checkpointing, tiled loss"
    COMPILE = "compile=True"


class Sizes(NamedTuple):
    batch: int
    length: int | None


# FSDP holds the running block's weights, the next one's, and the buffer that they
# arrived in. In the backward that is the last block's gradients, being reduced.
_GATHERED_BLOCKS = 3
# A block is traced again if more of the pass's bytes than this share were scaled.
_MOST_EXTRAPOLATED = 0.03
# Measured on the CPU, a pass takes up to this share more than its moments add up to.
_MARGIN = 0.025


@dataclass
class Estimator:
    outliner: Outliner
    planned: PlannedBlocks
    resting: Resting
    costs: CostModel
    limit: int
    accumulate: int
    ranks: int

    def pass_peak(self, way: Way, sizes: Sizes) -> int:
        """Return the least that the forward and backward need, with all that rests."""
        outline = self.outliner.outline(*sizes)
        lowest = [each[0] for each in self._options(way, outline)]
        return self._with_margin(self._walk(way, outline, lowest, 0, {}))

    def peak(self, way: Way, sizes: Sizes) -> int:
        return max(self.pass_peak(way, sizes), self.resting.least)

    def unrecomputed_peak(self, sizes: Sizes) -> int:
        """Return the peak of ``compile=True`` with PyTorch's default plans."""
        outline = self.outliner.outline(*sizes)
        default = [each[-1] for each in self._options(Way.COMPILE, outline)]
        return self._with_margin(self._walk(Way.COMPILE, outline, default, 0, {}))

    def time(self, way: Way, sizes: Sizes) -> float:
        """Return a token's share of a step on the quickest plans that fit."""
        outline = self.outliner.outline(*sizes)
        options = self._options(way, outline)
        count, tiles = len(options), dict[int, Tiles]()

        def after(upgrades: int) -> list[BlockCost]:
            """All runs rise a plan at a time, the last first."""
            levels = ((upgrades + run) // count for run in range(count))
            return [each[min(n, len(each) - 1)] for each, n in zip(options, levels)]

        def is_over(upgrades: int) -> bool:
            walked = self._walk(way, outline, after(upgrades), self.limit, tiles)
            return walked > self.limit

        is_over(0)  # tiles are sized while the plans are frugal
        most = count * (max(map(len, options), default=1) - 1)
        chosen = after(bisect.bisect(range(1, most + 1), False, key=is_over))
        time = sum(each.time for each in chosen) + outline.times.total()
        if tiles:
            time += sum(each.time for each in tiles.values()) - outline.times[LOGITS]
        moved = 3 * self.resting.trained + 2 * self.resting.state
        time += overhead_time(0, moved, is_gpu(self.costs)) / self.accumulate
        return time / (sizes.batch * (sizes.length or 1))

    def retrace(self, sizes: Sizes) -> bool:
        """Trace the blocks that are far from these sizes, and say if any was."""
        outline = self.outliner.outline(*sizes)
        own = self.pass_peak(Way.COMPILE, sizes) - self._rest
        runs = Counter(run.call for run in outline.runs)
        most = _MOST_EXTRAPOLATED * own
        far = [call for call in runs if self.planned.extrapolated(call) > most]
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
        if way is Way.COMPILE:
            found = {call: self.planned.plans(call, n) for call, n in runs.items()}
        elif way is Way.PLAIN:
            found = {call: [call.plain] for call in runs}
        else:
            found = {call: [call.checkpointed] for call in runs}
        return [found[run.call] for run in outline.runs]

    def _walk(
        self,
        way: Way,
        outline: Outline,
        costs: Sequence[BlockCost],
        limit: int,
        tiles: dict[int, Tiles],
    ) -> int:
        """Return the peak. A head that is not in ``tiles`` gets those that fit."""
        logits, absent = outline.logits, [TABLE] * (way is Way.COMPILE)
        has_tiles = way in (Way.TILED_LOSS, Way.COMPILE) and not logits.read_by
        absent += [LOGITS, PRODUCT] * has_tiles
        held, early, casts = self._rest + self._gathered(outline), 0, 0
        highest = 0
        for live, event, index in outline.moments:
            outside, running = live.total() - sum(live[label] for label in absent), 0
            if event == "forward":
                cost = costs[index]
                highest = max(highest, outside + held + early + casts + cost.forward)
                held, casts = held + cost.held + cost.cached, casts + cost.casts
                continue
            if event == "backward":
                held -= costs[index].held
                running = costs[index].backward
            elif event == "middle":
                casts = 0
            elif event == "head's backward":
                early = 0
            now = outside + held + early + casts
            if event == "head" and has_tiles:
                if index not in tiles:
                    how = is_gpu(self.costs), self.costs.inductor, logits
                    time = outline.times[LOGITS] / len(logits.heads)
                    tiles[index] = logits.heads[index].in_tiles(limit - now, *how, time)
                running, early = tiles[index].peak, early + tiles[index].held
            elif event == "backward" and self.accumulate == 1:
                held += outline.runs[index].gradient_bytes // self.ranks
            highest = max(highest, now + running)
        return max(highest, self._after_sharded_backward(outline, held))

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

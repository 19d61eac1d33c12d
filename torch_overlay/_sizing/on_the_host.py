"""Estimates for a model that rests on the host, as far as it must."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from .._measure.rates import USUAL_LINK_TIME
from .._model import finding
from .._report.host_use import HostUse
from .._schedule.placement import Load, reserve_for, Role, update_crossings
from .._weights.updates import GROUP_SHARE
from .estimate import Estimator, Sizes, Way
from .quantized import weight_bytes
from .resting import Resting


class _Unit(NamedTuple):
    frozen: int
    trained: int


class OnTheHost:
    def __init__(self, whole: Estimator, models: list[nn.Module], spare: int) -> None:
        """``whole`` has it all on the device. The host can ``spare`` so many bytes."""
        self._whole, resting = whole, whole.resting
        buffers = sum(b.nbytes for b in {b for m in models for b in m.buffers()})
        self._totals = {
            Role.FROZEN: resting.weights - resting.trained - buffers,
            Role.STATE: resting.state,
            Role.GRADIENT: resting.trained,
            Role.TRAINED: resting.trained,
        }
        self.bytes = sum(self._totals.values())
        blocks = [each for model in models for each in finding.blocks_in(model)]
        inside = {each for block in blocks for each in block.modules()}
        outside = (m for model in models for m in model.modules() if m not in inside)
        units = [*map(_unit_of, [*blocks, *filter(finding.is_head, outside)])]
        totals = (sum(e[n] for e in units[: len(blocks)]) for n in range(2))
        self._block = _Unit(*(each // max(len(blocks), 1) for each in totals))
        loads = [
            Load(role, size, number)
            for number, (frozen, trained) in enumerate(units)
            for role, size in zip(self._totals, (frozen, 0, trained, trained))
        ]
        staying = buffers + max(self.bytes - spare, 0)
        # An update needs one group of weights at least, with gradients and state.
        trained = (w.nbytes for w in models[0].parameters() if w.requires_grad)
        group = max(*trained, min(GROUP_SHARE * whole.limit, resting.trained))
        update = int(
            group
            * (resting.least - resting.weights + resting.trained)
            / resting.trained
        )
        self.estimator = dataclasses.replace(
            whole,
            resting=Resting(staying + reserve_for(loads, ()), 0, 0, update),
            host=min(whole.host, max(spare - self.bytes, 0)),
            holds_gradients=False,
        )

    def use(self, sizes: Sizes) -> HostUse:
        """Return the least that rests there for these sizes."""
        room = self.estimator.limit - self.estimator.peak(Way.ON_THE_HOST, sizes)
        leaving, found = self.bytes - max(room, 0), []
        for size in self._totals.values():
            found.append(min(max(leaving, 0), size))
            leaving -= size
        forward, fetch = self._forward_time(sizes), self._fetch_time(found)
        tokens = sizes.batch * (sizes.length or 1)
        hidden_from = math.ceil(tokens * fetch / forward) if forward else 0
        return HostUse(*found, hidden_from or None)  # type: ignore[arg-type, call-arg]

    def time(self, sizes: Sizes) -> float:
        """Return a token's share of a step, with its waits for the link."""
        away = dataclasses.astuple(self.use(sizes))[:-1]
        forward, fetch = self._forward_time(sizes), self._fetch_time(away)
        calls = len(self._whole.outliner.outline(*sizes).runs)
        # A backward that recomputes takes three times as long as its forward.
        waits = calls * (max(fetch - forward, 0) + max(fetch - 3 * forward, 0))
        crossings = update_crossings(map(Load, self._totals, away))
        waits += crossings * USUAL_LINK_TIME / self._whole.accumulate
        own = self.estimator.time(Way.ON_THE_HOST, sizes)
        return own + waits / (sizes.batch * (sizes.length or 1))

    def _forward_time(self, sizes: Sizes) -> float:
        runs = self._whole.outliner.outline(*sizes).runs
        return sum(each.call.forward_time for each in runs) / max(len(runs), 1)

    def _fetch_time(self, away: Sequence[int]) -> float:
        shares = {
            r: n / max(all_, 1) for n, (r, all_) in zip(away, self._totals.items())
        }
        size = self._block.frozen * shares[Role.FROZEN]
        return (size + self._block.trained * shares[Role.TRAINED]) * USUAL_LINK_TIME


def _unit_of(module: nn.Module) -> _Unit:
    sizes = [
        (w.requires_grad, weight_bytes(n, w)) for n, w in module.named_parameters()
    ]
    return _Unit(*(sum(n for r, n in sizes if r is wanted) for wanted in (False, True)))

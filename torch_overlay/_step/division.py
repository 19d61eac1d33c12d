"""Dividing the room under a limit among the graphs of the observed passes."""

import functools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .._core.footprint import Values
from .._core.orders import Room, Share
from .frames import DEFAULT, Frame, Orders, Site
from .observation import Observation, Stretch


# PyTorch's default plan gets no dry run, so it is taken to hold this much more.
_DEFAULT_MARGIN = 1.1
# No pass is extrapolated beyond this many times its size.
_MOST_GROWTH = 4
# Rooms are rounded down to about this share of the limit, so that they repeat in the
# next process and its compiles come from the cache.
_GRAINS = 256


class Setting(NamedTuple):
    """What holds for every pass."""

    limit: int
    resting: int
    old_gradients: int  # the most that a pass has begun with

    def fixed_bytes(
        self, observation: Observation, stretch: Stretch, fresh: int = 0
    ) -> int:
        """Return the bytes that do not grow with the batch, with these gradients."""
        gradients = int(stretch.gradients * observation.crowding) + fresh
        if observation.old_gradients < self.old_gradients:
            gradients = max(gradients, self.old_gradients)
        return self.resting + gradients


class Division(NamedTuple):
    observations: Sequence[Observation]
    tops: Mapping[Frame, Values]
    orders: Mapping[Frame, Orders]
    is_within_reach: bool
    most_at_start: int  # bytes that may be live as a pass begins

    def covers(self, frame: Frame, sizes: Values) -> bool:
        return frame in self.tops and frame.growth(self.tops[frame], sizes) <= 1


class _Demand(NamedTuple):
    """A stretch at the largest sizes, as the bytes that it leaves to saved tensors."""

    stretch: Stretch
    copies: Mapping[Site, int]
    at_start: int
    at_peak: int
    unspared: int  # of the gradients that it offers, the bytes that take room even so

    def taken(self, held: Mapping[Site, int], but: Site | None = None) -> int:
        return sum(n * held[site] for site, n in self.copies.items() if site != but)

    def left(self, held: Mapping[Site, int]) -> int:
        """Saving more tensors raises a half's peak by no more than their size."""
        own = held[self.stretch.site] if self.stretch.site else 0
        return self.at_peak - self.taken(held) - own

    def given(self, offers: bool) -> "_Demand":
        """A plan that offers its gradients leaves room for none of them."""
        if offers:
            return self._replace(at_start=self.at_start - self.unspared)
        return self._replace(at_peak=self.at_peak - self.stretch.offers.added)


def divide(
    observations: Sequence[Observation], tops: Mapping[Frame, Values], setting: Setting
) -> Division:
    demands = [d for each in observations for d in _demands(each, tops, setting)]
    sites = dict.fromkeys(run.site for each in observations for run in each.runs)
    least = {site: site.footprint.held(tops[site.frame]) for site in sites}
    most = {site: max(_wanted(site, tops[site.frame]), least[site]) for site in sites}
    # What no plan can change, such as the optimizer's step, has no say.
    felt = [d for d in demands if d.copies or d.stretch.site]
    orders: dict[Frame, Orders] = dict.fromkeys(tops, DEFAULT)
    caps = most
    offering = {site for site in sites if _should_offer(site, felt, least)}
    # PyTorch's own backward would hold what these passes added in place.
    if any(demand.left(most) < demand.stretch.offers.added for demand in felt):
        felt = [d.given(offers=d.stretch.site in offering) for d in felt]
        # A graph that can tile is not owed the room to do without.
        owed = {s: most[s] - s.footprint.untiled(tops[s.frame]) for s in sites}
        caps = _caps(felt, least, {s: max(owed[s], least[s]) for s in sites}, most)
        for frame in tops:
            pieces = (Site(frame, i) for i in range(max(frame.footprints) + 1))
            orders[frame] = tuple(
                _share(site, felt, caps, tops[frame], site in offering)
                if site in sites
                else None
                for site in pieces
            )
    starts = (
        d for d in demands if any(d.stretch is o.stretches[0] for o in observations)
    )
    most_at_start = max(setting.limit - d.at_start + d.taken(caps) for d in starts)
    is_within_reach = all(demand.left(least) >= 0 for demand in felt)
    return Division(observations, tops, orders, is_within_reach, most_at_start)


def default_reach(observation: Observation, setting: Setting) -> float:
    """Return how many times larger this pass may be, and fit with default plans."""
    wanted = {
        run.site: _wanted(run.site, observation.largest[run.site.frame])
        for run in observation.runs
    }
    reach = float(_MOST_GROWTH)
    for stretch in observation.stretches:
        sites = stretch.holding + Counter([stretch.site] if stretch.site else [])
        if sites:
            held = sum(observation.crowded(n) * wanted[s] for s, n in sites.items())
            growing = held + max(stretch.peak, 0) * observation.crowding
            room = setting.limit - setting.fixed_bytes(observation, stretch)
            room -= stretch.offers.added
            reach = min(reach, room / max(growing, 1))
    return reach


def _should_offer(
    site: Site, demands: list[_Demand], least: Mapping[Site, int]
) -> bool:
    """Offer gradients if most are spared, or if holding them twice cannot fit."""
    own = [
        d for d in demands if (d.stretch.site, d.stretch.phase) == (site, "backward")
    ]
    if not own or not all(any(d.stretch.offers) for d in own):
        return False
    return all(2 * d.unspared < sum(d.stretch.offers) for d in own) or any(
        max(d.left(least), 0) < d.stretch.offers.added for d in own
    )


def _wanted(site: Site, sizes: Values) -> int:
    if site.frame.keeps_first_plan:
        return site.footprint.held(sizes)
    saved = int(site.footprint.held_by_default(sizes) * _DEFAULT_MARGIN)
    return saved + site.footprint.untiled(sizes)


def _demands(
    observation: Observation, tops: Mapping[Frame, Values], setting: Setting
) -> list[_Demand]:
    """All that is not fixed is taken to grow as the fastest-growing graph does."""
    growth = max(
        frame.growth(sizes, tops[frame])
        for frame, each in observation.sizes.items()
        for sizes in each
    )
    scale = max(growth, 1) * observation.crowding
    grain = 2 ** max(setting.limit // _GRAINS, 1).bit_length() // 2

    def room(stretch: Stretch, rest: int) -> int:
        used = setting.fixed_bytes(observation, stretch) + max(rest, int(rest * scale))
        return (setting.limit - used) // grain * grain

    demands = []
    for stretch in observation.stretches:
        copies = {site: observation.crowded(n) for site, n in stretch.holding.items()}
        if stretch.site:
            runs = observation.crowded(stretch.holding[stretch.site] + 1)
            copies[stretch.site] = runs - 1
        rooms = room(stretch, stretch.start), room(stretch, stretch.peak)
        fixed = functools.partial(setting.fixed_bytes, observation, stretch)
        unspared = stretch.offers.refused + fixed(stretch.offers.fresh) - fixed()
        demands.append(_Demand(stretch, copies, *rooms, unspared))
    return demands


def _caps(
    demands: list[_Demand],
    least: Mapping[Site, int],
    owed: Mapping[Site, int],
    most: Mapping[Site, int],
) -> dict[Site, int]:
    """Give all graphs the same part of what they want, and then each what is left."""
    part = 1.0
    for demand in demands:
        if (wanted := demand.left(least) - demand.left(owed)) > 0:
            part = min(part, max(demand.left(least), 0) / wanted)
    even = {s: least[s] + int(part * (owed[s] - least[s])) for s in least}
    caps = dict(even)
    for site in (each for each in caps if not each.frame.keeps_first_plan):
        # A graph's own halves are left to its planner, which knows them better.
        caps[site] = min(
            [most[site]]
            + [
                (demand.at_peak - demand.taken(caps, but=site) - own) // count
                for demand in demands
                if demand.stretch.site != site and (count := demand.copies.get(site))
                for own in [even[demand.stretch.site] if demand.stretch.site else 0]
            ]
        )
        caps[site] = max(caps[site], 0)
    return caps


def _share(
    site: Site,
    demands: list[_Demand],
    caps: Mapping[Site, int],
    sizes: Values,
    offers_gradients: bool,
) -> Share:
    own = [demand for demand in demands if demand.stretch.site == site]
    rooms = {
        Room(d.stretch.phase, d.copies[site], d.at_start - d.taken(caps, but=site))
        for d in own
    }
    if all(room.phase == "forward" for room in rooms):
        rooms |= {room._replace(phase="backward") for room in rooms}
    runs = max(demand.copies.get(site, 0) for demand in demands) or 1
    tightest = [Room("between", runs, runs * caps[site])]
    for phase in ("forward", "backward"):
        smallest = math.inf
        for room in sorted(rooms, key=lambda room: (-room.copies, room.bytes)):
            if room.phase == phase and room.bytes < smallest:
                tightest.append(room)
                smallest = room.bytes
    return Share(
        sizes,
        tuple(tightest),
        any(demand.stretch.drops_outputs for demand in own),
        any(demand.stretch.retains_graph for demand in own),
        offers_gradients,
        logits_get_gradients=site.frame.logits_get_gradients,
    )

"""Choosing each call's way, for the least time within a limit.

The fullest moments of a pass bound the sums of what its first calls hold. For such
bounds, spending each byte where it gains most is optimal, but for the last step of
each. So the search starts from the lowest peak and climbs greedily, which keeps every
schedule on its way within the limit. A pass with few schedules has them all tried.
"""

import bisect
import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .terms import Choice, Limit, Machine, Schedule, Slot


_MOST_TRIED = 512
# The host's time for fetching one call's weights twice, in launches of the least op.
_FETCHING = 200
# What the idle one of the host and the device counts for, so that it is not wasted.
IDLE_WEIGHT = 1 / 32
# The limit's slack is worth a step that takes this many times as long.
_PRICE_OF_SLACK = 1.005
# Its allocator counts tensors alone, where the CPU's heap has other objects too.
_SURER_ON_A_GPU = 8


class _Item(NamedTuple):
    held: int
    lingers: int  # on the device during the next call
    forward: int
    backward: int
    device_time: float  # with its waits
    host_time: float
    waits: float  # for the link
    choice: Choice


Items = Sequence[_Item]


def schedule(slots: Sequence[Slot], machine: Machine, limit: Limit) -> Schedule:
    """Return the quickest that is found. If none fits, it has the lowest peak."""
    made = {id(each.options): each for each in slots}
    menus = {key: _menu_of(each, machine) for key, each in made.items()}
    search = _Search(slots, [menus[id(each.options)] for each in slots], machine)
    aim, found = limit.bytes, search.quickest()
    has_room = max(search.levels(found), default=0) <= aim - limit.slack
    if not (has_room and search.is_unbeaten(found)):
        is_small = math.prod(map(len, search.menus)) <= _MOST_TRIED
        aim, starts = search.starts_for(limit)
        found, *others = (search.best(s, aim - limit.slack, is_small) for s in starts)
        if others and search.time(others[0]) <= _PRICE_OF_SLACK * search.time(found):
            found = others[0]
    device, host, waits = _totals(found)
    bound_by = "link" if 2 * waits > device else "device"
    return Schedule(
        tuple(each.choice for each in found),
        levels := tuple(search.levels(found)),
        max([limit.rest, *levels]),
        aim,
        search.time(found),
        "host" if machine.is_asynchronous and host > device else bound_by,
    )


class _Search:
    def __init__(
        self, slots: Sequence[Slot], menus: Sequence[Items], machine: Machine
    ) -> None:
        self._slots, self.menus, self._machine = slots, menus, machine

    def levels(self, items: Items) -> list[int]:
        """Return two for each call: while it runs, and while it is the last to hold."""
        found, held, lingers = [], 0, 0
        for slot, item in zip(self._slots, items):
            found.append(held + lingers + _running(slot, item))
            held, lingers = held + item.held, item.lingers
            found.append(held + lingers + slot.after)
        return found

    def fits(self, items: Items, caps: Sequence[int]) -> bool:
        return all(level <= cap for level, cap in zip(self.levels(items), caps))

    def time(self, items: Items) -> float:
        device, host, _ = _totals(items)
        if not self._machine.is_asynchronous:
            return device + host
        return max(device, host) + IDLE_WEIGHT * min(device, host)

    def quickest(self) -> Items:
        return [min(m, key=lambda e: e.device_time + e.host_time) for m in self.menus]

    def is_unbeaten(self, items: Items) -> bool:
        """Where the host runs ahead, the least sum need not be the least time."""
        return not self._machine.is_asynchronous or all(
            item.device_time <= each.device_time and item.host_time <= each.host_time
            for item, menu in zip(items, self.menus)
            for each in menu
        )

    def starts_for(self, limit: Limit) -> tuple[int, list[Items]]:
        """Return the peak to aim at, and one or two low schedules to start from.

        Inputs leave only if that lowers the peak. A second one leaves more slack.
        """
        floor, under = self.lowest(False), self.lowest(True)
        high, low = (max(limit.rest, *self.levels(each)) for each in (floor, under))
        aim = max(limit.bytes, min(low, limit.reached))
        # A measured pass holds a little more than later ones, for its checks.
        doubt = limit.slack if limit.reached <= limit.bytes else 0
        doubt //= _SURER_ON_A_GPU if self._machine.is_asynchronous else 1
        if high > max(aim + doubt, low):
            return aim, [under]
        lacks_slack = max(self.levels(floor)) > max(
            aim - limit.slack, *self.levels(under)
        )
        return aim, [floor, under] if lacks_slack else [floor]

    def best(self, start: Items, top: int, tries_all: bool) -> Items:
        """No moment may pass ``top``, or else its level in ``start``."""
        caps = [max(top, level) for level in self.levels(start)]
        tried = (
            itertools.product(*self.menus)
            if tries_all
            else self.candidates(start, caps)
        )
        return min((each for each in tried if self.fits(each, caps)), key=self.time)

    def lowest(self, may_go_under: bool) -> Items:
        """Return a schedule of the lowest peak. Only one that goes under offloads."""
        made = {id(menu): menu for menu in self.menus}
        fronts = {key: _lowest_of(menu, may_go_under) for key, menu in made.items()}
        menus = [fronts[id(each)] for each in self.menus]

        def within(peak: int) -> Items | None:
            found, held = [], 0
            for slot, menu in zip(self._slots, menus):
                item = next((e for e in menu if held + _running(slot, e) <= peak), None)
                if item is None or (held := held + item.held) + slot.after > peak:
                    return None
                found.append(item)
            return found

        first = [menu[0] for menu in menus]
        if all(len(menu) == 1 for menu in menus):
            return first
        peaks = range(max(self.levels(first)) + 1)
        return (
            within(bisect.bisect(peaks, False, key=lambda n: bool(within(n)))) or first
        )

    def candidates(self, lowest: Items, caps: Sequence[int]) -> Iterator[Items]:
        yield [menu[0] for menu in self.menus]
        yield self.quickest()
        if not self._machine.is_asynchronous:
            yield self._climb(lowest, caps, 1 / 2)
            return
        yield (found := self._climb(lowest, caps, IDLE_WEIGHT))
        device, host, _ = _totals(found)
        if host > device:
            yield from (self._climb(lowest, caps, w) for w in (1 / 2, 1 - IDLE_WEIGHT))

    def _climb(self, start: Items, caps: Sequence[int], host_weight: float) -> Items:
        chosen, slots = list(start), self._slots
        spare = [cap - level for cap, level in zip(caps, self.levels(start))]

        def cost(item: _Item) -> float:
            return (1 - host_weight) * item.device_time + host_weight * item.host_time

        made = {id(menu): menu for menu in self.menus}
        priced = {
            key: sorted((cost(e), n) for n, e in enumerate(m))
            for key, m in made.items()
        }

        def best_step(place: int) -> tuple[float, _Item] | None:
            """Return the most time that it can gain for each byte, and with what."""
            old, slot, menu, at = (
                chosen[place],
                slots[place],
                self.menus[place],
                2 * place,
            )
            most_held = old.held + min(spare[at + 3 :], default=math.inf)
            most_near = old.held + old.lingers + min(spare[at + 1 : at + 3])
            most_running, paid = _running(slot, old) + spare[at], cost(old)
            best = None
            for price, number in priced[id(menu)]:
                if price >= paid:
                    break
                new = menu[number]
                if new.held > most_held or new.held + new.lingers > most_near:
                    continue
                gain = (paid - price) / max(new.held - old.held, 1)
                if (not best or gain > best[0]) and _running(slot, new) <= most_running:
                    best = gain, new
            return best

        def take(place: int, new: _Item) -> None:
            old, slot, at = chosen[place], slots[place], 2 * place
            chosen[place], more = new, new.held - old.held
            spare[at] -= _running(slot, new) - _running(slot, old)
            spare[at + 1 :] = [each - more for each in spare[at + 1 :]]
            for near in range(at + 1, min(at + 3, len(spare))):
                spare[near] -= new.lingers - old.lingers

        # Among equals the later call is first, since fewer moments see what it holds.
        while steps := [(-s[0], -n) for n in range(len(slots)) if (s := best_step(n))]:
            heapq.heapify(steps)
            while steps:
                known, place = heapq.heappop(steps)
                if (step := best_step(-place)) and step[0] >= -known:
                    take(-place, step[1])
                    step = best_step(-place)
                if step:
                    heapq.heappush(steps, (-step[0], place))
        return chosen


def _menu_of(slot: Slot, machine: Machine) -> list[_Item]:
    """An option that offloads may wait for its copies, or hide them."""
    found, fetch = [], machine.fetched and machine.fetched * machine.link_time
    fetching = bool(fetch) * _FETCHING * machine.launch_time
    least = min(each.device_time for each in slot.options)
    for option in slot.options:
        copy = option.link_bytes and option.link_bytes * machine.link_time
        # A backward takes twice as long as its forward. Weights come in by the same way
        # as what it offloaded, and also while it recomputes.
        first, second = option.cover, 2 * option.cover
        second += min(fetch, option.device_time - least)
        timings = [(False, 2 * copy + max(fetch - first, 0) + max(fetch - second, 0))]
        if option.link_bytes and machine.hides_copies:
            late = max(max(copy, fetch) - first, 0) + max(copy + fetch - second, 0)
            timings.append((True, late))
        for is_hidden, waits in timings:
            sizes = option.held, is_hidden * option.link_bytes, option.forward
            times = option.device_time + waits, option.host_time + fetching, waits
            choice = Choice(option, is_hidden)
            found.append(_Item(*sizes, option.backward, *times, choice))
    return found


def _lowest_of(menu: Items, may_go_under: bool) -> Items:
    """Return those that no other is as low as, with the one that holds least first."""

    def is_allowed(item: _Item) -> bool:
        option = item.choice.option
        goes_under = option.link_bytes or option.is_spanned
        return not (item.lingers or (goes_under and not may_go_under))

    found: list[_Item] = []
    for item in sorted(filter(is_allowed, menu), key=lambda each: each[:6]) or menu[:1]:
        if not any(
            e.forward <= item.forward and e.backward <= item.backward for e in found
        ):
            found.append(item)
    return found


def _running(slot: Slot, item: _Item) -> int:
    return max(slot.forward + item.forward, slot.backward + item.backward)


def _totals(items: Items) -> tuple[float, float, float]:
    device = sum([each.device_time for each in items])
    host = sum([each.host_time for each in items])
    return device, host, sum([each.waits for each in items])

"""Which plan a pass would gain from, and the room that it must fit.

The decision is run once more, with guesses at the plans that are not compiled yet.
"""

import itertools
from collections.abc import Collection, Sequence
from typing import cast, NamedTuple

from .._graphs.planner.other_memory import Phase
from .._graphs.policy.requests import Frugal, Request, Room, Share
from .._graphs.prediction.footprint import Values
from .._schedule.decision import schedule
from .._schedule.options import offloading
from .._schedule.terms import Choice, Option, Way
from .agenda import Agenda
from .calls import Kind
from .menus import Guess
from .traced import Compiled, MOST_PLANS


# The share of a step that a further plan must save, to be worth its compile.
_WORTH_A_COMPILE = 0.02
# Rooms are rounded down to about this share of the limit, so that they repeat in the
# next process and its compiles come from the cache.
_GRAINS = 1024
# A request within this share of an earlier one would give much the same plan.
_ALIKE = 0.05
_LAST_BACKWARDS = 1 / 4  # of a kind's


class Wish(NamedTuple):
    request: Request
    is_frugal: bool  # no plan was made for the limit at these sizes
    is_needed: bool  # they would pass it


def first_request(agenda: Agenda, kind: Kind, values: Values, spare: int) -> Request:
    """Return one for a block's calls, from a schedule in which they are eager."""
    demands, choices = agenda.menus.outline.demands, agenda.schedule.choices
    own = {n: 0 for n, each in enumerate(demands) if each.kind is kind}
    options = [choices[each].option for each in own]
    if all(each.way is Way.KEEP and not each.link_bytes for each in options):
        return None
    unit = 0  # a block's result, and so its gradient, is taken to be like its input
    for slot in own:
        if (costs := agenda.menus.costs_of(demands[slot])) and costs.inputs:
            unit, machine = sum(costs.inputs), agenda.menus.machine
            copies = offloading(
                choices[slot].option, [unit] * (costs.saved // unit), machine
            )
            hidden = (o.link_bytes for o in copies if _is_hidden(o, machine.link_time))
            own[slot] = max(hidden, default=0) * machine.hides_copies
    rooms = _rooms(agenda, choices, own, spare, 0, -unit)
    # As gradients pile up, the last backwards may fit only in tiles, which all calls
    # would pay for. Those few run eagerly, or get a plan of their own.
    last = int(_LAST_BACKWARDS * len(own))
    rooms = tuple(e for e in rooms if e.phase != "backward" or e.copies >= last)
    return Share(values, rooms, True, False)


def further_request(
    agenda: Agenda, kind: Kind, call: Compiled, spare: int
) -> Wish | None:
    """``spare`` bytes are left for what a plan takes when it first runs."""
    traced, menus = call.traced, agenda.menus
    slots = [n for n, c in enumerate(agenda.compiled) if c and c.traced is traced]
    now = [agenda.schedule.choices[each].option for each in slots]
    in_use = [getattr(each.plan, "request", 0) for each in now]
    is_frugal = all(isinstance(each, Frugal) for each in in_use)
    is_first = is_frugal and not any(isinstance(e, Share) for e in traced.requests)
    is_best = all(_is_the_default(each) for each in now)
    is_over = max(agenda.schedule.levels) > agenda.limit.bytes
    if traced.is_pinned or (is_best and not (is_over and now[0].held)):
        return None
    guessed = schedule(agenda.slots(agenda.sweeps, True), menus.machine, agenda.limit)
    chosen = {n: c.option for n, c in enumerate(guessed.choices) if n in slots}
    gains = guessed.time < (1 - _WORTH_A_COMPILE) * agenda.schedule.time
    own = {n: o.link_bytes for n, o in chosen.items() if isinstance(o.plan, Guess)}
    over = [n for n in slots if agenda.schedule.levels[2 * n] > agenda.limit.bytes]
    if is_over and over and not is_first:
        own = {n: chosen[n].link_bytes for n in slots if n <= over[-1]}
    elif is_over or (is_first and not agenda.sweeps):  # spans leave no room to spend
        own = own or {n: o.link_bytes for n, o in chosen.items()}
    elif not (gains and own):
        return None
    errors = [menus.excess(kind, call, None, each) for each in ("forward", "backward")]
    rooms = _rooms(
        agenda, guessed.choices, own, spare, errors[0], errors[1] - call.tangents
    )
    share = Share(
        call.values,
        rooms,
        drops_outputs=True,
        retains_graph=traced.retains_graph,
        accumulates_in_place=menus.has_gradients and not traced.is_a_blocks,
        own_limit=traced.own_limit,
        logits_get_gradients=traced.logits_get_gradients,
    )
    defaults = [chosen[each].plan == Guess(traced, True) for each in own]
    # If an even share is too small to spare anything, some calls may still keep all.
    may_mix = len(own) > 1 and not (is_over or traced.is_a_blocks)
    wanted: list[Request] = [share]
    if not traced.own_limit and (any(defaults) or may_mix):
        wanted.insert(0 if all(defaults) else 1, None)
    new = (
        each
        for each in wanted
        if _may_add(call, each, traced.requests if is_over else in_use)
    )
    # If a plan for these sizes has just stopped fitting, the cause may soon pass.
    shares = (each for each in traced.requests if isinstance(each, Share))
    is_new = is_frugal and all(each.sizes != call.values for each in shares)
    return next((Wish(each, is_new, is_over) for each in new), None)


def _is_the_default(option: Option) -> bool:
    footprint = getattr(option.plan, "footprint", None)
    is_compiled = not getattr(option.plan, "skips_inductor", False)
    return footprint is not None and footprint.is_default and is_compiled


def _is_hidden(option: Option, link_time: float) -> bool:
    return option.link_bytes * link_time <= option.cover


def _may_add(call: Compiled, request: Request, in_use: Sequence[object]) -> bool:
    """One is kept for Inductor's frugal plan, or for small batches' default plan."""
    traced = call.traced
    if any(_is_alike(each, request, each in in_use) for each in traced.requests):
        return False
    has_default = any(each.footprint.is_default for each in traced.plans)
    kept = traced.plans[0].skips_inductor
    kept |= bool(call.values and request is not None and not has_default)
    return len(traced.requests) + kept < MOST_PLANS


def _is_alike(old: Request, new: Request, is_in_use: bool) -> bool:
    """A little less room is news if the old plan just misses it."""
    if not (isinstance(old, Share) and isinstance(new, Share)):
        return old == new
    if old[2:] != new[2:] or (old.sizes != new.sizes and new.limit > 1):
        return False
    return all(
        abs(a - b) <= _ALIKE * abs(a) and (is_in_use or a <= b)
        for a, b in zip(_for_each_call(old), _for_each_call(new))
    )


def _for_each_call(share: Share) -> list[float]:
    """Return the least room of each phase."""
    rooms = [
        (e.phase, e.bytes / (e.copies + (e.phase != "between"))) for e in share.rooms
    ]
    phases = "between", "forward", "backward"
    return [
        min((n for phase, n in rooms if phase == each), default=0) for each in phases
    ]


def _rooms(
    agenda: Agenda,
    choices: Sequence[Choice],
    own: dict[int, int],
    spare: int,
    forward_error: int,
    backward_error: int,
) -> tuple[Room, ...]:
    """Return those of one plan for the ``own`` slots, which offload so many bytes each.

    The first is the tightest between its halves.
    """
    top = agenda.schedule.aim - agenda.limit.slack
    grain = 2 ** max(top // _GRAINS, 1).bit_length() // 2
    found: list[Room] = []
    copies = held = lingers = 0

    def add(phase: Phase, level: int) -> None:
        room = top - level - held - lingers
        found.append(Room(phase, copies, room // grain * grain))

    for place, (slot, choice) in enumerate(zip(agenda.slots(0), choices)):
        if place in own:
            add("forward", slot.forward + forward_error + spare * (place == min(own)))
            add(
                "backward", slot.backward + backward_error + spare * (place == max(own))
            )
            copies, held, lingers = copies + 1, held - own[place], own[place]
        else:
            option = choice.option
            if copies:
                add(
                    "between",
                    max(slot.forward + option.forward, slot.backward + option.backward),
                )
            held, lingers = held + option.held, choice.is_hidden * option.link_bytes
        if copies:
            add("between", slot.after)
    between = (each for each in found if each.phase == "between")
    tightest = min(between, key=lambda each: each.bytes / each.copies)
    halves = (_tightest(found, cast(Phase, each)) for each in ("forward", "backward"))
    return tightest, *itertools.chain(*halves)


def _tightest(rooms: Collection[Room], phase: Phase) -> list[Room]:
    """Leave out those that another implies."""
    found: list[Room] = []
    for room in sorted(rooms, key=lambda room: (-room.copies, room.bytes)):
        if room.phase == phase and (not found or room.bytes < found[-1].bytes):
            found.append(room)
    return found

"""The calls that await their backward, and freeing what they hold, cheapest first."""

import functools
import heapq
import itertools
import math
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from .._offload.stash import Stash
from .._offload.stored import Stored
from .._offload.tiers import Tiers
from .._runtime.callbacks import aside
from .._runtime.checksums import Comparisons
from .._schedule.needs import Sizes
from .._schedule.spans import fewest_snapshots, MOST_SWEEPS
from .chain import Chain
from .eviction import Offer, take_cheapest


# The most sweeps where there is a tried place to offload to, or the limit is lost.
_FEW_SWEEPS = 2


class Call(Protocol):
    """What the scheduler knows of one call of a block, in whichever way it ran."""

    kind: Any
    run: object
    way: Any  # its compiled plan, if any
    sizes: Sizes
    is_proven: bool  # dropping it takes no trial replay, which needs room itself
    is_between_blocks: bool
    rounds_by_thread: bool  # so a trial replay must come before the backward
    away: int  # the bytes that it made, which are off the device
    stored: list[Stored] | None  # None until the stash learns of it

    @property
    def held(self) -> int:
        """The bytes that it made, and keeps on the device for its backward."""

    @property
    def dropped(self) -> int:
        """The bytes that its backward makes again."""

    @property
    def most_held(self) -> int:
        """The bytes that it would hold if it recomputed nothing."""

    @property
    def forward_time(self) -> float: ...

    def backward_estimate(self) -> int:
        """Return what it needs beyond its saved tensors."""

    def offers(self) -> Iterable[tuple[int, float, Any]]:
        """Yield what it can drop: the bytes, the time to make them again, a token."""

    def drop(self, tokens: Sequence[Any]) -> bool:
        """Return False if its offers are out of date."""

    def may_read(self, storages: set[int]) -> bool:
        """Say whether its backward may depend on a storage with one of these ids."""


class Lack(NamedTuple):
    """Bytes, once replays have freed all they can."""

    wanted: int  # for the part that comes next
    spare: int  # that a block's backward would leave free, as things are
    doubt: int  # by which both may be too cautious, which is no reason to give up

    @property
    def least(self) -> int:
        return self.wanted - self.doubt


@dataclass
class Tally:
    """What one pass did. Calls weigh as the bytes that they would save."""

    forward: float = 0
    recomputed: float = 0
    reruns: int = 0  # of whole calls, for spans
    offloaded: int = 0


class Holdings:
    def __init__(self, tiers: Tiers, limit: int, slack: int) -> None:
        self.stash, self.tally, self._slack = Stash(tiers, limit), Tally(), slack
        self.chain = Chain(self.stash, self._note_rerun)
        self.comparisons = Comparisons()
        self.on_empty: Any = None  # is called when the last call is freed
        self._calls: dict[int, weakref.ref[Call]] = {}
        self._unlisted: list[int] = []  # whose offers are not in the heap
        self._heap: list[Offer] = []
        self._order, self._has_gaps = itertools.count(), False

    def __len__(self) -> int:
        return len(self._calls)

    @property
    def calls(self) -> list[Call]:
        return [call for known in list(self._calls.values()) if (call := known())]

    @property
    def held(self) -> int:
        return sum(call.held for call in self.calls)

    @property
    def has_offers(self) -> bool:
        is_open = self._has_gaps or self.stash.tiers.are_trusted
        return bool(self._heap or self._unlisted or is_open)

    @property
    def is_proven(self) -> bool:
        return (newest := self._newest_unlisted()) is None or newest.is_proven

    @property
    def newest_rounds_by_thread(self) -> bool:
        return (
            newest := self._newest_unlisted()
        ) is not None and newest.rounds_by_thread

    def begin_pass(self) -> None:
        self._heap = [each for each in self._heap if each.owner in self._calls]
        heapq.heapify(self._heap)
        self._unlisted = [each for each in self._unlisted if each in self._calls]
        self._has_gaps &= bool(self._calls)
        self.tally = Tally()

    def add(self, call: Call) -> None:
        key = next(self._order)
        self._calls[key] = weakref.ref(call, functools.partial(self._forget, key))
        if call.held or not call.dropped:
            self._unlisted.append(key)
        self._has_gaps |= call.is_between_blocks

    def remove(self, call: Call) -> None:
        for key in [k for k, known in list(self._calls.items()) if known() is call]:
            del self._calls[key]

    def list_all(self) -> None:
        # The newest is first, since its weights are surely there for a trial replay.
        while self._unlisted:
            self._list(self._unlisted.pop())

    def free(self, wanted: int, spare: int, is_forward: bool) -> int:
        """Replay or offload, whichever is quicker. Return the bytes that were freed.

        ``spare`` bytes may be used to measure how quick offloading is.
        """
        held = 0 if self.is_proven else self.held
        self.list_all()
        if held and (freed := held - self.held) > 0:  # by a trial replay
            self.tally.recomputed += freed
            return freed
        stash, freed = self.stash, 0
        if self._has_gaps:
            with aside():
                stash.learn_of(self.calls)
                freed = self.chain.drop_unneeded()
        if stash.tiers.are_trusted and not freed:
            with aside():
                rate = stash.tiers.time_per_byte(spare)
            if not (freed := self._drop(wanted, rate)):
                is_quickest = functools.partial(_is_quicker_to_offload, rate)
                freed = self._offload(wanted, is_quickest, is_forward)
        if not (freed := freed or self._drop(wanted)) and stash.tiers.exist:
            with aside():
                freed = stash.undo_fetches(wanted)
        return freed

    def free_inputs(
        self, lack: Lack, to_come: int, may_span: bool, is_forward: bool
    ) -> int:
        """Go under the floor of checkpointing each block.

        ``to_come`` counts the blocks whose forwards have yet to run.
        """
        calls, tiers, freed = self.calls, self.stash.tiers, 0
        wanted, spare, doubt = lack
        if not (may_span or tiers.exist):
            return 0
        with aside():
            self.stash.learn_of(calls)
            snapshots, held = self.chain.snapshots(calls, spare)
            span = functools.partial(self.chain.drop, calls, to_come, snapshots)
            blocks = to_come + sum(not each.is_between_blocks for each in calls)
            most = _FEW_SWEEPS if tiers.are_trusted else MOST_SWEEPS
            if may_span and snapshots >= fewest_snapshots(blocks, most):
                freed = span(most, wanted)
            if tiers.exist and not freed:
                freed = self._offload(wanted, bool, is_forward)
            # A limit that is far out of reach is not worth a slower step.
            if may_span and not freed and lack.least <= 2 * held:
                at_best, _ = self.chain.snapshots(calls, spare + doubt)
                is_in_reach = at_best >= fewest_snapshots(blocks, MOST_SWEEPS)
                freed = span(MOST_SWEEPS if is_in_reach else _FEW_SWEEPS, wanted)
        return freed

    def bring_back(self, stored: Iterable[Stored], spare: int) -> None:
        with aside():
            self.chain.bring_back(stored, spare, self.comparisons)

    def fetch_ahead(self, spare: int) -> int:
        """Fetch for the next block, and for any code that comes before it."""
        newest = self.calls[-2:]
        if newest and not newest[-1].is_between_blocks:
            newest = newest[-1:]
        with aside():
            return self.stash.fetch_ahead(reversed(newest), spare)

    def _offload(self, wanted: int, is_wanted: Any, is_forward: bool) -> int:
        if not self.stash.tiers.exist:
            return 0
        with aside():
            self.stash.learn_of(self.calls)
            freed = self.stash.offload(wanted, is_wanted, is_forward)
        self.tally.offloaded += freed
        return freed

    def _drop(self, wanted: int, dearest: float = math.inf) -> int:
        chosen: dict[int, list[Offer]] = {}
        offers = take_cheapest(self._heap, wanted, self._slack, dearest)
        for offer in offers:
            chosen.setdefault(offer.owner, []).append(offer)
        with aside():
            for key, own in chosen.items():
                if (call := self._call(key)) is None:
                    continue
                before = call.dropped
                if call.drop([each.what for each in own]):
                    # Some may have been offloaded since they were offered.
                    self._note_dropped(call, own, call.dropped - before)
                else:
                    self._heap = [each for each in self._heap if each.owner != key]
                    heapq.heapify(self._heap)
                    self._list(key)
        return sum([each.bytes for each in offers])

    def _call(self, key: int) -> Call | None:
        return None if (known := self._calls.get(key)) is None else known()

    def _newest_unlisted(self) -> Call | None:
        return self._call(self._unlisted[-1]) if self._unlisted else None

    def _list(self, key: int) -> None:
        if call := self._call(key):
            # Another call's tape may be on, and must not record a trial replay.
            with aside():
                offers = list(call.offers())
            for place, (size, time, token) in enumerate(offers):
                order = (key << 20) + place
                heapq.heappush(self._heap, Offer(time / size, order, size, key, token))

    def _note_dropped(self, call: Call, offers: list[Offer], size: int) -> None:
        time = sum([each.time_per_byte * each.bytes for each in offers])
        time *= size / sum([each.bytes for each in offers])
        share = min(time / (call.forward_time or math.inf), 1)
        self.tally.recomputed += call.most_held * share

    def _note_rerun(self, call: Call) -> None:
        if not call.is_between_blocks:
            self.tally.reruns += 1
            self.tally.recomputed += call.most_held

    def _forget(self, key: int, _: object) -> None:
        if self._calls.pop(key, None) is not None and not self._calls:
            self.on_empty()


def _is_quicker_to_offload(time_per_byte: float, stored: Stored) -> bool:
    """Otherwise a span would make it again sooner."""
    maker = stored.maker
    if maker is None or maker.is_between_blocks:
        return time_per_byte < math.inf
    return time_per_byte * stored.bytes <= maker.forward_time

"""The calls that await their backward: what they hold, and the cheapest to drop."""

import functools
import heapq
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

from .._measure.marks import Use
from .._runtime.callbacks import aside
from .calls import Call, Kind


class _Entry(NamedTuple):
    call: weakref.ref[Call]
    kind: Kind | None  # None for the code between blocks, which is not counted
    held: int
    most: int


class Holdings:
    """Its totals are kept up as calls change, since a pass may have thousands."""

    def __init__(self, on_empty: Callable[[], None]) -> None:
        """``on_empty`` is called as the last call is freed without a backward."""
        self.held = self.most = 0  # on the device; if nothing were recomputed
        self._on_empty = on_empty
        self._entries: dict[int, _Entry] = {}  # by each call's number
        self._runs, self._bytes = Counter[Kind](), Counter[Kind]()
        self._minding: set[int] = set()
        self._unindexed: list[int] = []
        self._readers: dict[int, list[int]] = defaultdict(list)  # by a storage's id
        self._unlisted: list[int] = []  # whose offers are not in the heap
        self._offers: list[tuple[float, int]] = []  # the time for a byte, and whose

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def calls(self) -> list[Call]:
        return [call for e in list(self._entries.values()) if (call := e.call())]

    @property
    def uses(self) -> tuple[Use, ...]:
        return tuple(Use(k, n, self._bytes[k]) for k, n in self._runs.items() if n)

    @property
    def minds_changes(self) -> bool:
        return bool(self._minding)

    @property
    def has_offers(self) -> bool:
        return bool(self._offers or self._unlisted)

    @property
    def unproven(self) -> Call | None:
        """The newest call, if it needs a trial replay. Its weights are surely there."""
        call = self._call(self._unlisted[-1]) if self._unlisted else None
        return None if call is None or call.is_proven else call

    def newest(self, count: int) -> list[Call]:
        """Return that many, the newest first, with any code that came between."""
        found: list[Call] = []
        try:
            for entry in reversed(self._entries.values()):
                if count and (call := entry.call()):
                    found.append(call)
                    count -= not call.is_between_blocks
                elif not count:
                    break
        except RuntimeError:  # a collection has freed one meanwhile
            return self.newest(count + sum(not c.is_between_blocks for c in found))
        return found

    def begin_pass(self) -> None:
        self._offers, self._unlisted = [], list(self._entries)
        self._readers.clear()
        self._unindexed = list(self._minding)

    def add(self, call: Call) -> None:
        key, kind = call.number, None if call.is_between_blocks else call.kind
        known = weakref.ref(call, functools.partial(self._forget, key))
        self._put(key, _Entry(known, kind, call.held, call.most_held))
        self._unlisted.append(key)
        if call.minds_changes:
            self._minding.add(key)
            self._unindexed.append(key)

    def note_change(self, call: Call) -> None:
        if (entry := self._entries.get(call.number)) is not None:
            self._put(call.number, entry._replace(held=call.held))

    def remove(self, call: Call) -> None:
        self._put(call.number, None)

    def index_readers(self) -> None:
        while self._unindexed:
            if call := self._call(key := self._unindexed.pop()):
                for each in call.readable():
                    self._readers[each].append(key)

    def readers_of(self, storages: set[int]) -> list[Call]:
        self.index_readers()
        keys = {key for each in storages for key in self._readers.get(each, ())}
        calls = filter(None, map(self._call, sorted(keys)))
        return [each for each in calls if each.may_read(storages)]

    def drop(self, wanted: float) -> int:
        """Drop the cheapest for a byte until so many are freed, and return them."""
        before = self.held
        # Another call's tape may be on, and must not record a trial replay.
        with aside():
            while self._unlisted:
                if call := self._call(self._unlisted.pop()):
                    call.prove()
                    self._list(call)
            while self._offers and before - self.held < wanted:
                if call := self._call(heapq.heappop(self._offers)[1]):
                    call.drop()
                    self._list(call)
        return before - self.held

    def _list(self, call: Call) -> None:
        if (offer := call.offer()) is not None:
            heapq.heappush(
                self._offers, (offer.time / max(offer.bytes, 1), call.number)
            )

    def _call(self, key: int) -> Call | None:
        return None if (entry := self._entries.get(key)) is None else entry.call()

    def _put(self, key: int, new: _Entry | None) -> None:
        for entry, sign in ((self._entries.get(key), -1), (new, 1)):
            if entry is not None and entry.kind is not None:
                self.held += sign * entry.held
                self.most += sign * entry.most
                self._runs[entry.kind] += sign
                self._bytes[entry.kind] += sign * entry.held
        if new is not None:
            self._entries[key] = new
            return
        self._entries.pop(key, None)
        self._minding.discard(key)
        if not self._entries:  # Ctrl-C may have come within an update of these
            self.held = self.most = 0
            self._runs, self._bytes = Counter(), Counter()

    def _forget(self, key: int, _: object) -> None:
        if key in self._entries:
            self._put(key, None)
            if not self._entries:
                self._on_empty()

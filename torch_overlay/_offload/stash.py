"""What calls still hold when replays have freed all they can, and offloading it."""

import itertools
import weakref
from collections.abc import Iterable

from torch import UntypedStorage

from .._runtime.weak import SharedWeakSet
from .store import CopyFailed
from .stored import Owner, Stored
from .tiers import Tiers


# A smaller tensor is not worth a copy. Under a small limit, the share is the bound.
_LEAST_BYTES, _LEAST_SHARE = 2**20, 1 / 1024


class Stash:
    """It learns of a call's tensors only once memory is short."""

    def __init__(self, tiers: Tiers, limit: int) -> None:
        self.tiers = tiers
        self.running: weakref.ref[Owner] | None = None  # the call in its backward
        self.least = max(min(_LEAST_BYTES, int(limit * _LEAST_SHARE)), 1)
        self._present: weakref.WeakValueDictionary[int, Stored]
        self._present = weakref.WeakValueDictionary()  # by the id of their storage
        self._fetched_ahead = SharedWeakSet[Stored]()
        self._away = SharedWeakSet[Stored]()
        self._order = itertools.count()

    @property
    def has_away(self) -> bool:
        return bool(self._away)

    def offset(self) -> int:
        """Return what is being fetched, less what is away and no block counts so."""
        away = list(self._away)
        fetched = sum(e.bytes for e in away if e.copy and e.copy.is_fetching)
        return fetched - sum(each.bytes for each in away if each.is_an_absent_input)

    def learn_of(self, calls: Iterable[Owner]) -> None:
        for call in calls:
            if call.stored is not None:
                continue
            found: dict[Stored, None] = {}
            for holder, is_input, origin in call.holders():
                storage = holder.tensor.untyped_storage()
                if storage.nbytes() >= self.least:
                    stored = self._stored_for(storage)
                    stored.add(call, holder, is_input)
                    stored.origin, found[stored] = stored.origin or origin, None
            call.stored = list(found)

    def candidates(self) -> list[Stored]:
        """Return those on the device, the oldest first, since it is needed last."""
        in_use = self._in_use()
        found = (each for each in self._present.values() if each not in in_use)
        return sorted((e for e in found if e.storage() is not None), key=_order_of)

    def offload(self, wanted: int, looks_ahead: bool) -> int:
        """Return the bytes that left. Copies of as many again are begun, to overlap."""
        pending = filter(self.begin_a_copy, self.candidates())
        freed = sum(map(self.finish, _enough(pending, wanted)))
        if looks_ahead:
            _enough(pending, freed)
        return freed

    def finish(self, stored: Stored) -> int:
        """Free the source of a copy that was begun, and return its bytes."""
        assert stored.copy is not None
        try:
            stored.copy.finish_writing()
        except CopyFailed as cause:
            self.tiers.note_failure(stored.copy.store, cause)
            stored.copy = None
            return 0
        self.take_off(stored)
        return stored.bytes

    def take_off(self, stored: Stored) -> None:
        self._present.pop(id(stored.storage()), None)  # its calls may just have gone
        stored.leave()
        self._away.add(stored)

    def put_back(self, stored: Stored, storage: UntypedStorage) -> None:
        stored.come_back(storage)
        self._away.discard(stored)
        self._present[id(storage)] = stored

    def fetch(self, wanted: Iterable[Stored]) -> None:
        away = [each for each in wanted if each.is_away and each.copy is not None]
        for each in away:
            each.copy.begin_fetching()  # type: ignore[union-attr]
        for each in away:
            self._fetched_ahead.discard(each)
            self.put_back(each, each.copy.fetch().untyped_storage())  # type: ignore[union-attr]

    def fetch_ahead(self, calls: Iterable[Owner], spare: int) -> int:
        """Begin to fetch what fits, and return its bytes."""
        taken = 0
        for each in (each for call in calls for each in call.stored or ()):
            copy = each.copy if each.is_away else None
            if copy and not copy.is_fetching and taken + each.bytes <= spare:
                copy.begin_fetching()
                self._fetched_ahead.add(each)
                taken += each.bytes
        return taken

    def undo_fetches(self, wanted: float) -> int:
        """Free what was fetched ahead, if an earlier part needs its room after all."""
        ahead = self._fetched_ahead - self._in_use()
        waiting = (each for each in ahead if each.copy and each.copy.is_fetching)
        undone = _enough(sorted(waiting, key=_order_of), wanted)
        for each in undone:
            each.copy.fetch()  # type: ignore[union-attr]
        return sum(each.bytes for each in undone)

    def _in_use(self) -> set[Stored]:
        running = self.running and self.running()
        return set(running.stored or ()) if running else set()

    def _stored_for(self, storage: UntypedStorage) -> Stored:
        stored = self._present.get(id(storage))
        if stored is None or stored.storage() is not storage:  # an address is reused
            stored = self._present[id(storage)] = Stored(storage, next(self._order))
        return stored

    def begin_a_copy(self, stored: Stored) -> bool:
        if (source := stored.bytes_if_ours()) is None:
            stored.discard_the_copy()
        elif stored.copy is None:
            stored.copy = self.tiers.copy(source)
        return stored.copy is not None


def bytes_to_bring_back(call: Owner) -> int:
    away = (each for each in call.stored or () if each.is_away)
    return sum(e.bytes for e in away if not (e.copy and e.copy.is_fetching))


def _order_of(stored: Stored) -> int:
    return stored.order


def _enough(pending: Iterable[Stored], wanted: float) -> list[Stored]:
    taken: list[Stored] = []
    for each in pending if wanted > 0 else ():
        taken.append(each)
        if (wanted := wanted - each.bytes) <= 0:
            break
    return taken

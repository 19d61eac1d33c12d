"""Checkpoints that span blocks: dropping inputs, and making them from earlier ones."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import cast

from torch import Tensor

from .._offload.stash import Stash
from .._offload.stored import Stored
from .._runtime.checksums import Comparisons
from .._schedule.spans import fewest_snapshots, kept_inputs, MOST_SWEEPS
from .calls import Call


class Chain:
    """The calls of a pass, as far as each one's inputs are results of earlier ones."""

    def __init__(self, stash: Stash, note_rerun: Callable[[Call], None]) -> None:
        self._stash, self._note_rerun = stash, note_rerun

    def drop_unneeded(self) -> int:
        """Return the bytes freed of what only the code between blocks holds."""
        freed = 0
        for stored in self._stash.candidates():
            if not stored.is_needed and (source := stored.bytes_if_ours()) is not None:
                if self._can_remake([stored]):
                    self._drop(stored, None)
                else:
                    for call in (c for c in stored.calls if c.is_between_blocks):
                        cast(Call, call).forget_the_forward()
                freed += len(source)
        return freed

    def snapshots(self, calls: Sequence[Call], spare: int) -> int:
        """Return how many inputs there is room for."""
        links = [group for call in calls if (group := _inputs_of(call))]
        size = max((sum(each.bytes for each in group) for group in links), default=1)
        held = sum(not any(each.is_away for each in group) for group in links)
        # The first block's input has no maker, and stays.
        return 1 + held + spare // size

    def drop(
        self,
        calls: Sequence[Call],
        to_come: int,
        snapshots: int,
        most: int,
        wanted: int,
    ) -> int:
        """Free ``wanted`` bytes, as far as no block then runs more than ``most`` times.

        ``to_come`` counts the blocks of this pass that have yet to run.
        """
        links = [group for call in calls if (group := _inputs_of(call))]
        blocks = 1 + len(links) + to_come
        snapshots = max(snapshots, fewest_snapshots(blocks, most))
        kept, freed = kept_inputs(blocks, snapshots), 0
        free = set(self._stash.candidates())
        held = [(n, g) for n, g in enumerate(links, 1) if not any(s.is_away for s in g)]
        surplus = 1 + len(held) - snapshots
        # Some that were to go may be in use. The latest of the others cost least.
        order = [h for h in held if h[0] not in kept]
        order += [h for h in reversed(held) if h[0] in kept]
        for place, group in order:
            # With no block to come, any that are left bound the reruns.
            if freed >= wanted or (surplus <= 0 and (place in kept or not to_come)):
                break
            sources = {s: s.bytes_if_ours() for s in group if s in free}
            ours = {s: source for s, source in sources.items() if source is not None}
            if ours and self._can_remake(ours):
                for stored, source in ours.items():
                    self._drop(stored, stored.sums_of(source))
                freed, surplus = freed + sum(each.bytes for each in ours), surplus - 1
        return freed

    def bring_back(
        self, wanted: Iterable[Stored], spare: int, comparisons: Comparisons
    ) -> None:
        """Inputs that are made on the way stay, as far as ``spare`` bytes allow."""
        wanted = [each for each in wanted if each.is_away]
        results = _makers_of(wanted)
        reads = {maker: _reads_of(maker) for maker in results}
        readers = Counter(each for group in (wanted, *reads.values()) for each in group)
        blocks = [maker for maker in results if not maker.is_between_blocks]
        size = max(
            (sum(e.bytes for e in group) for group in results.values()), default=1
        )
        # The input that a span starts from may have to be fetched.
        spare -= sum(
            s.bytes for s in readers if s.is_away and s.copy and s not in wanted
        )
        snapshots = max(
            1 + spare // size, fewest_snapshots(len(blocks) + 1, MOST_SWEEPS)
        )
        places = kept_inputs(len(blocks) + 1, snapshots)
        kept = {s for n in places if n < len(blocks) for s in reads[blocks[n]]}
        made = {each for group in results.values() for each in group}
        for maker, group in results.items():
            # What it saved and cannot replay would pile up along a span.
            own = {s: s.copy for s in reads[maker] if not s.is_input_of(maker)}
            own = {s: copy for s, copy in own.items() if s.is_away and copy}
            self._stash.fetch(reads[maker])
            self._remake(maker, group, comparisons)
            readers.subtract(reads[maker])
            for each in reads[maker]:
                is_done = each in own and not readers[each]
                if is_done and each.bytes_if_ours() is not None:
                    each.copy = own[each]
                    self._stash.take_off(each)
                is_spent = each in made and not readers[each] and each not in kept
                if is_spent and each.bytes_if_ours() is not None:
                    self._drop(each, each.checksum)
        self._stash.fetch(wanted)

    def _remake(
        self, maker: Call, group: list[Stored], comparisons: Comparisons
    ) -> None:
        tensors = maker.remake([each.origin.token for each in group])  # type: ignore[union-attr]
        self._note_rerun(maker)
        for stored, tensor in zip(group, tensors):
            self._stash.put_back(stored, tensor.untyped_storage())
            maker.note_dependent(stored, False)
            if stored.checksum is not None:
                error = functools.partial(changed_span, maker.kind.label)
                comparisons.add(stored.checksum, stored.sums_of(tensor), error)

    def _can_remake(self, group: Iterable[Stored]) -> bool:
        for stored in group:
            maker = cast(Call | None, stored.maker)
            if maker is None or not maker.may_be_run_again:
                return False
            self._stash.learn_of([maker])
            if maker.is_between_blocks and any(map(_may_change, _reads_of(maker))):
                return False
            storage = stored.storage()
            assert stored.origin is not None and storage is not None
            if not maker.can_remake(stored.origin.token, storage):
                return False
        return True

    def _drop(self, stored: Stored, sums: Tensor | None) -> None:
        stored.discard_the_copy()
        stored.checksum, maker = sums, cast(Call, stored.maker)
        maker.note_dependent(stored)
        for call in stored.calls:
            cast(Call, call).keep_alive(maker)
        self._stash.take_off(stored)


def changed_span(label: str) -> Exception:
    return RuntimeError(
        f"torch_overlay: a weight or an input of {label} changed between the forward "
        "and the backward, which runs it again since memory_limit had no room for its "
        "result. The gradients of this backward are not valid. Change it after the "
        "backward, raise memory_limit, or give offload a folder."
    )


def _inputs_of(call: Call) -> list[Stored]:
    """Return those of a block's inputs that some earlier call made."""
    if call.is_between_blocks:
        return []
    return [s for s in call.stored or () if s.origin and s.maker is not call]


def _reads_of(maker: Call) -> list[Stored]:
    """Return what must be on the device for the call to run again."""
    stored = (each for each in maker.stored or () if each.maker is not maker)
    return [s for s in stored if maker.rereads_its_own or s.is_input_of(maker)]


def _may_change(stored: Stored) -> bool:
    """A block has a copy of an input that the script is free to write to."""
    is_exposed = not (stored.is_away or stored.is_needed)
    return is_exposed and stored.bytes_if_ours() is None


def _makers_of(wanted: Iterable[Stored]) -> dict[Call, list[Stored]]:
    """Return the calls that must run again, in their order, with what each makes."""
    results: dict[Call, list[Stored]] = {}
    pending = [each for each in wanted if each.is_gone]
    for stored in pending:
        if (maker := cast(Call, stored.maker)) not in results:
            results[maker] = []
            pending += (each for each in _reads_of(maker) if each.is_gone)
        if stored not in results[maker]:
            results[maker].append(stored)
    return dict(sorted(results.items(), key=lambda item: item[0].number))

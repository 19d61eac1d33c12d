"""What the script does to a storage that may rest, as far as no mark shows that.

See NOTE [Resting storages].
"""

from collections.abc import Mapping

import torch
from torch import UntypedStorage

from .movable import Movable, Place
from .streamer import Streamer


class Accesses:
    def __init__(self, streamers: Mapping[torch.device, Streamer]) -> None:
        self._streamers = streamers

    def movable(self, storage: UntypedStorage) -> Movable | None:
        streamer = self._streamers.get(storage.device) if self._streamers else None
        return streamer and streamer.residency.movables.get(id(storage))  # type: ignore[return-value]

    def is_resting(self, storage: UntypedStorage) -> bool:
        return (found := self.movable(storage)) is not None and found.home is not None

    def note_write(self, storage: UntypedStorage) -> None:
        """One comes that no mark would show."""
        if (found := self.movable(storage)) is not None:
            found.note_write()

    def note_alias(self, storage: UntypedStorage) -> None:
        """A write through it would move no version."""
        if (found := self.movable(storage)) and found.place is Place.ARRIVING:
            found.note_write()

    def before_a_mark(self, storage: UntypedStorage) -> None:
        """A new mark would hide that the earlier one was lost."""
        if (found := self.movable(storage)) and found.home is not None:
            with self._streamers[storage.device].residency.working():
                if not found.is_marked:
                    found.note_write()

    def before_a_hand_out(self, storage: UntypedStorage, is_for_a_launch: bool) -> None:
        """An address that may be kept must be that of its home."""
        self.note_alias(storage)
        if not is_for_a_launch and (found := self.movable(storage)) is not None:
            with (streamer := self._streamers[storage.device]).residency.working():
                streamer.window.close_for(found)

    def before_a_resize(self, storage: UntypedStorage) -> None:
        if (found := self.movable(storage)) is not None:
            with (residency := self._streamers[storage.device].residency).working():
                residency.bring_back(found, must=True)

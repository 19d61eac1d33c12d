import random

import pytest

from torch_overlay._schedule.options import Rung
from torch_overlay._step import scheduler
from torch_overlay._step.agenda import Agendas
from torch_overlay._step.guard import Guard
from torch_overlay._ways import dropping_call


@pytest.fixture
def only_the_guard(monkeypatch):
    """No pass is ample or has a schedule, so each eager call is taped."""
    monkeypatch.setattr(scheduler, "_AMPLE", 10**9)
    monkeypatch.setattr(Agendas, "first", lambda *_: None)


@pytest.fixture
def drops_at_random(monkeypatch, request, only_the_guard):
    """Any subset of what is saved may be dropped, at any chance to."""
    rng, goes_lower = random.Random(request.node.name), "floor" in request.node.name

    def ladder_of(*args, stock=dropping_call.ladder_of):
        ladder = stock(*args)
        pairs = (pair for r in ladder.rungs for pair in zip(r.sizes, r.places))
        rungs = [Rung((size,), rng.random(), 1, (place,)) for size, place in pairs]
        return ladder._replace(rungs=tuple(rng.sample(rungs, len(rungs))))

    def make_room(self, need, firm=None):
        holdings, stash = self._holdings, self._stash
        holdings.drop(rng.randint(0, max(holdings.held, 0)) // 2)
        if goes_lower and self.current is not None:
            self.current.tapes_gaps = True
            with scheduler.aside():
                stash.learn_of(calls := holdings.calls)
                if rng.random() < 0.5:
                    self._free_saved(rng.randint(1, 2**13), True)
                snapshots = self.chain.snapshots(calls, rng.randint(-2, 0) * 2**10)
                wanted = rng.randint(1, 2**11)
                if stash.tiers.exist and rng.random() < 0.5:
                    self._note_offloaded(stash.offload(wanted, True))
                else:
                    self.chain.drop(calls, 0, snapshots, 4, wanted)
        return rng.choice([0, 10**9])

    monkeypatch.setattr("torch_overlay._offload.stash._LEAST_BYTES", 1)
    monkeypatch.setattr(dropping_call, "ladder_of", ladder_of)
    monkeypatch.setattr(Guard, "make_room", make_room)


@pytest.fixture
def place(device, tmp_path):
    """To offload to."""
    return device == "cuda" or tmp_path

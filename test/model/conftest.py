import random

import pytest

from torch_overlay._step.holdings import Lack
from torch_overlay._step.scheduler import Scheduler


@pytest.fixture
def drops_at_random(monkeypatch, request):
    """Any subset of what is offered may be dropped, at any chance to."""
    rng, goes_lower = random.Random(request.node.name), "floor" in request.node.name

    def make_room(self, need, caution=0, firm=None):
        holdings = self.holdings
        holdings.list_all()
        offers = [each._replace(time_per_byte=rng.random()) for each in holdings._heap]
        holdings._heap = sorted(offers)
        holdings._drop(rng.randint(0, sum(each.bytes for each in offers)) // 2)
        if goes_lower and self.current is not None:
            self.current.is_near_the_floor = True
            if rng.random() < 0.5:
                holdings.free(rng.randint(1, 2**13), 0, True)
            spare = rng.randint(-2, 0) * 2**10
            holdings.free_inputs(Lack(rng.randint(1, 2**11), spare, 0), 0, True, True)
        return rng.choice([0, 10**9])

    monkeypatch.setattr("torch_overlay._offload.stash._LEAST_BYTES", 1)
    monkeypatch.setattr(Scheduler, "make_room", make_room)
    monkeypatch.setattr("torch_overlay._step.scheduler._AMPLE", 10**9)
    monkeypatch.setattr("torch_overlay._step.scheduler._ENOUGH", 10**9)


@pytest.fixture
def place(device, tmp_path):
    """To offload to."""
    return device == "cuda" or tmp_path

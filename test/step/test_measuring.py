"""The census, the meter and a device's capacity."""

import sys

import pytest
from support import live_bytes

import torch
from torch_overlay._measure import capacity, meter
from torch_overlay._measure.census import Census
from torch_overlay._measure.gauges import CpuGauge


CPU, GPU, GIB = torch.device("cpu"), torch.device("cuda", 0), 2**30


def with_a_gradient():
    weight = torch.nn.Parameter(torch.ones(250))
    weight.square().sum().backward()
    return weight


def fake():
    with torch._subclasses.FakeTensorMode():
        return torch.ones(250)


@pytest.mark.parametrize(
    "make, size",
    [
        (lambda: torch.ones(250), 1000),
        (lambda: torch.ones(250).chunk(5), 1000),
        (lambda: torch.ones(1).expand(250), 4),
        (with_a_gradient, 2000),
        (lambda: torch.ones(250).to_sparse(), 250 * 12),
        (lambda: torch.frombuffer(bytearray(1000), dtype=torch.uint8), 1000),
        (lambda: torch.ones(250, device="meta"), 0),
        (fake, 0),
        (lambda: torch.nn.LazyLinear(4), 0),
    ],
)
def test_the_census_counts_each_byte_once(make, size):
    make()  # whatever it sets up lazily
    before, made = live_bytes(), make()
    assert live_bytes() - before == size
    del made


@pytest.mark.parametrize("was_profiled", [False, True])
def test_an_older_tensor_is_freed_once_whoever_saw_it_allocated(was_profiled):
    if was_profiled:
        with torch.profiler.profile(profile_memory=True):
            old = torch.empty(250)
    else:
        old = torch.empty(250)
    running = meter.Meter(Census(CPU), CpuGauge(CPU))
    running.mark()
    new = torch.empty(250)
    del old
    running.mark()
    torch.empty(1000)
    del new
    running.mark()
    readings = running.stop()
    base = readings[0].start
    relative = [(start - base, peak - base) for start, peak in readings]
    assert relative == [(0, 1000), (0, 4000), (-1000, -1000)]


@pytest.mark.parametrize(
    "groups, ranks, expected",
    [
        ({}, 1, (64, 41)),
        ({}, 4, (64, 11)),
        ({"job/memory.max": "max"}, 1, (64, 41)),
        (
            {"memory.max": 16 * GIB, "memory.stat": f"file 9\nanon {4 * GIB}"},
            1,
            (16, 13),
        ),
        ({"memory/job/memory.limit_in_bytes": 8 * GIB}, 1, (8, 9)),
    ],
)
def test_the_cpus_size_and_what_can_be_had(
    tmp_path, monkeypatch, groups, ranks, expected
):
    files = {
        "proc/meminfo": f"MemTotal: {64 * 2**20} kB\nMemAvailable: {40 * 2**20} kB\n",
        "proc/self/status": f"Name:\tpython\nVmRSS: 9 kB\nRssAnon:\t{2**20} kB\n",
        "proc/self/cgroup": "3:cpu:/job\n2:memory:/job\n0::/job\n",
        **{f"sys/fs/cgroup/{name}": text for name, text in groups.items()},
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert capacity._cpu_bytes(tmp_path) == tuple(each * GIB for each in expected)


def test_a_share_of_an_unknown_machine_is_refused(tmp_path):
    with pytest.raises(ValueError, match="Give a size"):
        capacity._cpu_bytes(tmp_path)


def test_no_other_thread_could_run_while_a_census_holds_all_objects():
    watched, counts = [], set()

    def note(frame, event, _):
        counts.add(sys.getrefcount(watched))
        return note

    earlier = sys.gettrace()
    sys.settrace(note)
    try:
        Census(CPU, collects=False)
    finally:
        sys.settrace(earlier)
    assert len(counts) == 1

"""Full-size models on the emulator, against the figures that an H100 gave."""

import json
import re

import pytest
from support import HELPERS_PATH, python, ROOT, slow


pytestmark = pytest.mark.usefixtures("emulated")

RESULTS = ROOT / "docs/results"
ONE_GPU = {"GPU_COUNT": "1", "GPU_HOST_TIME": "0"}
# An H100's two cuBLAS workspaces take this much more than an A100's, which it poses as.
WORKSPACES = 48 * 2**20
MEASURE = """
import json, sys, time
from benchmarks import full_size_runs, races, worker
from benchmarks.full_size import Machine

worker.clock = time.monotonic
model, way = races.RACES[sys.argv[1]].model, getattr(races, sys.argv[2])
found = {"case": f"{model}, {way}"}
for row in full_size_runs.timed(model, way, Machine(steps=1)):
    found |= row
print(json.dumps(found))
"""


def rows_in(path):
    return {row["case"]: row for row in json.loads(path.read_text())["rows"]}


@pytest.mark.parametrize(
    "race, way",
    [
        ("llama", "LIGER"),
        slow("llama", "DEFAULT"),
        slow("llama", "COMPILED"),
        slow("gpt2", "CHECKPOINTED"),
        slow("vit", "DEFAULT"),
    ],
)
def test_a_peak_is_the_h100s(race, way):
    result = python("-c", MEASURE, race, way, PYTHONPATH=HELPERS_PATH, **ONE_GPU)
    assert result.returncode == 0, result.stderr[-3000:]
    found = json.loads(result.stdout.splitlines()[-1])
    real = rows_in(RESULTS / "device-cuda.json")[found["case"]]
    print(found, real)
    assert found["peak"] + WORKSPACES == pytest.approx(real["peak"], abs=2**25)


@pytest.mark.slow
def test_one_command_races_ours_beside_checkpointing_with_liger(tmp_path):
    flags = "--model=llama:2", "--batch=2", "--limit=6GiB", "--steps=2", "--jobs=1"
    result = python(ROOT / "tools/race.py", *flags, "--out", tmp_path, **ONE_GPU)
    assert result.returncode == 0, result.stdout + result.stderr[-3000:]
    peer, eager, compiled = rows_in(tmp_path / "race-emulated.json").values()
    assert "checkpointed with Liger" in peer["case"] and peer["ratio"] == 1
    assert compiled["compiles"] and not eager["compiles"]
    assert all(row["highest"] <= 6 * 2**30 for row in (eager, compiled))


@pytest.mark.slow
def test_the_readmes_script_fits_with_its_line_and_only_so():
    page = (ROOT / "README.md").read_text()
    script, status = re.findall(r"```\w*\n(.*?)```", page, re.S)[1:3]
    card = ONE_GPU | {"GPU_GIB": "24", "GPU_VALUE_BYTES": str(2**18)}
    without = re.sub(r"(?m)^torch_overlay.apply.*", "", script)
    assert "OutOfMemoryError" in python("-c", without, **card).stderr
    result = python("-c", script, **card)
    figures = re.compile(r"[\d.]+|(?<=GiB)[,;] .*")
    assert figures.sub("", result.stdout) == figures.sub("", status), result.stderr
    assert "Warning" not in result.stderr


@pytest.mark.slow
def test_the_length_that_fit_names_trains_and_10_percent_more_does_not():
    flags = "--model=llama:4", "--adapters=LoRA", "--ways", "memory_limit, tiles"
    result = python(ROOT / "tools/check_fit.py", *flags, **ONE_GPU, GPU_GIB="4")
    assert result.returncode == 0, result.stdout + result.stderr[-3000:]
    assert ", tiles\n" in result.stdout

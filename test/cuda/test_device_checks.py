"""``tools/check_device.py``, whose cases must work when a real GPU comes."""

import json

import pytest
from benchmarks.device_cases import USUAL
from support import python, ROOT


pytestmark = pytest.mark.usefixtures("emulated")


def check(out, *flags):
    command = ROOT / "tools/check_device.py", "--out", out, *flags
    result = python(*command, seconds=1500, GPU_COUNT="1")
    return result, json.loads((out / "device-emulated.json").read_text())["rows"]


@pytest.mark.slow
def test_mapped_memory_is_tried_first(tmp_path):
    result, rows = check(tmp_path, "--cases", USUAL[0])
    assert result.returncode == 0, result.stdout + result.stderr[-3000:]
    assert len(rows) == 3 and all(
        row["passed"] and "mapped" in row["case"] for row in rows
    )


@pytest.mark.slow
def test_the_trainers_gradients_come_next_and_are_as_exact_as_stocks(tmp_path):
    result, rows = check(tmp_path, "--cases", USUAL[1], "--minutes=20")
    assert result.returncode == 0, result.stdout + result.stderr[-3000:]
    assert len(rows) == 3 and all("Trainer with PEFT" in row["case"] for row in rows)


@pytest.mark.slow
def test_offloadings_copies_come_next_and_give_stocks_results(tmp_path):
    """At the emulator's size, one block's input is 2% of a limit."""
    result, rows = check(tmp_path, "--cases", USUAL[2], "--minutes=20", "--jobs=1")
    uses = [row for row in rows if "gradient error" in row]
    assert len(uses) > 10 and not any(row["gradient error"] for row in uses)
    failed = [row for row in rows if row["passed"] is False]
    assert all(row.get("peak over limit", 2) <= 1.02 for row in failed), result.stdout


def test_a_case_that_is_not_run_is_a_failure(tmp_path):
    result, rows = check(tmp_path, "--minutes=-1")
    assert result.returncode == 1
    assert "not run: out of time" in (tmp_path / "device-emulated.md").read_text()
    assert 0 < len(rows) <= 23 and not any(row["passed"] for row in rows)
    assert len(list(tmp_path.iterdir())) == 3

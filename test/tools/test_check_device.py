import json

import pytest
from support import python, ROOT

import torch


COMMAND = ROOT / "tools/check_device.py"


@pytest.mark.slow
def test_every_case_passes_on_the_cpu(tmp_path):
    result = python(
        COMMAND,
        "--device",
        "cpu",
        "--out",
        tmp_path,
        "--minutes",
        60,
        PYTHONPATH="",
        seconds=3600,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    rows = json.loads((tmp_path / "device-cpu.json").read_text())["rows"]
    assert sum(row.get("peak over limit", 2) <= 1 for row in rows) >= 9
    assert "in a reentrant checkpoint" in (tmp_path / "device-cpu.md").read_text()


def test_a_case_that_is_not_run_is_a_failure(tmp_path, counter):
    result = python(COMMAND, "--device", "cpu", "--out", tmp_path, "--minutes", -1)
    assert result.returncode == 1
    assert "not run: out of time" in (tmp_path / "device-cpu.md").read_text()


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_missing_gpu_is_named(tmp_path):
    assert "no GPU" in python(COMMAND, "--out", tmp_path).stderr
    assert not list(tmp_path.iterdir())

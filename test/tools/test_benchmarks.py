"""What the benchmarks compute, on small inputs. Nothing here judges a time."""

import json

import pytest
from benchmarks import solver_report, subjects, time_report
from benchmarks.race import Race
from benchmarks.solver_cases import MODELS
from support import needs_transformers, python, ROOT

from torch_overlay._cli.models import Shape


def test_every_way_in_a_race_has_eagers_gradients_and_its_own_peak(tmp_path):
    subject = subjects.demo(2, Shape(width=16, vocabulary=1024, batch=4))
    race = Race(subject, "aot_eager")
    default, by_hand = race.add_stock(), race.add_by_hand()
    tiled = race.add_by_hand(tiles=True)
    ours = race.add_ours(tiled)
    rows = [{"model": subject.title, **row} for row in race.run(2)]
    assert max(row["error"] for row in rows) < 1e-5
    assert ours["peak"] <= tiled["peak"] < by_hand["peak"] < default["peak"]
    assert 0 == default["recomputed"] < by_hand["recomputed"] < tiled["recomputed"]
    weights = sum(weight.nbytes for weight in subject.model.parameters())
    assert default["total"] - default["peak"] == pytest.approx(3 * weights, rel=0.01)

    run = {"rows": rows, "backend": "aot_eager", "machine": "this"}
    assert "| 0% | 1.00 (1.00 to 1.00) |" in time_report.section("small", run)
    time_report.plot([run], tmp_path / "time.png")
    assert (tmp_path / "time.png").read_bytes().startswith(b"\x89PNG")


def test_the_solver_table_keeps_overruns_and_losses_apart():
    outcomes = [(0.1, 0.5), (0.2, 0), (0.9, 0), (0, 0), (0, 1e-9), (0, 0.01)]
    rows = [
        {"suite": "s", "peer": "ours", "seconds": 1, "added_mib": 0}
        | {"overrun": overrun, "value_lost": lost}
        for overrun, lost in outcomes
    ]
    figures = "| 6 of 6 | 3 | 20.00% / 90.00% | 1 / 2 | 1.0e-09 / 1.0e-02 |"
    assert figures in solver_report.suite_table(rows, "s")


@pytest.mark.slow
@needs_transformers
def test_recording_a_model_gives_the_stored_instance(tmp_path):
    command = ROOT / "tools/record_instances.py"
    result = python(command, "--models", "vit_base", "--out", tmp_path)
    assert result.returncode == 0, result.stderr
    fresh, stored = (
        json.loads((folder / "vit_base.json").read_text())
        for folder in (tmp_path, MODELS)
    )
    assert fresh | {"torch": ""} == stored | {"torch": ""}

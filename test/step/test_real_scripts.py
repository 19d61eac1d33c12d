"""Unedited scripts, with a pretrained model that is downloaded on first use."""

import json
from pathlib import Path

import pytest
from support import needs_transformers, python


SCRIPT = Path(__file__).with_name("fine_tune.py")

pytestmark = [pytest.mark.slow, needs_transformers]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize(
    ("trainer", "needs"), [("trainer", "accelerate"), ("lora", "peft"), ("sft", "trl")]
)
def test_every_step_is_within_the_limit(tmp_path, counter, trainer, needs, backend):
    pytest.importorskip(needs)

    def train(*flags, runner=()):
        out = tmp_path / "found.json"
        result = python(*runner, SCRIPT, trainer, out, *flags, seconds=2400, **counter)
        assert result.returncode == 0, result.stderr[-3000:]
        return json.loads(out.read_text()), result.stderr

    (eager, _), (by_hand, _) = train(), train("--checkpoint")
    limit = (max(eager["peaks"]) + max(by_hand["peaks"])) // 2
    runner = "-m", "torch_overlay", "run", "--memory-limit", limit
    ours, said = train("--compile", backend, runner=runner)
    print([round(peak / limit, 3) for peak in ours["peaks"]], ours["status"])
    assert max(ours["peaks"]) <= limit < max(eager["peaks"])
    assert "torch_overlay:" not in said
    assert "planned for its share of memory_limit" in ours["status"]
    assert ours["weights"] == pytest.approx(eager["weights"], abs=1e-5)

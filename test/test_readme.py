import re

import pytest
from support import python, ROOT


@pytest.mark.slow
def test_the_trainer_example_runs(tmp_path):
    pytest.importorskip("accelerate")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    (example,) = (block for block in blocks if "Trainer" in block)
    result = python("-c", example, cwd=tmp_path)
    assert "train_loss" in result.stdout, result.stderr
    assert "planned for a peak of at most 8.00 MiB" in result.stdout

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
    assert "planned for its share of memory_limit" in result.stdout
    assert float(re.search(r"(\S+) MiB of 12.00 MiB", result.stdout)[1]) <= 12

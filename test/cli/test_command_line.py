import re

import pytest
from support import python


def test_status_says_that_this_pytorch_is_supported():
    result = python("-m", "torch_overlay", "status")
    assert result.returncode == 0
    assert "is supported" in result.stdout


@pytest.mark.slow
def test_the_demo_needs_no_compiler():
    result = python("-m", "torch_overlay", "demo", CXX="/no/compiler")
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"overlay +(\S+)% .* ms", result.stdout)[1]) <= 100
    assert "Block (blocks.0 and 11 more): compiled" in result.stdout
    assert result.stderr == ""
    for line in ("memory_limit=32MiB", "with compile"):
        peak, error = re.search(
            rf"{line} +(\S+) MiB +\S+ +(\S+)", result.stdout
        ).groups()
        assert float(peak) <= 32
        # Tiles add in another order, and Adam magnifies that. One step moves by 1e-3.
        assert float(error) <= (1e-4 if "compile" in line else 0)

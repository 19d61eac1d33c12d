import re

from support import python


def test_status_says_that_this_pytorch_is_supported():
    result = python("-m", "torch_overlay", "status")
    assert result.returncode == 0
    assert "is supported" in result.stdout


def test_the_demo_needs_no_compiler():
    result = python("-m", "torch_overlay", "demo", CXX="/no/compiler")
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"overlay +(\S+)% .* ms", result.stdout)[1]) <= 100
    limited = re.search(r"memory_limit=32MiB +(\S+) MiB +\S+ +(\S+)", result.stdout)
    assert "Block (blocks.0 and 11 more): compiled" in result.stdout
    assert float(limited[1]) <= 32
    # Tiles add in another order, and Adam magnifies that. One step moves by 1e-3.
    assert float(limited[2]) < 1e-4

import re

from support import python


def test_status_says_that_this_pytorch_is_supported():
    result = python("-m", "torch_overlay", "status")
    assert result.returncode == 0
    assert "is supported" in result.stdout


def test_the_demo_needs_no_compiler():
    result = python("-m", "torch_overlay", "demo", CXX="/no/compiler")
    assert result.returncode == 0, result.stderr
    used, error = re.search(r"overlay +(\S+)% .* ms +(\S+)", result.stdout).groups()
    assert float(used) <= 100
    assert float(error) < 1e-5

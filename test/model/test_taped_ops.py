"""PyTorch's own samples of each op, with a tape and without."""

import itertools
import warnings

import pytest

import torch
import torch_overlay
from torch.utils._pytree import tree_leaves, tree_map_only
from torch_overlay._ways.tape import Tape


pytestmark = pytest.mark.slow

SAMPLES = 1
UNSET = ("empty", "new_empty", "resize")  # their results have bytes of no meaning


def result_of(op, sample, tape=None):
    given = tree_map_only(
        torch.Tensor, torch.clone, (sample.input, sample.args, sample.kwargs)
    )
    torch.manual_seed(0)
    if tape:
        tape.start()
    try:
        found = tree_leaves(op(given[0], *given[1], **given[2]))
    finally:
        if tape:
            tape.stop()
    return [each for each in found if isinstance(each, torch.Tensor)]


@pytest.mark.parametrize("dtype, autocast", [("complex64", False), ("float32", True)])
def test_an_op_gives_the_same_on_a_tape(dtype, autocast):
    from torch.testing._internal.common_methods_invocations import op_db

    dtype, different, steps = getattr(torch, dtype), {}, 0
    warnings.simplefilter("ignore")
    torch_overlay.apply(memory_limit="1GiB")
    for op in op_db:
        if not op.supports_dtype(dtype, "cpu") or op.name.startswith(UNSET):
            continue
        for sample in itertools.islice(op.sample_inputs("cpu", dtype), 1, 1 + SAMPLES):
            with torch.autocast("cpu", enabled=autocast):
                try:
                    expected = result_of(op, sample)
                except Exception:
                    continue
                try:
                    actual = result_of(op, sample, tape := Tape())
                    torch.testing.assert_close(actual, expected, equal_nan=True)
                except Exception as error:
                    different[op.full_name] = str(error)[:80]
            steps += len(tape.steps)
    assert not different, "\n".join(map(str, different.items()))
    assert steps > 200

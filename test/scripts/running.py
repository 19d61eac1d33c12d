"""Running the scripts of this folder, on stock PyTorch or under run."""

import importlib.util
import json
import math
from pathlib import Path
from typing import NamedTuple

import pytest
from support import HELPERS_PATH, on_two_ranks, python


class Script(NamedTuple):
    command: str
    needs: str
    on_two_ranks: bool = False
    # The distance from stock's weights, over how far stock's training moved them.
    most_error: float = 0.01
    # The bytes by which stock's own peak varies between batches of one shape.
    jitter: int = 0


def records_of(script, out, flags, runner, variables):
    """Return a record of each process."""
    if not importlib.util.find_spec(script.needs):
        pytest.skip(f"needs {script.needs}")
    name, *own_flags = script.command.split()
    command = *runner, Path(__file__).with_name(name), out, *own_flags, *flags
    if script.on_two_ranks:
        return on_two_ranks(out, *command, **variables)
    result = python(*command, PYTHONPATH=HELPERS_PATH, **variables)
    assert result.returncode == 0, result.stderr[-5000:]
    return [json.loads((out / "0.json").read_text())]


def under_the_overlay(backend, limit, *flags):
    options = f"--compile={backend}", f"--memory-limit={limit}", *flags
    return "-m", "torch_overlay", "run", *options


def highest(records):
    return max(peak for record in records for peak in record["peaks"])


def assert_trains_within(limit, ours, stock, script):
    for found, expected in zip(ours, stock, strict=True):
        moved = math.dist(expected["before"], expected["after"])
        error = math.dist(found["after"], expected["after"]) / moved
        shares = [round(peak / limit, 3) for peak in found["peaks"]]
        print(f"{found['status']}\nof {limit} bytes: {shares}; error {error:.1e}")
        assert found["models"] or found["graphs"], found["status"]
        assert max(found["peaks"]) <= limit + script.jitter, shares
        assert error < script.most_error


def recomputed_a_third_of_the_way(train, script, backend):
    """Set the limit between its checkpointing and none.

    Return the FLOPs that ours recomputes over the checkpointing's, and our records.
    """
    none, own = train(script, "--no-checkpointing"), train(script, "--checkpointing")
    limit = (2 * highest(own) + highest(none)) // 3
    assert limit < highest(none)
    ours = train(script, runner=under_the_overlay(backend, limit))
    assert_trains_within(limit, ours, none, script)
    shares = [
        (found["flops"] - least["flops"]) / (most["flops"] - least["flops"])
        for found, least, most in zip(ours, none, own)
    ]
    print(f"none takes {highest(none) / limit:.2f} of the limit; recomputed {shares}")
    return max(shares), ours

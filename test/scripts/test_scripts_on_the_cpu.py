"""Unedited scripts under run, on two ranks, which the emulated GPU cannot join."""

import functools

import pytest
from running import (
    assert_trains_within,
    highest,
    recomputed_a_third_of_the_way,
    records_of,
    Script,
    under_the_overlay,
)
from support import needs_transformers

import torch


pytestmark = [pytest.mark.slow, needs_transformers]

WRAPPERS = {
    name: Script(f"with_ranks.py --wrapper {name}", "transformers", on_two_ranks=True)
    for name in ("ddp", "fsdp1", "fsdp2")
}
# Its collectives end early or late.
ZERO_3 = Script(
    "with_ranks.py --wrapper zero3", "deepspeed", on_two_ranks=True, jitter=32_896
)


@pytest.fixture(scope="module")
def train(tmp_path_factory, counter):
    variables = counter | {"DS_ACCELERATOR": "cpu"}

    @functools.cache
    def train(script, *flags, runner=()):
        if "fsdp2" in script.command and not hasattr(torch.cpu.Stream, "record_event"):
            pytest.skip("this release has no FSDP2 on the CPU")
        out = tmp_path_factory.mktemp("script")
        return records_of(script, out, flags, runner, variables)

    return train


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp1"])
def test_spare_memory_spares_the_ranks_recomputation(train, wrapper):
    assert recomputed_a_third_of_the_way(train, WRAPPERS[wrapper], "off")[0] <= 0.5


def test_zero_3_fits_at_the_peak_of_its_own_checkpointing(train):
    own = train(ZERO_3, "--checkpointing")
    runner = under_the_overlay("off", highest(own))
    ours = train(ZERO_3, "--checkpointing", runner=runner)
    assert_trains_within(highest(own), ours, own, ZERO_3)
    assert all("a checkpoint of it stays" in each["status"] for each in ours)


def test_ranks_fit_in_less_than_one_copy_of_the_logits(train):
    import tiny_llama

    script = WRAPPERS["fsdp2"]
    words = 8000
    script = script._replace(command=f"{script.command} --words {words}")
    limit = int(0.9 * tiny_llama.BATCH * tiny_llama.LONGEST * words * 4)
    ours = train(script, runner=under_the_overlay("off", limit))
    assert_trains_within(limit, ours, train(script), script)

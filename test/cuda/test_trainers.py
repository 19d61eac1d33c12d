"""Real trainers in bf16 on a GPU, unedited and under run, beside stock PyTorch."""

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


pytestmark = pytest.mark.slow

NO_ROOM = 1
# TRL's loss takes 64 KiB for each token that is no padding, which no shape shows.
TRL = Script("with_trl.py", "trl", jitter=8 * 2**16)
# Interpreting Inductor's kernels takes a minute for each run, so one script has them.
MAIN = {
    "trainer": (Script("with_trainer.py", "accelerate"), "inductor"),
    "lora": (TRL, "aot_eager"),
    "qlora": (TRL._replace(command="with_trl.py --model 4-bit"), "aot_eager"),
    "flux": (Script("with_diffusers.py --model flux", "diffusers"), "aot_eager"),
    "lightning": (Script("with_lightning.py", "lightning"), "aot_eager"),
}
OTHERS = {
    "experts": TRL._replace(command="with_trl.py --model experts"),
    "dpo": TRL._replace(command="with_preferences.py --trainer dpo"),
    "grpo": Script("with_preferences.py --trainer grpo", "trl"),
    "images": Script("with_images.py", "peft"),
    "unet": Script("with_diffusers.py --model unet", "diffusers"),
}
# A compiled kernel rounds to bf16 once, where eager does after each op.
MOST_COMPILED_ERROR = 0.1


def each_in_one_worker(names):
    return [pytest.param(n, marks=pytest.mark.xdist_group(n)) for n in names]


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    # With two GPUs, the Trainer would use DataParallel.
    variables = {"GPU_COUNT": "1", "CUDA_VISIBLE_DEVICES": "0"}

    @functools.cache
    def train(script, *flags, runner=()):
        out = tmp_path_factory.mktemp("script")
        return records_of(script, out, flags, runner, variables)

    return train


@pytest.mark.parametrize("name", each_in_one_worker(MAIN))
def test_spare_memory_spares_recomputation(train, name):
    script, _ = MAIN[name]
    flops, ours = recomputed_a_third_of_the_way(train, script, "off")
    # On a GPU, matmuls as narrow as these are among the quickest ops to run again.
    work = ours[0]["work"]
    assert flops < 1 and work["recomputed"] <= 0.75
    assert work["recomputed"] or work["offloaded"]


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", each_in_one_worker(MAIN))
def test_offloading_and_spans_go_under_its_own_checkpointing(train, name, compiles):
    script, backend = MAIN[name] if compiles else (MAIN[name][0], "off")
    stock = train(script, "--checkpointing")
    judged = script._replace(most_error=MOST_COMPILED_ERROR) if compiles else script

    def work_within(bound, limit, *flags):
        runner = under_the_overlay(backend, limit, *flags)
        (ours,) = train(script, "--checkpointing", runner=runner)
        assert_trains_within(bound, [ours], stock, judged)
        assert bool(ours["graphs"]) == compiles
        assert ours["reported"] == highest([ours])
        return ours["work"], max(ours["peaks"][3:])  # of the steps that follow plans

    work, lowest = work_within(highest(stock) - 1, NO_ROOM)
    assert work["offloaded"]
    # Spans are not used for a limit that the weights alone pass.
    _, floor = work_within(1.01 * highest(stock), NO_ROOM, "--offload=off")
    if floor > lowest:  # Flux peaks in its last backward, when no inputs are left
        limit = (lowest + 2 * floor) // 3
        work, _ = work_within(limit, limit, "--offload=off")
        assert work["reruns"] and not work["offloaded"]


@pytest.mark.parametrize("name", each_in_one_worker(OTHERS))
def test_at_the_peak_of_its_own_checkpointing(train, name):
    own = train(script := OTHERS[name], "--checkpointing")
    runner = under_the_overlay("off", highest(own))
    ours = train(script, "--checkpointing", runner=runner)
    assert_trains_within(highest(own), ours, own, script)
    assert ours[0]["work"]["recomputed"] or ours[0]["work"]["offloaded"]

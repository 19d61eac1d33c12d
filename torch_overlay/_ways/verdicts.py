"""What a tape shows of its kind: whether to replay, compile or leave it alone."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime.checksums import checksum
from .kind import Kind
from .op_facts import has_ranks
from .replaying import Replay
from .tape import Tape
from .values import seen_as, Step, Value, View


# A graph of more ops, as from a loop over tokens, takes minutes to compile.
_MOST_COMPILED_STEPS = 1000
WRITES = "it writes to an input or a buffer"
VOLATILE = "it reads memory that may change with no op, as NumPy's does"
EXCHANGES = "it exchanges tensors with other ranks"
GATHERED = "hooks gather and free its weights"


def judge(kind: Kind, tape: Tape, is_trial: bool, is_checkpointed: bool) -> None:
    """Call it as the forward ends. A trial is of whether the kind can be compiled."""
    if tape.has_collectives:
        kind.leave_alone(EXCHANGES)
    elif tape.is_blind and has_ranks():
        kind.leave_alone(
            f"it runs {tape.opaque or 'an unknown op'}, which may wait for other ranks"
        )
    if any(e.is_weight and (e.is_freed or e.was_swapped) for e in tape.inputs):
        kind.leave_alone(GATHERED)
        kind.bar_replays(GATHERED)
    kind.runs_once = tape.opaque
    if tape.is_impure:
        kind.bar_compiling(f"it runs {tape.opaque or 'an unknown op'}")
    if tape.varies:
        kind.bar_compiling(f"a second run of {tape.varies} may give other values")
    if tape.writes_to_inputs:
        kind.writes_to_inputs = True
        kind.bar_compiling(WRITES)
    if tape.finds_volatile:
        kind.bar_compiling(VOLATILE)
    # A second run would write again, or read what the script has put there since.
    if is_checkpointed and (tape.would_write_anew or tape.reads_volatile):
        kind.leave_alone(WRITES if tape.would_write_anew else VOLATILE)
    if len(tape.steps) > _MOST_COMPILED_STEPS:
        kind.bar_compiling(f"its {len(tape.steps)} ops would take minutes to compile")
    if is_trial:
        unsaved = any(not (each.is_saved or each.is_weight) for each in tape.inputs)
        kind.reads_unsaved = kind.reads_unsaved or unsaved


def checksums_of(holders: Mapping[Value, Any]) -> dict[Value, tuple[Tensor, View]]:
    """Later results of PyTorch's ops, such as attention's seed, may be left unset."""
    return {
        value: (checksum(saved.tensor), saved.view)
        for value, saved in holders.items()
        if type(value.place) is not int or value.place == 0 or _is_an_unknown_ops(value)
    }


def _is_an_unknown_ops(value: Value) -> bool:
    return value.step is not None and value.step.facts.is_unknown


class Fault(NamedTuple):
    text: str
    steps: set[Step]  # that may have caused it


def fault_of(
    replay: Replay,
    expected: Mapping[Value, tuple[Tensor, View]],
    kept: Mapping[Value, Tensor],
) -> Fault | None:
    """Run the replay, and say how it first differs from the forward, if it does."""
    wrong = []

    def compare(value: Value, made: Tensor) -> Tensor:
        if value in expected:
            before, view = expected[value]
            if not checksum(seen_as(made, view)).equal(before):
                wrong.append(value)
        return kept.get(value, made)

    try:
        replay.run(compare, _allocations_of(kept))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # another library's kernel may raise anything
        text = f"a replay raised {error!s:.200}".splitlines()[0]
        return Fault(text, replay.steps)
    if not wrong:
        return None
    steps = replay.steps_behind(wrong[0], expected)
    return Fault(f"a replay of its {wrong[0].step.facts.name} gave other values", steps)  # type: ignore[union-attr]


def _allocations_of(kept: Mapping[Value, Tensor]) -> dict[Value, Tensor]:
    """A kernel may leave part of its result unset, which then compares as equal."""
    found = {}
    for value, tensor in kept.items():
        while type(value.place) is Value:
            value = value.place
        if value.step is not None and value.step.facts.allocates:
            found[value] = tensor
    return found


def remakes(replay: Replay, value: Value, storage: Any) -> bool:
    """Say whether the replay gives the storage's bytes, which may have been moved."""
    flat = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    view = value, flat.dtype, flat.shape, flat.stride(), 0
    return not fault_of(replay, {value: (checksum(flat), view)}, {})

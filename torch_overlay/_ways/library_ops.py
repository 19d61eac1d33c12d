"""Other libraries' ops whose kernels are Python, which may keep any state.

The first call of one is examined on a tape of its own. If all that it does shows there,
its later calls are opened: the ops within are the steps, and its Python never runs
again. If it only fills its results by a native kernel, it is a step itself.
"""

import functools
from dataclasses import dataclass, field, replace
from typing import Any, TYPE_CHECKING

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .._runtime.callbacks import keys_named, WATCH_KEY
from .op_facts import (
    FOR_PYTHON,
    has_a_kernel,
    Insides,
    OpFacts,
    with_keys,
    with_the_callers_autocast,
)
from .values import Step


if TYPE_CHECKING:
    from .tape import Tape

_MOST_REMEMBERED = 256


@dataclass(eq=False)
class KnownOps:
    """What the tapes of one kind of block have shown."""

    # By the id of each op, whose own hash is slow.
    facts: dict[int, OpFacts] = field(default_factory=dict)
    unrepeatable: set[str] = field(default_factory=set)  # by a trial replay
    # What an opened op last did, by its arguments.
    courses: dict[str, str] = field(default_factory=dict)


def opened(tape: "Tape", op: Any, facts: OpFacts, args: Any, kwargs: Any) -> Any:
    """Run the op's kernel with the tape on."""
    first, kernel = len(tape.steps), _kernel_of(op, args, kwargs)
    within = replace(facts, call=kernel)
    if facts.is_foreign:
        within = with_the_callers_autocast(within, is_cached=False)
    torch._C._push_on_torch_dispatch_stack(tape)
    tape.depth += 1
    try:
        result = with_keys(_keys_within(op), within.call, *args, **kwargs)
    finally:
        tape.depth -= 1
        if tape.is_on_top:  # code that the op compiles has taken it off
            torch._C._pop_torch_dispatch_stack(None)
    if facts.is_foreign:
        _compare_courses(tape, facts.name, (args, kwargs), tape.steps[first:])
    return result


def examined(tape: "Tape", op: Any, facts: OpFacts, args: Any, kwargs: Any) -> Any:
    """Run the op, and note how its later calls are taped."""
    own = type(tape)(tape.known)
    own.is_examining, own.is_on = True, True
    own.is_checkpointed = tape.is_checkpointed
    try:
        result = opened(own, op, facts, args, kwargs)
        results = (each for each in tree_leaves(result) if isinstance(each, Tensor))
        is_hidden = any(map(own.comes_unseen, results))
    finally:
        own.stop()
    is_hidden |= own.is_blind or bool(facts.writes and not own.writes_to_inputs)
    given = (t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor))
    operands = {id(t.untyped_storage()) for t in given if torch._C._has_storage(t)}
    has_state = any(id(each.storage()) not in operands for each in own.inputs)
    has_state |= own.has_collectives or any(each.draw for each in own.steps)
    has_state |= own.has_wrappers
    has_state |= own.writes_to_inputs and not facts.writes
    # A fake kernel tells the compiler that the op may run any number of times.
    is_a_step = is_hidden and facts.has_a_fake and not has_state
    insides = Insides.HIDDEN if is_hidden else Insides.OPEN
    tape.known.facts[id(op)] = replace(facts, insides=insides, is_pure=is_a_step)
    tape.has_collectives |= own.has_collectives
    tape.is_impure |= is_hidden and not is_a_step
    tape.varies = tape.varies or own.varies
    return result


@functools.cache
def _keys_within(op: Any) -> Any:
    """Writes are reported. They move versions, unless the op has seen to that."""
    own = () if has_a_kernel(op, "ADInplaceOrView") else ("ADInplaceOrView",)
    return keys_named(WATCH_KEY, *own) | FOR_PYTHON


def _kernel_of(op: Any, args: Any, kwargs: Any) -> Any:
    if op.namespace == "aten":  # a redispatch would refuse a number for a tensor
        return functools.partial(
            op._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd
        )
    tensors = (t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor))
    is_cuda = any(each.is_cuda for each in tensors)
    key = torch._C.DispatchKey.CUDA if is_cuda else torch._C.DispatchKey.CPU
    return functools.partial(op.redispatch, torch._C.DispatchKeySet(key))


def _compare_courses(tape: "Tape", name: str, given: Any, steps: list[Step]) -> None:
    """A compiled plan would run the op itself again, so it must not vary."""
    courses = tape.known.courses
    if len(courses) > _MOST_REMEMBERED:
        courses.clear()
    key = repr((name, tree_map_only(Tensor, _outline, given)))
    course = repr([(each.facts.name, _numbers_in(each)) for each in steps])
    if courses.setdefault(key, course) != course or any(each.draw for each in steps):
        tape.varies = tape.varies or name


def _outline(tensor: Tensor) -> Any:
    return tensor.dtype, tuple(tensor.shape), tensor.stride()


def _numbers_in(step: Step) -> list[Any]:
    given = step.args[0].given.values() if step.facts.is_launch else step.args
    return [each for each in given if type(each) in (int, float)]

"""A call whose saved tensors we keep, or leave to the script's checkpoint."""

import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import nn, Tensor, UntypedStorage
from torch._C import _current_graph_task_id

from .._graphs.costs.timing import overhead_time
from .._measure.census import parts_of
from .._offload.stored import Stored
from .._runtime.callbacks import untraced
from .._runtime.engine import retains_graph
from .._schedule.needs import Sizes
from .._schedule.options import Costs, NOTHING, Timing
from .._schedule.terms import Option
from .._state import state
from .._step.calls import Call, Offer
from .._step.scheduler import GRADIENT_COPIES, Scheduler
from .call_inputs import Change, Input, is_volatile, is_weight
from .checkpoint_inputs import CheckpointInput, inputs_of
from .hook_stack import Hooks
from .kind import Kind
from .ledger import is_plain
from .saved import Saved
from .verdicts import VOLATILE


# The bytes that an unseen forward is taken to move, for each that it saves.
_MOVED_PER_SAVED = 8


class KeptCall:
    """The base of all ways. By itself, it can only hand over to a checkpoint."""

    plan: Any = None
    is_proven = minds_changes = True
    slot = -1
    block: Any = None  # a weak reference to the module
    is_trial = False  # of whether its kind can be compiled
    # The script checkpoints it, so it already must not change what the call reads.
    trusts_inputs = False
    is_lean = False  # it keeps nothing as it goes, since its checkpoint stands by
    _passed: dict[int, Any] | None = None  # then, the storages that it has saved, by id
    _passed_sizes: tuple[int, ...] = ()
    had_a_backward = is_between_blocks = is_nested = rounds_by_thread = False
    # Whether a span may run it again, and whether that reads what it saved.
    may_be_run_again = rereads_its_own = False
    stored: list[Stored] | None = None
    _readable: dict[int, Any] | None = None  # the storages that it holds or has read
    dependents: Any = ()  # its results that have been dropped
    away = noise = 0
    # In a measured pass: the bytes of those among its arguments, by storage's id.
    activations: Mapping[int, int] = MappingProxyType({})
    _kept_alive: tuple[Any, ...] = ()
    _checkpoints_inputs: list[CheckpointInput] | None = None

    def __init__(
        self,
        scheduler: Scheduler,
        kind: Kind,
        sizes: Sizes,
        checkpoint: Hooks | None = None,
    ) -> None:
        self.scheduler, self.kind, self.sizes = scheduler, kind, sizes
        self.checkpoint, self.is_handed_over = checkpoint, False
        self.dropped, self.number = 0, next(scheduler.numbers)
        self._saved: list[weakref.ref[Saved]] = []
        self._given: dict[int, Any] = {}  # the storages that it did not make, by id
        self._weights: set[int] = set()  # ids of their storages
        self._held: int | None = None
        self._largest = 0
        self.has_hooks = self._is_closed = False
        self._task = -1  # the backward that last used it

    def open(self, given: Sequence[Tensor] = ()) -> None:
        self._given = {id(s): weakref.ref(s) for each in given for s in _storages(each)}
        if self.trusts_inputs:
            with torch._C.DisableTorchFunction():
                self.kind.note_checkpointed(self.block)
        if self.checkpoint is not None and any(map(_is_volatile_constant, given)):
            self.kind.leave_alone(VOLATILE)
            self.hand_over()
        elif self.is_lean:
            self._become_lean()
        torch._C._autograd._push_saved_tensors_default_hooks(self.pack, unpack)
        self.has_hooks = True

    @property
    def is_empty(self) -> bool:
        return not self._saved

    def stop_taping(self, cause: str) -> None:
        """Nothing that follows can be recorded."""

    def remove_hooks(self) -> None:
        if self.has_hooks:
            torch._C._autograd._pop_saved_tensors_default_hooks()
            self.has_hooks = False

    def close(self) -> bool:
        """Return whether autograd still holds anything of it."""
        self.remove_hooks()
        self._is_closed, is_held = True, False
        if self._passed is not None:
            self._note_dropped(0)
        with torch._C.DisableTorchFunction():
            self._note_originals()
            for saved in self._living():
                is_held, tensor = True, saved.tensor
                # An output's node holds us, so we must not hold that node.
                if tensor is not None and not tensor.is_leaf:
                    saved.tensor = tensor.detach()
                    # Once it is detached, a weight's view cannot be told as one.
                    if self._held is None and is_weight(tensor):
                        self._weights.update(map(id, _storages(tensor)))
        return is_held

    def note_arguments(self, given: Sequence[Tensor]) -> None:
        made = (t for t in given if type(t) is Tensor and t.grad_fn is not None)
        self.activations = {id(s): s.nbytes() for t in made for s in _storages(t)}

    def pack(self, tensor: Tensor) -> Saved:
        saved = Saved()
        saved.call = self
        saved.view = saved.original = saved.traits = None
        saved.tensor, saved.version = tensor, tensor._version
        self._saved.append(weakref.ref(saved))
        if self.is_handed_over:
            if self._passed is not None:
                self._count(tensor, self._passed)
            self._pass_on(saved)
        return saved

    @property
    def held(self) -> int:
        if self._held is None:
            sizes = self._own_sizes().values()
            self._held, self._largest = sum(sizes), max(sizes, default=0)
        return self._held

    @property
    def most_held(self) -> int:
        return self.held + self.dropped + self.away

    @property
    def recomputed(self) -> float:
        return self.is_handed_over

    def timing(self) -> Timing:
        """Without a tape, it is taken to be like its kind's latest that had one."""
        if self.kind.timing is not None:
            timing, elements = self.kind.timing
            return timing.scaled(self.sizes[0] / max(elements, 1))
        time = overhead_time(
            0, _MOVED_PER_SAVED * self.most_held, self.scheduler.on_gpu
        )
        return Timing(time, 0, time, len(self._saved))

    def costs(self) -> Costs | None:
        """A call whose checkpoint stays as it is cannot choose."""
        if self.is_handed_over and self.kind.why_left_alone:
            return NOTHING
        saved = {
            id(s)
            for e in self._living()
            if e.tensor is not None
            for s in _storages(e.tensor)
        }
        keeps_all = self.checkpoint is not None and not self.is_nested
        inputs = tuple(
            n for key, n in self.activations.items() if keeps_all or key in saved
        )
        sizes = (*self._own_sizes().values(), *(self._passed_sizes))
        return Costs(
            self.most_held, sizes, inputs, self.timing(), (), bool(self.checkpoint)
        )

    def prove(self) -> None:
        """It needs no trial."""

    def follow(self, option: Option) -> None:
        self.hand_over()

    def offer(self) -> Offer | None:
        if self.checkpoint is None or self.is_handed_over or not self.held:
            return None
        return Offer(self.held, self.timing().rerun)

    def drop(self) -> None:
        self.hand_over()

    def holders(self) -> Iterator[tuple[Any, bool, Any]]:
        """Yield each holder whose tensor may leave, if it is an input, and whose."""
        # A nested checkpoint's inputs are among what the outer call saves.
        if self.checkpoint and not self.is_nested and self._checkpoints_inputs is None:
            self._checkpoints_inputs = inputs_of(self.checkpoint, self)
        inputs = [each for each in self._inputs_held() if not each.is_weight]
        given = self._given.keys() | {id(each.storage()) for each in inputs}
        with torch._C.DisableTorchFunction():
            found: list[Any] = [(each, True, each.origin) for each in inputs]
            found += [(each, True, None) for each in self._checkpoints_inputs or ()]
            found += [(each, None, None) for each in self._all_saved()]
            for holder, is_input, origin in found:
                tensor = holder.tensor
                if not _can_leave(tensor, self.scheduler.device):
                    continue
                if (key := id(tensor.untyped_storage())) not in self._weights:
                    yield holder, is_input or key in given, origin

    def needs(self, holder: Any) -> bool:
        """Say whether its own backward needs the tensor."""
        return True

    def note_away(self, size: int) -> None:
        self._held, self.away = self.held - size, self.away + size
        self.scheduler.holdings.note_change(self)

    def bring_back(self) -> None:
        self.scheduler.guard.bring_back(self.stored or ())

    def token_for(self, tensor: Tensor) -> object:
        """Return what stands for the tensor if the call made it, as it is, or None."""
        return None

    def can_remake(self, token: object, storage: UntypedStorage) -> bool:
        return False

    def remake(self, tokens: Sequence[object]) -> list[Tensor]:
        raise NotImplementedError

    def note_dependent(self, stored: Stored, is_dependent: bool = True) -> None:
        self.dependents = self.dependents or weakref.WeakSet()
        (self.dependents.add if is_dependent else self.dependents.discard)(stored)

    def keep_alive(self, maker: Call) -> None:
        if maker is not self and maker not in self._kept_alive:
            self._kept_alive += (maker,)

    def stop_remaking(self) -> None:
        """Make now what a span has dropped of its results."""
        self.scheduler.guard.bring_back(self.dependents)
        self.may_be_run_again = False

    def hand_over(self) -> None:
        """Give the checkpoint all that was saved, in the order that it expects."""
        if self.checkpoint is None or self.is_handed_over:
            return
        # The checkpoint makes again what was offloaded, so that is never fetched.
        for each in [e for e in self.stored or () if e.is_away]:
            if self.stored and each.is_only_saved_by(self):
                self.stored = [other for other in self.stored if other is not each]
                self.note_away(-each.bytes)
        self._note_dropped(self.held)
        self.is_handed_over = True
        for known in self._saved:
            if (saved := known()) is None:
                self.checkpoint.pack(torch.empty(0))
            else:
                self._pass_on(saved)

    @property
    def gives_originals(self) -> bool:
        """The script's checkpoint would not give a custom Function its own objects."""
        return self.plan is None and not self.trusts_inputs

    def readable(self) -> Collection[int]:
        weights = self.kind.storages_of(self.block) if self.trusts_inputs else ()
        return {*self._storages_by_id(), *weights}

    def may_read(self, storages: set[int]) -> bool:
        known = self._storages_by_id()
        # The id of a storage that is gone may be another's by now.
        is_held = any(known[n]() is not None for n in storages & known.keys())
        return is_held or self._has_weights_in(storages)

    def before_a_change(self, storages: set[int], change: Change) -> None:
        """See NOTE [What a backward reads]."""
        if change is not Change.RESIZE:
            self._leave_to_the_checkpoint()

    def before_a_swap(self, tensor: Tensor) -> None:
        """Stock autograd's saved operands see the other memory, and results do not."""
        if not (self._is_closed or isinstance(tensor, nn.Parameter)):
            self.kind.bar_compiling("it assigns a tensor's data")
        for each in self._checkpoints_inputs or ():
            each.before_a_swap(tensor)
        if self.checkpoint is not None and self._is_read_again(tensor):
            return self._leave_to_the_checkpoint()
        if isinstance(tensor, nn.Parameter):
            return None
        for saved in self._living():
            if saved.scripts_own() is not tensor:
                continue
            if self.gives_originals and not saved.is_a_result_of(tensor.grad_fn):
                self._follow(saved, tensor)
            elif saved.tensor is tensor:
                saved.tensor = tensor.detach()

    def begin_backward(self) -> None:
        self.kind.eager_backwards += self.plan is None
        if torch.is_grad_enabled() and self.plan is None:
            self.kind.bar_compiling("the script differentiates its backward")
        if self.block is not None and state.weights.active:
            state.weights.before_a_backward(self.block())
        self.scheduler.before_backward(self)
        self.restore()
        # The pass often peaks after its last block, and then holds no checksums.
        if not self.scheduler.holdings:
            self.scheduler.guard.comparisons.compare()
        if retains_graph() and not self.is_handed_over:
            self.stored, self._readable, self.had_a_backward = None, None, True
            self.scheduler.holdings.add(self)
        else:
            self.forget_the_forward()

    def restore(self) -> None:
        """Make again what was dropped."""
        self.bring_back()

    def tensor_for(self, saved: Saved) -> Tensor:
        """The tensor is dropped, or was written to after it was saved."""
        if saved.tensor is None and not self.is_handed_over:
            self.restore()
        if saved.tensor is not None and saved.is_current:
            return saved.tensor
        if self.checkpoint is None:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been "
                f"modified by an inplace operation: a tensor of shape "
                f"{list(saved.tensor.shape)} that {self.kind.label} saved is at "
                f"version {saved.tensor._version}; expected version {saved.version}"
            )
        self.hand_over()
        return self.checkpoint.unpack(saved.holder)

    def backward_estimate(self) -> int:
        return GRADIENT_COPIES * self._largest

    def _become_lean(self) -> None:
        self._passed = dict(self._given)
        self.hand_over()

    def _count(self, tensor: Tensor, passed: dict[int, Any]) -> None:
        """Note what the checkpoint's second run will hold."""
        for storage in () if is_weight(tensor) else _storages(tensor):
            if (known := passed.get(id(storage))) is None or known() is not storage:
                passed[id(storage)] = weakref.ref(storage)
                self._passed_sizes += (size := storage.nbytes(),)
                self.dropped, self._largest = (
                    self.dropped + size,
                    max(self._largest, size),
                )

    def _own_sizes(self) -> dict[int, int]:
        """Return the bytes of each storage that it made and holds."""
        made = (s.tensor for s in self._living() if s.tensor is not None)
        return {
            id(storage): storage.nbytes()
            for tensor in made
            if not is_weight(tensor)
            for storage in _storages(tensor)
            if id(storage) not in self._given and id(storage) not in self._weights
        }

    def forget_the_forward(self) -> None:
        """No later backward can ask for it."""

    def _follow(self, saved: Saved, tensor: Tensor) -> None:
        saved.version = saved.version if saved.original is None else saved.original[1]
        saved.tensor, saved.view = tensor, None

    def _leave_to_the_checkpoint(self) -> None:
        if self.checkpoint is not None:
            self.stop_remaking()
            self.hand_over()

    def _is_read_again(self, tensor: Tensor) -> bool:
        """Say whether the checkpoint's second run would meet this very object."""
        if not self._is_closed:
            return isinstance(tensor, nn.Parameter) or self.kind.owns(
                tensor, self.block
            )
        storage = tensor.untyped_storage()
        is_given = id(storage) in self._given or any(
            each.storage() is storage for each in self._inputs_held()
        )
        return (is_given and not is_weight(tensor)) or self.kind.owns(
            tensor, self.block
        )

    def _has_weights_in(self, storages: set[int]) -> bool:
        """A second run would read its module's weights, which no tape may have seen."""
        is_known = self.trusts_inputs and self.block is not None
        return is_known and self.kind.has_weights_in(storages, self.block)

    def _storages_by_id(self) -> dict[int, Any]:
        if self._readable is None:
            with torch._C.DisableTorchFunction():
                self._readable = {id(s): weakref.ref(s) for s in self._storages_read()}
        return self._readable

    def _storages_read(self) -> list[UntypedStorage]:
        tensors = (saved.tensor for saved in self._living())
        found = [s for t in tensors if t is not None for s in _storages(t)]
        known = *self._given.values(), *(each.storage for each in self._inputs_held())
        return found + [s for each in known if (s := each()) is not None]

    def _note_originals(self) -> None:
        if self.gives_originals:
            for saved in self._living():
                tensor = saved.tensor
                is_new = saved.original is None and tensor is not None
                if is_new and not isinstance(tensor, nn.Parameter):
                    saved.note_the_original()

    def _note_origin(self, given: Input, original: Tensor) -> None:
        if original.untyped_storage() in state.changed:
            return
        given.origin = self.scheduler.origin_of(original)
        if given.origin and (maker := given.origin.maker()).is_between_blocks:
            self.keep_alive(maker)

    def _inputs_held(self) -> Iterable[Input]:
        return ()

    def _all_saved(self) -> list[Saved]:
        return self._living()

    def _note_dropped(self, size: int) -> None:
        kind, held = self.kind, self.held
        self._held, self.dropped = held - size, self.dropped + size
        kind.most_saved = max(kind.most_saved, self._held + self.dropped)
        kind.most_dropped = max(kind.most_dropped, self.dropped)
        self.scheduler.holdings.note_change(self)

    def _living(self) -> list[Saved]:
        return [saved for known in self._saved if (saved := known()) is not None]

    def _pass_on(self, saved: Saved) -> None:
        assert self.checkpoint is not None
        # A checkpoint reads only the shape, the dtype and the device. A hook may since
        # have emptied a weight.
        tensor = saved.tensor
        if tensor is None or (saved.view and tensor.shape != saved.view[2]):
            _, dtype, shape, *_ = saved.view
            device = saved.holder if tensor is None else tensor.device
            tensor = torch.empty((), dtype=dtype, device=device).expand(shape)
        saved.holder, saved.tensor = self.checkpoint.pack(tensor), None


def unpack(saved: Saved) -> Tensor:
    call = saved.call
    if (
        (task := _current_graph_task_id()) != call._task
        and call._is_closed
        and task >= 0
    ):
        call._task = task
        untraced(call.begin_backward)()  # compiled autograd would trace it
    tensor = saved.tensor
    if tensor is None and call.is_handed_over and not torch.compiler.is_compiling():
        return call.checkpoint.unpack(saved.holder)
    if tensor is None or tensor._version != saved.version:
        return untraced(call.tensor_for)(saved)
    return tensor


def _is_volatile_constant(given: Tensor) -> bool:
    """A kernel's pointer to an activation is for reading."""
    return (
        type(given) is Tensor
        and is_plain(given)
        and is_volatile(given)
        and not given.requires_grad
    )


def _can_leave(tensor: Tensor | None, device: torch.device) -> bool:
    """Its storage, dtype and strides must say all about it."""
    if type(tensor) is not Tensor or tensor.device != device or not is_plain(tensor):
        return False
    is_flagged = tensor.is_conj() or tensor.is_neg() or tensor.is_quantized
    is_flagged |= tensor.is_inference()
    return not (is_flagged or is_weight(tensor))


def _storages(tensor: Tensor) -> list[UntypedStorage]:
    if type(tensor) is Tensor and torch._C._has_storage(tensor):
        return [tensor.untyped_storage()]
    with torch._C.DisableTorchFunction():
        return [part.untyped_storage() for part in parts_of(tensor, None)]

"""A call that runs a compiled plan. If its saved tensors are dropped, it runs again."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import fx, Tensor, UntypedStorage

from .._measure.census import bytes_of
from .._runtime.engine import node_behind, retains_graph
from .._state import state
from .._step.calls import Offer
from .._step.passes import Stage
from .._step.traced import Compiled, Plan
from .call_inputs import Change, Input, is_weight, version_of
from .generators import default_draw
from .global_settings import current_settings, under
from .graph_call import GraphCall
from .late_uses import Gates, Outputs
from .ledger import is_plain
from .op_facts import rounds_by_thread, UNORDERED_SUMS
from .rereads import changed_error, Rereads
from .saved import Saved
from .values import seen_as


# A kind goes back to eager once more than this share of its backwards ran eagerly.
_MOST_LATE_SHARE = 1 / 4
_OP_NAMES = "torch_overlay: names of ops"


class CompiledCall(GraphCall):
    minds_changes = True
    _level: int | None = None  # as its backward began
    _has_changed = False  # an input has, so its backward runs eagerly

    def call(
        self,
        compiled: Compiled,
        plan: Plan,
        traced: Callable[..., Any],
        places: Outputs,
        args: Sequence[Any],
    ) -> Sequence[Any]:
        """``traced`` is the graph that the plan was compiled from."""
        scheduler, kind, footprint = self.scheduler, self.kind, plan.footprint
        self._traced = traced
        copies_inputs = kind.reads_unsaved is not False and not self.trusts_inputs
        copies = bytes_of(filter(_may_be_written, args)) if copies_inputs else 0
        turn = self._announce(compiled, plan, copies)
        self._copies: list[Tensor] = []  # that later calls share, while they live
        given = args
        if copies_inputs:
            args = [self._private(each) for each in args]
        self._draw = (
            default_draw(scheduler.device)
            if not footprint.runs_alike_uncompiled
            else None
        )
        self._autocasts, self._settings = (
            _autocasts(scheduler.device),
            current_settings(),
        )
        # The script's tensor and its version, by the id of the storage of each copy.
        self._originals: dict[int, tuple[Input, Tensor, int]] = {}
        self._trained = [
            n for n, a in enumerate(args) if getattr(a, "requires_grad", False)
        ]
        self._inputs = {
            n: Input(a) for n, a in enumerate(args) if isinstance(a, Tensor)
        }
        if scheduler.current is not None and scheduler.current.stage > Stage.AMPLE:
            self._link(given)
        self._others = [None if isinstance(a, Tensor) else a for a in args]
        earliest = torch.autograd._get_sequence_nr()
        self.open()
        try:
            outputs = self._run(args)
            self._own_count = len(self._saved)
            gates = Gates(
                places,
                self._run_eagerly,
                self._must_run_eagerly,
                lambda: scheduler.asks_for_activations,
            )
            node = node_behind(outputs, earliest)
            outputs = gates.around(node, outputs, [args[n] for n in self._trained])
        finally:
            self.close()
        for each in self._inputs.values():
            each.let_go_of_the_graph()
        self._results = {
            id(storage := each.untyped_storage()): (
                weakref.ref(storage),
                n,
                each._version,
            )
            for n, each in enumerate(outputs)
            if type(each) is Tensor and is_plain(each)
        }
        self.may_be_run_again = not scheduler.on_gpu or _repeats(
            traced, scheduler.device
        )
        self._remade: list[weakref.ref[Saved]] | None = None
        node.register_prehook(self._note_tangents)
        self._attach(node)
        self._rereads = None
        may_reread = footprint.rereads_inputs or not footprint.is_default
        if may_reread and not self.trusts_inputs:
            self._rereads = Rereads(self, list(self._inputs.values()))
        kind.compiled_calls += 1
        scheduler.after_forward(turn, self)
        return outputs

    def offer(self) -> Offer | None:
        inputs = self._inputs.values()
        if self.held <= 0 or not inputs or any(each.was_written for each in inputs):
            return None
        # A second forward makes all of them, beside those that are fetched.
        if self.away and any(
            (s := known()) and s.tensor is None for known in self._made_by_it()
        ):
            return None
        return Offer(self.held, self.plan.footprint.forward_time(self._compiled.values))

    def drop(self) -> None:
        if self.offer() is not None:
            for known in self._made_by_it():
                if (saved := known()) is not None:
                    saved.tensor = None
            self._note_dropped(self.held)

    def holders(self) -> Iterator[tuple[Any, bool, Any]]:
        self._made_by_it()
        return super().holders()

    def token_for(self, tensor: Tensor) -> Any:
        storage = tensor.untyped_storage()
        known, place, version = self._results.get(id(storage), (None, None, None))
        return (
            place
            if known and known() is storage and version == version_of(tensor)
            else None
        )

    def can_remake(self, place: object, storage: UntypedStorage) -> bool:
        inputs = [each for each in self._inputs.values() if each.tensor is not None]
        is_lost = any(each.is_freed or not each.is_current for each in inputs)
        return not (is_lost or storage in state.changed)

    def remake(self, places: Sequence[Any]) -> list[Tensor]:
        outputs = self._run_again(lambda tensor: None)
        return [outputs[each].detach() for each in places]

    def before_a_change(self, storages: set[int], change: Change) -> None:
        present = (each for each in self._inputs.values() if each.is_present)
        read = [each for each in present if id(each.storage()) in storages]
        if self._rereads is not None and not change.is_a_write:
            self._rereads.add(read)
        # With no casts to save, eager would refuse a second backward after an update.
        is_spent = self._task >= 0 and not any(each[1] for each in self._autocasts)
        if change is Change.WRITE or (change is Change.UPDATE and not is_spent):
            self._before_inputs_change(read)

    def before_a_swap(self, tensor: Tensor) -> None:
        self._before_inputs_change(
            [e for e in self._inputs.values() if e.tensor is tensor]
        )

    @property
    def _sees_changes(self) -> bool:
        """The script's checkpoint, which it skipped, would run on the new values."""
        return self._has_changed and self.trusts_inputs

    def _before_inputs_change(self, inputs: list[Input]) -> None:
        if not inputs:
            return
        self.kind.bar_compiling("its weights or inputs change before the backward")
        if self.trusts_inputs:
            self.stop_remaking()
        else:
            for each in inputs:
                self._keep_as_it_is(each)
        self._has_changed = True

    def begin_backward(self) -> None:
        if self._rereads is not None:
            self._rereads.check(None, self.kind, self.block)
        super().begin_backward()
        self._level = self.scheduler.watch.level()

    def restore(self) -> None:
        """The script may also have written to an output that the plan saved."""
        if self.stored:
            self.bring_back()
        own = self._own()
        if self._has_changed or not any(
            s and (s.tensor is None or s.tensor._version != s.version) for s in own
        ):
            return
        made: list[Tensor] = []
        self._run_again(lambda tensor: made.append(tensor.detach()))
        for saved, tensor in zip(own, made, strict=True):
            if saved is not None:
                saved.tensor, saved.version = tensor, tensor._version
        self._note_dropped(-self.dropped)

    def tensor_for(self, saved: Saved) -> Tensor:
        self.restore()
        if saved.tensor._version != saved.version and not self._sees_changes:
            raise changed_error(self.kind, self.block, saved.tensor, saved.tensor.shape)
        return saved.tensor

    def _run(self, args: Sequence[Any]) -> Sequence[Any]:
        level = self.scheduler.watch.level()
        outputs = self.plan.function(*args)
        if level is not None:
            made = self.plan.footprint.held(self._compiled.values) + bytes_of(outputs)
            self.scheduler.watch.note_growth(level, made)
        return outputs

    def _run_again(self, on_saved: Callable[[Tensor], None]) -> Sequence[Any]:
        args = self._args()
        for place in self._trained:
            args[place] = args[place].detach().requires_grad_()
        collect = torch.autograd.graph.saved_tensors_hooks(on_saved, _unused)
        with torch.enable_grad(), self._as_in_the_forward(), collect:
            return self._run(args)

    def _link(self, given: Sequence[Any]) -> None:
        """A private copy is made again as its original is, if their layouts agree."""
        for place, each in self._inputs.items():
            if each.is_weight or type(original := given[place]) is not Tensor:
                continue
            storages = original.untyped_storage(), each.tensor.untyped_storage()
            is_alike = original.storage_offset() == each.tensor.storage_offset()
            is_alike &= storages[0].nbytes() == storages[1].nbytes()
            if is_alike:
                self._note_origin(each, original)

    def _made_by_it(self) -> list[weakref.ref[Saved]]:
        """Return what it saved apart from inputs. Ask before any of those leaves."""
        if self._remade is None:
            given = {id(e.tensor.untyped_storage()) for e in self._inputs.values()}
            own = (saved for saved in self._own() if saved and saved.tensor is not None)
            made = (s for s in own if id(s.tensor.untyped_storage()) not in given)
            self._remade = list(map(weakref.ref, made))
        return self._remade

    def _inputs_held(self) -> Iterable[Input]:
        return self._inputs.values()

    def forget_the_forward(self) -> None:
        self.stop_remaking()

    def _after_backward(self, *_: Any) -> None:
        if self._level is not None and self._inputs:
            gradients = sum(self._inputs[place].bytes for place in self._trained)
            self.scheduler.watch.note_growth(self._level, gradients)
        if not retains_graph():
            self._inputs, self._copies, self._rereads = {}, [], None
        super()._after_backward()

    def _own(self) -> list[Any]:
        return [known() for known in self._saved[: self._own_count]]

    def _private(self, given: Any) -> Any:
        """Eager leaves the script free to write to an input that a plan reads again."""
        if not (_may_be_written(given) and Input(given).is_small(self.sizes[0])):
            return given
        if given.requires_grad:
            copy = given.clone()
            return copy if copy.stride() == given.stride() else given
        return self._copier_for(given)[1](given)

    def _keep_as_it_is(self, weight: Input) -> None:
        original = weight.tensor.detach()
        own, copy_of = self._copier_for(weight.tensor)
        facts = own, original, version_of(original)
        self._originals[id(own.tensor.untyped_storage())] = facts
        for saved in self._living():
            if saved.tensor is not None and _lies_in(saved.tensor, weight):
                saved.tensor = copy_of(saved.tensor)
                saved.version = saved.tensor._version
        weight.come_back(copy_of(weight.tensor))
        weight.is_copy = True

    def _copier_for(self, given: Tensor) -> tuple[Input, Callable[[Tensor], Tensor]]:
        """Copy it. Return also what gives any view of it the copy's memory."""
        own = Input(given)
        own.keep_a_copy(None if own.is_volatile else self.scheduler.copies)
        self._copies.append(own.tensor)

        def copy_of(view: Tensor) -> Tensor:
            layout = view.dtype, view.shape, view.stride(), view.storage_offset()
            return seen_as(own.tensor, (own, *layout), own.shift)

        return own, copy_of

    def _args(self) -> list[Any]:
        if any(each.tensor is None for each in self._inputs.values()):
            self.bring_back()
        args = list(self._others)
        for place, each in self._inputs.items():
            if version_of(each.tensor) != each.version and not self._sees_changes:
                raise changed_error(
                    self.kind, self.block, each.tensor, each.tensor.shape
                )
            args[place] = each.tensor
        return args

    def _as_in_the_forward(self) -> ExitStack:
        stack = ExitStack()
        stack.enter_context(under(self._settings))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(self._draw.rewound() if self._draw else nullcontext())
        for device_type, is_on, dtype in self._autocasts:
            stack.enter_context(torch.autocast(device_type, dtype, is_on, False))
        return stack

    def _run_eagerly(self, trained: Sequence[Tensor]) -> Sequence[Any]:
        kind, args = self.kind, self._args()
        kind.late_uses += 1
        if kind.late_uses > _MOST_LATE_SHARE * kind.compiled_calls:
            kind.bar_compiling(
                "the script often needs more of its backward than a compiled one has"
            )
        for place, each in zip(self._trained, trained):
            args[place] = each
        hooks = torch.autograd.graph.saved_tensors_hooks(self._as_it_is_now, _itself)
        with self._as_in_the_forward(), hooks if self._originals else nullcontext():
            return self._traced(*args)

    def _must_run_eagerly(self) -> bool:
        """Autocast acts on an eager backward, and a compiled one has its own dtypes."""
        now = _autocasts(self.scheduler.device)
        is_cast_anew = any(e[1] and e not in self._autocasts for e in now)
        return self._has_changed or is_cast_anew

    def _as_it_is_now(self, saved: Tensor) -> Tensor:
        """What eager autograd saved of an input would have changed with it."""
        found = is_plain(saved) and self._originals.get(id(saved.untyped_storage()))
        if not found or version_of(found[1]) != found[2]:
            return saved.detach()
        view = None, saved.dtype, saved.shape, saved.stride(), saved.storage_offset()
        return seen_as(found[1], view, -found[0].shift)


def _may_be_written(given: Any) -> bool:
    return isinstance(given, Tensor) and not is_weight(given) and is_plain(given)


def _lies_in(view: Tensor, weight: Input) -> bool:
    """Several weights may share one flat storage."""
    is_shared = view.untyped_storage() is weight.storage()
    start = view.storage_offset() * view.itemsize - weight.start
    return is_shared and 0 <= start < weight.bytes


def _repeats(traced: Any, device: torch.device) -> bool:
    """Say whether a second run on a GPU would give the same bits."""
    if (names := traced.meta.get(_OP_NAMES)) is None:
        graphs = (m.graph for m in traced.modules() if isinstance(m, fx.GraphModule))
        calls = (n for g in graphs for n in g.nodes if n.op.startswith("call_"))
        full = (getattr(each.target, "__name__", str(each.target)) for each in calls)
        names = traced.meta[_OP_NAMES] = {n.partition(".")[0].rstrip("_") for n in full}
    return names.isdisjoint(UNORDERED_SUMS) and not rounds_by_thread(device, names)


def _autocasts(device: torch.device) -> list[tuple[str, bool, torch.dtype]]:
    return [
        (each, torch.is_autocast_enabled(each), torch.get_autocast_dtype(each))
        for each in {device.type, "cpu"}
    ]


def _itself(packed: Tensor) -> Tensor:
    return packed


def _unused(packed: None) -> Tensor:
    raise AssertionError("a rerun has no backward")

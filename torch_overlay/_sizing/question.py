"""Searching each way to train for its largest batch and its longest sequence."""

import contextlib
import dataclasses
import functools
import inspect
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn, Tensor

from .._graphs.policy.setting import cost_model
from .._measure.allowance import SLACK, UNUSABLE_GRAIN
from .._measure.capacity import automatic_limit, HOST_RESERVE
from .._measure.segments import EXPANDABLE
from .._offload.tiers import HOST_SHARE
from .._options import parse_bytes
from .._patching import switch
from .._report.text import format_bytes, typed_size
from .._state import Observer
from .answer import WayToTrain, WhatFits
from .estimate import Estimator, Sizes, Way
from .explain.tracing import modules_used_by, Traced
from .largest import largest, next_size
from .on_the_host import OnTheHost
from .outline import Outliner, replaced, Step
from .planned_block import PlannedBlocks
from .quantized import is_packed, packed_forward
from .resting import Resting, resting_of


_MOST_RETRACES = 3
_POINTS_IN_A_CURVE = 10
# CUDA's allocator holds about this much in pages that are partly in use. A small limit
# is taken to lose no more than the share.
_WASTE, _MOST_WASTED = 128 * 2**20, 0.025
_H100_FLOPS = 680e12  # in a second, of a large matmul in half precision


@dataclasses.dataclass
class Question:
    model: nn.Module
    size: int
    optimizer: Any
    given: Sizes
    loss: Step | None
    accumulate: int
    ranks: int
    traced: Traced
    host: int | None

    def __post_init__(self) -> None:
        loss = self.loss or _language_loss(self.model)
        self._models = list(dict.fromkeys([self.model, *modules_used_by(loss, ())]))
        self._on_gpu = self.traced.device == "cuda"
        # The search is for the limit that is printed.
        typed = typed_size(automatic_limit(self.size, self.size))
        self._limit = parse_bytes(typed, "size")
        self._room = self._limit - _set_aside(self._limit) * self._on_gpu
        resting = resting_of(self._models, self.optimizer, self.ranks, self._on_gpu)
        costs = dataclasses.replace(cost_model(), cpu_stands_for_gpu=self._on_gpu)
        adds_in_place = self.accumulate > 1 and self.ranks == 1
        step = functools.partial(_under_autocast, loss, self.traced.autocast)
        self._estimator = Estimator(
            Outliner(self._models, step, costs, adds_in_place),
            PlannedBlocks(self.traced, self._room, sum(resting[:3])),
            resting,
            dataclasses.replace(costs, inductor=self.traced.backend == "inductor"),
            *(self._room, self.accumulate, self.ranks),
            int(HOST_SHARE * (self.host or 0)) // self.ranks,
        )
        self._others: dict[Way, Estimator] = {}
        if self.traced.backend != "aot_eager":
            traced = self.traced._replace(backend="aot_eager")
            self._others[Way.TILES] = dataclasses.replace(
                self._estimator,
                planned=PlannedBlocks(traced, self._room, sum(resting[:3])),
                costs=dataclasses.replace(costs, inductor=False),
            )
        self._on_the_host = None
        if self.host and self._on_gpu and self.ranks == 1:
            spare = int(self.host * (1 - HOST_RESERVE))
            self._on_the_host = OnTheHost(self._estimator, self._models, spare)
            self._others[Way.ON_THE_HOST] = self._on_the_host.estimator
        self._refusals: dict[Sizes, str] = {}

    def answer(self) -> WhatFits:
        # Under a size, CUDA's allocator keeps its segments, whose waste is not counted.
        texts = "auto" if self._on_gpu else typed_size(self._limit), self._heading()
        if not self._ways():
            why = (self._shortfall(),)
            return WhatFits(self._limit, *self.given, {}, *texts, why, dict)
        with self._in_training():
            self._estimator.outliner.outline(*self.given)  # raises the model's errors
            batches, lengths = self._search("batch"), self._search("length")
            ways = {
                way.value: WayToTrain(
                    self._for(way).peak(way, self.given),
                    *(batches[way].batch, self._slowdown(way, batches[way])),
                    *(lengths[way].length, self._slowdown(way, lengths[way])),
                    self._seconds(way, lengths[way]),
                )
                for way in batches
            }
            notes = tuple(self._notes(batches, lengths))
        curves = functools.partial(self._curves, batches)
        return WhatFits(self._limit, *self.given, ways, *texts, notes, curves)

    @contextlib.contextmanager
    def _in_training(self) -> Iterator[None]:
        """The model's own checkpointing is one of the ways, so it is switched off."""
        with contextlib.ExitStack() as stack:
            observer = Observer(cpu_stands_for_gpu=self._on_gpu)
            stack.enter_context(switch.observing(observer))
            was_in_training = self.model.training
            for module in self.model.modules():
                if not was_in_training:
                    stack.enter_context(replaced(module, "training", True))
                if is_packed(module):
                    forward = functools.partial(packed_forward, module)
                    stack.enter_context(replaced(module, "forward", forward))
                if vars(module).get("gradient_checkpointing") is True:
                    stack.enter_context(
                        replaced(module, "gradient_checkpointing", False)
                    )
            yield

    def _for(self, way: Way) -> Estimator:
        return self._others.get(way, self._estimator)

    def _time(self, way: Way, sizes: Sizes) -> float:
        own = self._on_the_host if way is Way.ON_THE_HOST else None
        return own.time(sizes) if own else self._for(way).time(way, sizes)

    def _ways(self) -> list[Way]:
        """Return those for which the model itself fits."""
        absent = {Way.OFFLOADING: self.host, Way.ON_THE_HOST: self._on_the_host}
        ways = (each for each in Way if absent.get(each, True))
        return [each for each in ways if self._for(each).resting.least <= self._limit]

    def _shortfall(self) -> str:
        text = _shortfall(self._estimator.resting, self._limit, self.size)
        if self._on_the_host is None:
            return text + " With --host, it may rest there." * (
                self._on_gpu and self.ranks == 1
            )
        need = self._on_the_host.estimator.resting.least - self._limit
        return (
            f"{text} With all that the host can spare, it is {format_bytes(need)} over."
        )

    def _search(self, axis: str) -> dict[Way, Sizes]:
        start = getattr(self.given, axis)
        has_a_head = self._estimator.outliner.outline(*self.given).logits.heads
        ways = [w for w in self._ways() if has_a_head or w is not Way.TILED_LOSS]
        found = dict.fromkeys(ways, self.given)
        for way in ways if start else ():
            print(
                f"fit: the largest {axis} for {way.value}", file=sys.stderr, flush=True
            )
            estimator = self._for(way)
            peak = functools.partial(estimator.pass_peak, way)
            # Each way starts from the last one's answer, which is where ours is traced.
            for _ in range(1 + _MOST_RETRACES):
                size = self._largest(peak, axis, start)
                start = size or 1
                found[way] = self.given._replace(**{axis: size})
                if not (
                    way.is_compiled and size and estimator.retrace(way, found[way])
                ):
                    break
            first = functools.partial(estimator.first_peak, way)
            if way.is_compiled and size and first(found[way]) > self._room:
                size = self._largest(first, axis, size)
                found[way] = self.given._replace(**{axis: size})
        return found

    def _largest(self, peak: Callable[[Sizes], int], axis: str, start: int) -> int:
        def at(size: int) -> float:
            sizes = self.given._replace(**{axis: size})
            if sizes not in self._refusals:
                try:
                    self._estimator.outliner.outline(*sizes)
                except (RuntimeError, IndexError, ValueError) as error:
                    self._refusals[sizes] = str(error).partition("\n")[0]
                except AssertionError as error:
                    self._refusals[sizes] = str(error) or "an assertion fails"
            return math.inf if sizes in self._refusals else peak(sizes)

        return largest(at, self._room, [start, getattr(self.given, axis)])

    def _slowdown(self, way: Way, sizes: Sizes) -> float | None:
        """The baseline has the same sizes, on a card that is large enough for them."""
        if 0 in sizes:
            return None
        return self._time(way, sizes) / self._estimator.time(Way.PLAIN, sizes)

    def _seconds(self, way: Way, sizes: Sizes) -> float | None:
        if not (self._on_gpu and sizes.length):
            return None
        tokens = self.accumulate * sizes.batch * sizes.length
        return self._time(way, sizes) * tokens / _H100_FLOPS

    def _curves(self, batches: dict[Way, Sizes]) -> dict[str, list[tuple[int, Any]]]:
        curves = {}
        with self._in_training():
            most = max(each.batch for each in batches.values())
            powers = (n / _POINTS_IN_A_CURVE for n in range(_POINTS_IN_A_CURVE))
            tried = {round(most**power) for power in powers}
            for way, (top, length) in batches.items():
                own = sorted(n for n in {*tried, top} if 0 < n <= top)
                times = (self._slowdown(way, Sizes(n, length)) for n in own)
                curves[way.value] = list(zip(own, times))
        return curves

    def _heading(self) -> str:
        weights, trained, state, _ = self._estimator.resting
        traced = self.traced
        settings = [f"{traced.device} under {traced.backend}"]
        if traced.autocast:
            settings.append(f"autocast to {str(traced.autocast)[6:]}")
        if self.accumulate > 1:
            settings.append(f"{self.accumulate} batches to a step")
        if self.ranks > 1:
            settings.append(f"one of {self.ranks} ranks that shard")
        return (
            f"Estimated for {', '.join(settings)}. Tensors may take "
            f"{format_bytes(self._limit)} of {format_bytes(self.size)}.\nWeights take "
            f"{format_bytes(weights)}, gradients {format_bytes(trained)} and the "
            f"optimizer's state {format_bytes(state)}."
        )

    def _notes(
        self, batches: dict[Way, Sizes], lengths: dict[Way, Sizes]
    ) -> Iterator[str]:
        estimator, ours = (
            self._estimator,
            batches.get(Way.COMPILE, Sizes(0, self.given.length)),
        )
        if all(0 in each for each in batches.values()):
            need = min(self._for(w).peak(w, ours._replace(batch=1)) for w in batches)
            over = format_bytes(need - self._room)
            yield f"Even a batch of 1 is over the limit by {over}."
        else:
            yield "Times are over no recomputation at the same size, with ample memory."
        if self._on_gpu and Way.PLAIN in batches:
            yield f"The stock rows need PYTORCH_CUDA_ALLOC_CONF={EXPANDABLE}."
        yield from self._what_rests(batches, lengths)
        if ours.batch:
            start = batches[Way.PLAIN].batch or 1
            if batch := self._largest(estimator.unrecomputed_peak, "batch", start):
                time = self._slowdown(Way.COMPILE, ours._replace(batch=batch))
                yield (
                    f"compile=True recomputes nothing up to a batch of {batch:,}, "
                    f"whose time is {time:.2f}."
                )
        for column in (lengths if self.given.length else batches,) if self.host else ():
            if 0 not in (sizes := column.get(Way.OFFLOADING, Sizes(0, 0))):
                used = format_bytes(estimator.offloaded(sizes))
                host = format_bytes(self.host or 0)
                shape = _shape(sizes)
                yield f"At {shape}, offloading uses {used} of the host's {host}."
        for name, cause in estimator.planned.failures.items():
            yield f"compile=True leaves {name} eager, since {cause}."
        if read_by := estimator.outliner.outline(*self.given).logits.read_by:
            yield f"The loss is not tiled, since {read_by} needs all of the logits."
        yield from self._ends_of_searches(batches, "batch")
        yield from self._ends_of_searches(lengths, "length")

    def _what_rests(self, *columns: dict[Way, Sizes]) -> Iterator[str]:
        if self._on_the_host is None or Way.ON_THE_HOST not in columns[0]:
            return
        fitting = [each[Way.ON_THE_HOST] for each in columns]
        shown = [self.given] if fitting[0].batch >= self.given.batch else []
        for sizes in dict.fromkeys([*shown, fitting[bool(self.given.length)]]):
            if 0 not in sizes and (use := self._on_the_host.use(sizes)):
                yield f"At {_shape(sizes)}, {use}."

    def _ends_of_searches(self, column: dict[Way, Sizes], axis: str) -> Iterator[str]:
        for size in sorted({getattr(each, axis) or 0 for each in column.values()}):
            above = self.given._replace(**{axis: next_size(size)})
            if cause := self._refusals.get(above):
                yield f"The search ends at a {axis} of {size:,}. Above it: {cause:.200}"


def _set_aside(limit: int) -> int:
    """Return what a GPU's schedules leave unused of the limit."""
    waste = min(_WASTE, _MOST_WASTED * limit)
    return int(waste + (UNUSABLE_GRAIN + SLACK) * limit)


def _shape(sizes: Sizes) -> str:
    return " x ".join(f"{n:,}" for n in sizes if n)


def _under_autocast(loss: Step, dtype: torch.dtype | None, *sizes: Any) -> Tensor:
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        return loss(*sizes)


def _language_loss(model: nn.Module) -> Step:
    parameters = inspect.signature(model.forward).parameters
    if not {"input_ids", "labels"} <= parameters.keys():
        raise ValueError(
            f"{type(model).__name__} takes no input_ids and labels, so pass loss=, a "
            "function from a batch size and a length to the loss"
        )
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    # As the Trainer does.
    options = {"use_cache": False} if takes_any or "use_cache" in parameters else {}

    def loss(batch: int, length: int) -> Tensor:
        tokens = torch.ones(batch, length, dtype=torch.long)
        return model(input_ids=tokens, labels=tokens, **options).loss

    return loss


def _shortfall(resting: Resting, limit: int, size: int) -> str:
    if resting.weights > limit:
        over = f"{format_bytes(resting.weights - limit)} over that limit"
        if resting.weights > size:
            over += f", and {format_bytes(resting.weights - size)} over the device"
        return (
            f"The weights alone do not fit: they are {over}. Shard them over more "
            "ranks, or use a narrower type."
        )
    return (
        "No batch fits: with its gradients and the optimizer's update, the model is "
        f"{format_bytes(resting.least - limit)} over that limit. Train fewer weights, "
        "as LoRA does, or shard them over more ranks."
    )

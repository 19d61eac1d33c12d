"""The cases of ``check_device.py``. Each yields rows, and a row says if it passed."""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import torch_overlay
from benchmarks import loops, step_report
from torch import Tensor
from torch._dynamo.utils import counters
from torch._functorch import config
from torch.utils.checkpoint import checkpoint
from torch_overlay._cli import models
from torch_overlay._cli.probe import observe


Row = dict[str, Any]

_MOST_DRAW_ERROR = 1e-2  # a mask that is drawn again gives about 0.2
_MOST_GRADIENT_ERROR = 5e-2  # of bf16 under Inductor, against eager
_MOST_OVER = 1.01
_TIMED_ROUNDS = 9
_LOOP_LAYERS = 4
_MOST_WEIGHT_ERROR, _MOST_MISREPORTED = 1e-4, 0.02


class Setup(NamedTuple):
    device: str
    cuda_graphs: bool
    layers: int
    shape: models.Shape
    dtype: torch.dtype

    def compile(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Compile afresh, and leave earlier compiles of the same function usable."""

        def alone(*inputs: Any) -> Tensor:
            return function(*inputs)

        alone.__code__ = alone.__code__.replace()
        mode = "reduce-overhead" if self.cuda_graphs else None
        return torch.compile(alone, mode=mode, fullgraph=True, dynamic=False)


def _noisy_block(x: Tensor, keys: Tensor, weight: Tensor) -> Tensor:
    """Linear in ``x``, with both of the kinds of dropout that models use."""
    for _ in range(2):
        mixed = F.scaled_dot_product_attention(keys, keys, x @ weight, dropout_p=0.3)
        x = F.dropout(mixed, 0.3)
    return x @ weight


def draws(setup: Setup) -> Iterator[Row]:
    """By Euler's identity, x . grad equals the loss only if both saw the same draws."""
    devices = [setup.device]
    if setup.device == "cuda" and torch.cuda.device_count() > 1:
        devices.append("cuda:1")
    for device in devices:
        with (
            torch_overlay.applied(planner="peak"),
            config.patch(activation_memory_budget=0),
        ):
            yield from _draws_on(device, setup.compile(_noisy_block))


def _draws_on(device: str, block: Callable[..., Tensor]) -> Iterator[Row]:
    x, keys = (torch.randn(2, 2, 128, 32, device=device) for _ in range(2))
    weight = (torch.randn(32, 32, device=device) / 6).requires_grad_()
    x.requires_grad_()

    def step(call: Callable[..., Tensor]) -> tuple[float, float]:
        torch.compiler.cudagraph_mark_step_begin()
        torch.manual_seed(1)
        x.grad = weight.grad = None
        loss = call(x, keys, weight).abs().sum()
        loss.backward()
        assert x.grad is not None
        return loss.item(), abs(((x * x.grad).sum() / loss).item() - 1)

    calls = {
        "alone": block,
        "in a checkpoint": lambda *a: checkpoint(block, *a, use_reentrant=False),
        "in a reentrant checkpoint": lambda *a: checkpoint(
            block, *a, use_reentrant=True
        ),
    }
    for name, call in calls.items():
        # CUDA graphs warm up, then record, then replay.
        losses, errors = zip(*(step(call) for _ in range(4)))
        repeats = max(losses) - min(losses) <= 1e-4 * max(losses)
        yield {
            "case": f"dropout on {device}, {name}",
            "passed": max(errors) < _MOST_DRAW_ERROR and repeats,
            "gradient error": float(f"{max(errors):.1e}"),
            "manual_seed repeats it": repeats,
        }


class _Variant:
    """One way to run the model, compiled, with its peak and its gradients measured."""

    def __init__(
        self,
        setup: Setup,
        model: Any,
        batch: Any,
        by_hand: bool = False,
        **options: Any,
    ) -> None:
        self._model, self._batch, self._by_hand = model, batch, by_hand
        self._on_cuda, self._loss = setup.device == "cuda", setup.compile(model)
        skips = counters["inductor"]["cudagraph_skips"]
        with torch_overlay.applied(**options) if options else contextlib.nullcontext():
            self.step()
            records = torch_overlay.status().graphs
        self.predicted = records[-1].predicted_peak if records else None
        model.zero_grad()
        # CUDA graphs record this step. A replay would allocate nothing.
        self.peak, _ = observe(self.step, self._on_cuda)
        self.gradients = _gradients(model)
        self.skipped_cuda_graphs = counters["inductor"]["cudagraph_skips"] > skips

    def step(self) -> None:
        torch.compiler.cudagraph_mark_step_begin()
        self._model.checkpoint_each_layer = self._by_hand
        self._loss(*self._batch).backward()
        if self._on_cuda:
            torch.cuda.synchronize()

    def seconds(self) -> float:
        start = time.perf_counter()
        self.step()
        elapsed = time.perf_counter() - start
        self._model.zero_grad()
        return elapsed


def _gradients(model: Any) -> Tensor:
    taken = torch.cat([w.grad.flatten().float().cpu() for w in model.parameters()])
    model.zero_grad()
    return taken


def peaks_and_times(setup: Setup) -> Iterator[Row]:
    """The overlay gets the peak of checkpointing by hand as its limit."""
    model, batch = models.build("llama", setup.layers, setup.shape)
    model.to(setup.device, setup.dtype)
    batch = tuple(tensor.to(setup.device) for tensor in batch)
    model(*batch).backward()
    expected = _gradients(model)

    default = _Variant(setup, model, batch)
    by_hand = _Variant(setup, model, batch, by_hand=True)
    ours = _Variant(setup, model, batch, peak_limit=by_hand.peak)
    variants = {"PyTorch's default": default, "by hand": by_hand, "peak_limit": ours}
    rounds = [[v.seconds() for v in variants.values()] for _ in range(_TIMED_ROUNDS)]
    for (name, variant), seconds in zip(variants.items(), zip(*rounds)):
        ratios = [own / each[0] for own, each in zip(seconds, rounds)]
        error = ((variant.gradients - expected).norm() / expected.norm()).item()
        low, middle, high = statistics.quantiles(ratios)
        row: Row = {
            "case": f"step, {name}",
            "passed": error < _MOST_GRADIENT_ERROR,
            "gradient error": float(f"{error:.1e}"),
            "peak, MiB": round(variant.peak / 2**20, 1),
            "time over the default's": f"{middle:.2f} ({low:.2f} to {high:.2f})",
        }
        if setup.cuda_graphs:
            row["left CUDA graphs"] = variant.skipped_cuda_graphs
        if variant is ours:
            predicted = ours.predicted or 0
            row["predicted over measured"] = round(predicted / ours.peak, 3)
            row["peak over limit"] = round(ours.peak / by_hand.peak, 3)
            row["passed"] &= ours.peak <= _MOST_OVER * min(predicted, by_hand.peak)
        yield row


def _check_loop(loop: loops.Loop, setup: Setup) -> Iterator[Row]:
    """The limit is a third of the way from checkpointing every layer to none."""
    if setup.cuda_graphs:
        return  # they keep their first plans, which peaks_and_times covers
    # The loops hold fp32 weights and AdamW's state, and must compile quickly.
    shape = setup.shape._replace(vocabulary=setup.shape.width)
    make_task = functools.partial(loops.Task, _LOOP_LAYERS, shape, setup.device)
    row = step_report.trial_row(loop, make_task, "inductor")
    passed = row["highest"] <= 1 and row["error"] < _MOST_WEIGHT_ERROR
    yield {
        "case": f"memory_limit, {loop.__name__}",
        "passed": passed and abs(row["reported"] - 1) < _MOST_MISREPORTED,
        "peak over limit": round(row["highest"], 3),
        "reported over counted": round(row["reported"], 3),
        "recomputed, of by hand's": f"{row['recomputed']:.0%}",
        "weight error": float(f"{row['error']:.1e}"),
    }


def loop_case(loop: loops.Loop) -> Callable[[Setup], Iterator[Row]]:
    return functools.wraps(loop)(functools.partial(_check_loop, loop))  # type: ignore[return-value]


# The quickest loops to compile come first.
_LOOPS = sorted(loops.LOOPS, key=lambda loop: loop not in (loops.blocks, loops.breaks))
CASES = [draws, peaks_and_times, *map(loop_case, _LOOPS)]

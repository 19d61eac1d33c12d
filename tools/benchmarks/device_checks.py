"""The device checks of scripts that compile. Each row says if it passed."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import torch_overlay
from benchmarks import loops, step_report, subjects, worker
from benchmarks.race import Race, spread_of
from torch import Tensor
from torch._functorch import config
from torch.utils.checkpoint import checkpoint
from torch_overlay._cli import models


Row = dict[str, Any]

_SHAPE = models.Shape(width=1024, heads=16, vocabulary=32_000, batch=8, tokens=2048)
_EMULATED_SHAPE = models.Shape(vocabulary=512, batch=4)

_MOST_DRAW_ERROR = 1e-2  # a mask that is drawn again gives about 0.2
_MOST_GRADIENT_ERROR = 5e-2  # of bf16 under Inductor, against eager
_MOST_OVER = 1.01
_MOST_OVER_EAGER = 1.075  # 15% of what lies above the weights, which are half
_TIMED_ROUNDS = 9
_STOCK_BUDGET = 0.5
_WORDS_PER_WIDTH = 63  # as in Llama 3.2 1B
_LOOP_LAYERS = 4
_MOST_WEIGHT_ERROR, _MOST_MISREPORTED = 1e-4, 0.02


class Setup(NamedTuple):
    cuda_graphs: bool
    layers: int
    shape: models.Shape

    @property
    def mode(self) -> str | None:
        return "reduce-overhead" if self.cuda_graphs else None


Check = Callable[[Setup], Iterator[Row]]


def setup_for(is_emulated: bool, cuda_graphs: bool) -> Setup:
    """The emulator computes on the CPU, so its models are small."""
    return Setup(cuda_graphs, *((2, _EMULATED_SHAPE) if is_emulated else (4, _SHAPE)))


def _noisy_block(x: Tensor, keys: Tensor, weight: Tensor) -> Tensor:
    """Linear in ``x``, with both of the kinds of dropout that models use."""
    for _ in range(2):
        mixed = F.scaled_dot_product_attention(keys, keys, x @ weight, dropout_p=0.3)
        x = F.dropout(mixed, 0.3)
    return x @ weight


def draws(setup: Setup) -> Iterator[Row]:
    """By Euler's identity, x . grad equals the loss only if both saw the same draws."""
    for device in ["cuda", "cuda:1"][: torch.cuda.device_count()]:
        with (
            torch_overlay.applied(planner="peak"),
            config.patch(activation_memory_budget=0),
        ):
            torch.compiler.reset()
            block = torch.compile(_noisy_block, mode=setup.mode, fullgraph=True)
            yield from _draws_on(device, block)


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


def peaks_and_times(setup: Setup) -> Iterator[Row]:
    """The overlay gets the peak of checkpointing by hand as its limit."""
    race = _race(setup, setup.shape)
    race.add_ours(race.add_by_hand())
    yield from _judged(race, "step")


def stock_budget(setup: Setup) -> Iterator[Row]:
    race = _race(setup, setup.shape)
    race.add_ours(race.add_stock(_STOCK_BUDGET))
    yield from _judged(race, "budget")


def tiling(setup: Setup) -> Iterator[Row]:
    """With a real vocabulary, the lowest plan must be tiled."""
    shape = setup.shape._replace(vocabulary=_WORDS_PER_WIDTH * setup.shape.width)
    race = _race(setup, shape)
    race.add_by_hand(tiles=True)
    if chunker := race.add_auto_chunker():
        race.add_ours(chunker)
    race.add_ours(None)
    *others, lowest = _judged(race, "vocabulary")
    yield from others
    yield lowest | {"passed": lowest["passed"] and lowest["tiled"]}


def _race(setup: Setup, shape: models.Shape) -> Race:
    subject = subjects.demo(setup.layers, shape).to("cuda", torch.bfloat16)
    race = Race(subject, "inductor", setup.mode)
    race.add_stock()
    return race


def _judged(race: Race, case: str) -> Iterator[Row]:
    with worker.alone():
        ways = race.run(_TIMED_ROUNDS)
    for way in ways:
        row: Row = {
            "case": f"{case}, {way['way']}",
            "passed": way["error"] < _MOST_GRADIENT_ERROR,
            "gradient error": float(f"{way['error']:.1e}"),
            "peak, MiB": round(way["peak"] / 2**20, 1),
            "time over the default's": spread_of(way),
        }
        if "left_cuda_graphs" in way:
            row["left CUDA graphs"] = way["left_cuda_graphs"]
        if way["kind"] == "ours":
            most, row["tiled"] = way["predicted"] or 0, way["is_tiled"]
            row["predicted over measured"] = round(most / way["peak"], 3)
            if way["limit"] > 1:
                row["peak over limit"] = round(way["peak"] / way["limit"], 3)
                most = min(most, way["limit"])
            row["passed"] &= way["peak"] <= _MOST_OVER * most
        yield row


def gradients_held_once(setup: Setup) -> Iterator[Row]:
    """Weights outweigh activations, and the limit leaves no room for a second copy."""
    shape = models.Shape(width=max(setup.shape.width, 256), batch=1, tokens=64)

    def train(compile: loops.Compile, by_hand: bool = False) -> loops.Training:
        task = loops.Task(_LOOP_LAYERS, shape, "cuda", by_hand)
        task.optimizer = torch.optim.SGD(task.model.parameters(), 1e-3)
        return loops.train(loops.accumulation, task, compile, 4)

    by_hand = train(lambda f: f, by_hand=True)
    limit = int(_MOST_OVER_EAGER * max(by_hand.peaks))
    with torch_overlay.applied(memory_limit=limit):
        ours = train(torch.compile)
    error = max(abs(a - b) for a, b in zip(ours.weights, by_hand.weights))
    yield {
        "case": "memory_limit, gradients held once",
        "passed": max(ours.peaks) <= limit and error < _MOST_WEIGHT_ERROR,
        "peak over limit": round(max(ours.peaks) / limit, 3),
        "weight error": float(f"{error:.1e}"),
    }


def _check_loop(loop: loops.Loop, setup: Setup) -> Iterator[Row]:
    """The limit is a third of the way from checkpointing every layer to none."""
    # The loops hold fp32 weights and AdamW's state, and must compile quickly.
    shape = setup.shape._replace(vocabulary=setup.shape.width)
    make_task = functools.partial(loops.Task, _LOOP_LAYERS, shape, "cuda")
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


def loop_case(loop: loops.Loop) -> Check:
    return functools.wraps(loop)(functools.partial(_check_loop, loop))  # type: ignore[return-value]


# The quickest loops to compile come first.
_LOOPS = sorted(loops.LOOPS, key=lambda loop: loop not in (loops.blocks, loops.breaks))
CASES: list[Check] = [
    *(draws, peaks_and_times, tiling, gradients_held_once),
    *map(loop_case, _LOOPS),
    stock_budget,
]
# CUDA graphs cannot add gradients in place, and keep their first plans in a loop.
WITH_CUDA_GRAPHS = [draws, peaks_and_times, tiling, stock_budget]
_GIB = {"draws": 1, "gradients_held_once": 2, "tiling": 18}


def gib_of(check: Check) -> float:
    """Return the most that a check takes of a GPU."""
    return _GIB.get(check.__name__, 10)


def run(name: str, setup: Setup) -> Iterator[Row]:
    return next(check for check in CASES if check.__name__ == name)(setup)

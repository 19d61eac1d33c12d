"""Unusual uses of a model on a device: under each line, they must give stock's results.

Each row says if it passed.
"""

import functools
import importlib.util
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import torch_overlay
from benchmarks.full_size import Machine
from benchmarks.tensor_bytes import start_afresh, take_peak
from torch import nn, Tensor
from torch.utils.checkpoint import checkpoint


Row = dict[str, Any]
Use = Callable[["Build"], Iterator[list[Tensor]]]  # yields each step's results

_WIDTH, _DEPTH, _STEPS = 64, 24, 3
# So that blocks' inputs are most of the peak. The emulator computes on the CPU.
_ROWS, _EMULATED_ROWS = 2**17, 2**11
# As shares of the way from checkpointing's peak with a few blocks, to that with all.
_UNDER_THE_FLOOR, _FEW = {"spans": 0.6, "offloading": 0.25}, 3
_MOST_ERROR = 1e-4  # in fp32; a stale tensor or another mask gives 0.1 or more
_MOST_HALF_ERROR = 3e-2


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(_WIDTH, _WIDTH), nn.Linear(_WIDTH, _WIDTH)

    def branch(self, x: Tensor) -> Tensor:
        return self.down(self.up(x).tanh())

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x) / 4


class Dropping(Block):
    def branch(self, x: Tensor) -> Tensor:
        heads = F.dropout(self.up(x), 0.2).view(-1, 1, 64, _WIDTH)
        mixed = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.2)
        return self.down(mixed.reshape_as(x))


class Noisy(Block):
    generator: torch.Generator

    def branch(self, x: Tensor) -> Tensor:
        noise = torch.randn(x.shape, generator=self.generator, device=x.device)
        return super().branch(x * noise)


class Normalizing(Block):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(_WIDTH)

    def branch(self, x: Tensor) -> Tensor:
        return super().branch(self.norm(x))


class Counting(Block):
    calls = 0

    def branch(self, x: Tensor) -> Tensor:
        self.calls += 1
        return super().branch(x * (1 + 1 / self.calls))


class Routing(Block):
    """On a GPU its sums are by atomics."""

    def branch(self, x: Tensor) -> Tensor:
        rows = torch.arange(len(x), device=x.device) // 2
        return super().branch(x.index_add(0, rows, x) / 2)


class Build(NamedTuple):
    rows: int
    is_checkpointed: bool = False
    depth: int = _DEPTH


class Stack(nn.Module):
    def __init__(self, block: type[Block], build: Build) -> None:
        super().__init__()
        self.rows, self.is_checkpointed, depth = build
        self.blocks: Any = nn.ModuleList(block() for _ in range(depth)).cuda()

    def forward(self) -> Tensor:
        x = torch.randn(self.rows, _WIDTH, device="cuda", requires_grad=True)
        for block in self.blocks:
            own = functools.partial(checkpoint, block, use_reentrant=False)
            x = own(x) if self.is_checkpointed else block(x)
        return x.square().mean()


def _results(model: nn.Module, loss: Tensor) -> list[Tensor]:
    loss.backward()
    gradients = [each.grad for each in model.parameters() if each.grad is not None]
    model.zero_grad()
    return [*gradients, *model.buffers()]


def _trained(block: type[Block], prepare: Callable[[Stack], object] = id) -> Use:
    def use(build: Build) -> Iterator[list[Tensor]]:
        prepare(model := Stack(block, build))
        while True:
            yield _results(model, model())

    return use


def _share_a_generator(model: Stack) -> None:
    generator = torch.Generator("cuda").manual_seed(1)
    for block in model.blocks:
        block.generator = generator


def _add_hooks(model: Stack) -> None:
    for block in model.blocks:
        block.up.register_forward_hook(lambda module, given, result: 2 * result)


def _checkpoint(model: Stack) -> None:
    model.is_checkpointed = True


def _under_autocast(build: Build) -> Iterator[list[Tensor]]:
    model = Stack(Block, build)
    while True:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model()
        yield _results(model, loss)


def _two_backwards(build: Build) -> Iterator[list[Tensor]]:
    model = Stack(Block, build)
    while True:
        (loss := model()).backward(retain_graph=True)
        yield _results(model, loss)


def _gradient_penalty(build: Build) -> Iterator[list[Tensor]]:
    model = Stack(Block, build)
    while True:
        weight = model.blocks[0].up.weight
        (slope,) = torch.autograd.grad(model(), weight, create_graph=True)
        yield _results(model, slope.square().sum())


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    """Each new one would add cuBLAS's workspaces to the peak."""
    return torch.cuda.Stream()


def _on_a_side_stream(build: Build) -> Iterator[list[Tensor]]:
    model, side = Stack(Block, build), _side_stream()
    while True:
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            results = _results(model, model())
        torch.cuda.synchronize()
        yield results


def _with_liger(build: Build) -> Iterator[list[Tensor]]:
    import transformers
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4}
    config = transformers.LlamaConfig(num_hidden_layers=8, use_cache=False, **sizes)
    model = transformers.LlamaForCausalLM(config).cuda().train()
    _apply_liger_kernel_to_instance(model)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    while True:
        tokens = torch.randint(config.vocab_size, (8, 2048), device="cuda")
        yield _results(model, model(input_ids=tokens, labels=tokens).loss)


USES: dict[str, Use] = {
    "Liger's kernels": _with_liger,
    "its own checkpoints": _trained(Block, _checkpoint),
    "dropout": _trained(Dropping),
    "a generator of its own": _trained(Noisy, _share_a_generator),
    "batch norm": _trained(Normalizing),
    "Python state": _trained(Counting),
    "hooks": _trained(Block, _add_hooks),
    "sums by atomics": _trained(Routing),
    "autocast": _under_autocast,
    "two backwards": _two_backwards,
    "a gradient penalty": _gradient_penalty,
    "a side stream": _on_a_side_stream,
}
LINES = ["replays", "compile", *_UNDER_THE_FLOOR]


def _outcome(use: Use, build: Build) -> tuple[list[Any], int]:
    """Return every step's results, off the device, and the peak."""
    torch.manual_seed(0)
    start_afresh("cuda")
    steps = (results for _, results in zip(range(_STEPS), use(build)))
    found = [each.cpu().double().numpy().copy() for step in steps for each in step]
    return found, take_peak("cuda")


def as_on_stock(line: str, machine: Machine) -> Iterator[Row]:
    """A use passes if it gives stock's results within the limit."""
    warnings.filterwarnings("ignore", "torch_overlay")
    rows, has_worked = _EMULATED_ROWS if machine.is_emulated else _ROWS, False
    for name, use in USES.items():
        case = f"as on stock, {line}, {name}"
        if use is _with_liger and (machine.is_emulated or not _has_liger()):
            why = "needs Liger, and a real GPU at this size"
            yield {"case": case, "passed": None, "skipped": why}
            continue
        expected, stock_peak = _outcome(use, Build(rows))
        low, high = (_outcome(use, Build(rows, True, n))[1] for n in (_FEW, _DEPTH))
        limit = int(low + _UNDER_THE_FLOOR.get(line, 1) * (high - low))
        how: Any = {"compile": line == "compile", "offload": line == "offloading"}
        with torch_overlay.applied(memory_limit=limit, **how):
            actual, peak = _outcome(use, Build(rows))
            status = torch_overlay.status()
        error = max(
            float(abs(a - b).max() / (abs(b).max() or 1))
            for a, b in zip(actual, expected, strict=True)
        )
        most = _MOST_HALF_ERROR if use is _under_autocast else _MOST_ERROR
        # A backward that is differentiated holds all that was made again for it.
        bound = max(stock_peak, limit) if use is _gradient_penalty else limit
        work: Any = status.work
        done = work.recomputed, len(status.graphs), work.reruns, work.offloaded
        has_worked |= done[LINES.index(line)] > 0
        yield {
            "case": case,
            "passed": error < most and peak <= bound,
            "gradient error": float(f"{error:.0e}"),
            "peak over limit": round(peak / limit, 2),
        }
    yield {"case": f"as on stock, {line} ran", "passed": has_worked}


def _has_liger() -> bool:
    return all(map(importlib.util.find_spec, ["liger_kernel", "transformers"]))

"""Unusual uses of a model on a device: under each line, they must give stock's results.

Each row says if it passed.
"""

import functools
import importlib.util
import tempfile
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
from torch_overlay._step.offload.host import HostStore
from torch_overlay._step.offload.store import Copy


Row = dict[str, Any]
Use = Callable[["Build"], Iterator[list[Tensor]]]  # yields each step's results

_WIDTH, _DEPTH, _STEPS = 64, 24, 3
_ROWS = {"cuda": 2**17, "cpu": 2**11}  # so that blocks' inputs are most of the peak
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
    device: str
    is_checkpointed: bool = False
    depth: int = _DEPTH


class Stack(nn.Module):
    def __init__(self, block: type[Block], build: Build) -> None:
        super().__init__()
        self.device, self.is_checkpointed, depth = build
        self.blocks: Any = nn.ModuleList(block() for _ in range(depth)).to(self.device)

    def forward(self) -> Tensor:
        x = torch.randn(_ROWS[self.device], _WIDTH, device=self.device)
        x = x.requires_grad_()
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
    generator = torch.Generator(model.device).manual_seed(1)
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
        with torch.autocast(build.device, torch.bfloat16):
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


def _on_a_side_stream(build: Build) -> Iterator[list[Tensor]]:
    model, streams = Stack(Block, build), torch.get_device_module(build.device)
    side = streams.Stream()
    while True:
        side.wait_stream(streams.current_stream())
        with streams.stream(side):
            results = _results(model, model())
        streams.synchronize()
        yield results


def _with_liger(build: Build) -> Iterator[list[Tensor]]:
    import transformers
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4}
    config = transformers.LlamaConfig(num_hidden_layers=8, use_cache=False, **sizes)
    model = transformers.LlamaForCausalLM(config).to(build.device).train()
    _apply_liger_kernel_to_instance(model)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    while True:
        tokens = torch.randint(config.vocab_size, (8, 2048), device=build.device)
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
    start_afresh(build.device)
    steps = (results for _, results in zip(range(_STEPS), use(build)))
    found = [each.cpu().double().numpy().copy() for step in steps for each in step]
    return found, take_peak(build.device)


def as_on_stock(line: str, machine: Machine) -> Iterator[Row]:
    """A use passes if it gives stock's results within the limit."""
    warnings.filterwarnings("ignore", "torch_overlay")
    device, has_worked = machine.device, False
    for name, use in USES.items():
        case = f"as on stock, {line}, {name}"
        if use is _with_liger and not (machine.is_gpu and _has_liger()):
            yield {"case": case, "passed": None, "skipped": "needs Liger and a GPU"}
            continue
        expected, stock_peak = _outcome(use, Build(device))
        low, high = (_outcome(use, Build(device, True, n))[1] for n in (_FEW, _DEPTH))
        limit = int(low + _UNDER_THE_FLOOR.get(line, 1) * (high - low))
        with tempfile.TemporaryDirectory() as folder:
            place = (machine.is_gpu or folder) if line == "offloading" else False
            backend = line == "compile" and machine.backend
            with torch_overlay.applied(
                memory_limit=limit, compile=backend, offload=place
            ):
                actual, peak = _outcome(use, Build(device))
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


def sanitized_copies(machine: Machine) -> Iterator[Row]:
    """Offload and fetch beside other kernels, as ``TORCH_CUDA_SANITIZER=1`` watches.

    The sanitizer is a dispatch mode, under which a model is left as it is. So this
    drives the host's store itself. A race raises an error.
    """
    case = "copies to the host, under the sanitizer"
    if not machine.is_gpu:
        yield {"case": case, "passed": None, "skipped": "needs a GPU"}
        return
    from torch.cuda._sanitizer import enable_cuda_sanitizer

    enable_cuda_sanitizer()
    store = HostStore(device := torch.device("cuda", 0), 2**30, torch.cuda)
    are_equal = []
    for _ in range(3):  # the later ones reuse the host's space, and are not compared
        copies: list[Copy] = []
        for number in range(8):
            source = torch.zeros(2**24, dtype=torch.uint8, device=device).add_(number)
            copies.append(Copy(store, source))
            for earlier in copies[-2:-1]:
                earlier.finish_writing()
        copies[-1].finish_writing()
        while copies:
            fetched = copies.pop().fetch()
            for following in copies[-1:]:
                following.begin_fetching()
            are_equal.append((fetched == len(copies)).all())
            fetched.zero_()
    yield {"case": case, "passed": all(are_equal)}

"""The lowest peak of a language model whose vocabulary has its real proportion."""

import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from reporting import markdown_table

import torch
import torch._inductor.config
import torch.nn.functional as F
import torch_overlay
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from torch_overlay._cli.probe import observe


Row = dict[str, Any]

# Llama 3.2 1B, with its widths and vocabulary divided by 32.
VOCABULARY, WIDTH, LAYERS, BATCH = 4008, 64, 4, (8, 256)
_TILES_BY_HAND, _ROUNDS = 16, 15


class _Way(NamedTuple):
    step: Callable[[], None]
    row: Row


class _Bench:
    def __init__(self, device: str) -> None:
        import transformers

        torch.manual_seed(0)
        config = transformers.LlamaConfig(
            vocab_size=VOCABULARY,
            hidden_size=WIDTH,
            intermediate_size=4 * WIDTH,
            num_hidden_layers=LAYERS,
            num_attention_heads=2,
            tie_word_embeddings=True,
            use_cache=False,
        )
        self.model = transformers.LlamaForCausalLM(config).train().to(device)
        self.tokens = torch.randint(VOCABULARY, BATCH, device=device)
        self._forward_flops = observe(self.loss)[1]
        self._step_flops = observe(lambda: self.loss().backward())[1]
        self._expected = self._take_gradients()

    def loss(self) -> Tensor:
        return self.model(input_ids=self.tokens, labels=self.tokens).loss

    def with_logits(self) -> tuple[Tensor, Tensor]:
        output = self.model(input_ids=self.tokens, labels=self.tokens)
        return output.loss, output.logits

    def tiled_by_hand(self) -> Tensor:
        def tile(rows: Tensor, labels: Tensor) -> Tensor:
            return F.cross_entropy(self.model.lm_head(rows), labels, reduction="sum")

        rows = self.model.model(input_ids=self.tokens).last_hidden_state.flatten(0, 1)
        labels = F.pad(self.tokens[:, 1:], (0, 1), value=-100).flatten()
        tiles = zip(rows.chunk(_TILES_BY_HAND), labels.chunk(_TILES_BY_HAND))
        total = sum(checkpoint(tile, *each, use_reentrant=False) for each in tiles)
        return total / (labels != -100).sum()

    def way(
        self, name: str, function: Any, backend: str | None, by_hand: bool = False
    ) -> _Way:
        """Without a backend, it runs eagerly."""
        print(f"floor: {name}", file=sys.stderr)

        def alone() -> Any:
            return function()

        # Dynamo keeps its compiles by code object, and all ways must stay usable.
        alone.__code__ = alone.__code__.replace()
        run = torch.compile(alone, backend=backend) if backend else alone

        def step() -> None:
            self._checkpoint_layers(by_hand)
            loss = run()
            loss = loss[0] if isinstance(loss, tuple) else loss
            loss.backward()
            if loss.is_cuda:
                torch.cuda.synchronize()

        start = time.perf_counter()
        step()
        first = time.perf_counter() - start
        self.model.zero_grad()
        peak, flops = observe(step, self.tokens.is_cuda)
        error = (self._take_gradients() - self._expected).norm() / self._expected.norm()
        row = {"way": name, "peak": peak, "error": error.item(), "first_seconds": first}
        row["recomputed"] = (flops - self._step_flops) / self._forward_flops
        return _Way(step, row)

    def seconds(self, way: _Way) -> float:
        start = time.perf_counter()
        way.step()
        self.model.zero_grad()
        return time.perf_counter() - start

    def _checkpoint_layers(self, is_on: bool) -> None:
        # The model's own switch leaves a hook behind, which the other ways would run.
        for layer in self.model.model.layers:
            layer.gradient_checkpointing = is_on
            layer._gradient_checkpointing_func = _checkpoint

    def _take_gradients(self) -> Tensor:
        gradients = torch.cat([w.grad.flatten() for w in self.model.parameters()])
        self.model.zero_grad()
        return gradients


def _checkpoint(function: Any, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(function, *args, use_reentrant=False, **kwargs)


def rows(backend: str, device: str) -> Iterator[Row]:
    bench = _Bench(device)
    ways = [
        bench.way("PyTorch's default plan", bench.loss, backend),
        bench.way("Layers checkpointed by hand", bench.loss, backend, by_hand=True),
        bench.way("And the loss tiled, eager", bench.tiled_by_hand, None, by_hand=True),
    ]
    limits = []
    if backend == "inductor" and hasattr(torch._inductor.config, "auto_chunker"):
        chunker = {
            "auto_chunker.enable": True,
            "auto_chunker.num_chunk": _TILES_BY_HAND,
        }
        with torch._inductor.config.patch(chunker):
            ways.append(bench.way("Inductor's auto_chunker", bench.loss, backend))
        limits.append(("auto_chunker's peak", ways[-1].row["peak"]))
    cases: list[tuple[str, Any, int]] = [
        (f"Ours, at {name}", bench.loss, limit) for name, limit in limits
    ]
    cases.append(("Ours, lowest", bench.loss, 1))
    cases.append(("Ours, lowest, logits returned too", bench.with_logits, 1))
    # Each way is meant to keep its plan, and a limit of 1 asks for the lowest.
    warnings.filterwarnings("ignore", "torch_overlay")
    for name, function, limit in cases:
        with torch_overlay.applied(peak_limit=limit):
            ways.append(bench.way(name, function, backend))
    rounds = [list(map(bench.seconds, ways)) for _ in range(_ROUNDS)]
    for way, times in zip(ways, zip(*rounds)):
        ratios = [own / each[0] for own, each in zip(times, rounds)]
        yield way.row | {"time_quartiles": statistics.quantiles(ratios)}


def section(name: str, run: dict[str, Any]) -> str:
    header = "Way|Peak, MiB|Recomputed|Gradient error|Step time|First step, s"
    cells = [
        [
            row["way"],
            f"{row['peak'] / 2**20:.1f}",
            f"{row['recomputed']:.0%}",
            f"{row['error']:.0e}",
            "{1:.2f} ({0:.2f} to {2:.2f})".format(*row["time_quartiles"]),
            f"{row['first_seconds']:.0f}",
        ]
        for row in run["rows"]
    ]
    return (
        f"## A real vocabulary, run `{name}`\n\n`{run['backend']}` on "
        f"{run['machine']}.\n\n{markdown_table(header.split('|'), cells)}"
    )

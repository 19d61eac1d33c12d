"""Training loops as people write them, and their trial under ``memory_limit``."""

import itertools
import time
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import torch
import torch_overlay
from benchmarks.tensor_bytes import start_afresh, take_peak
from torch import nn, Tensor
from torch_overlay._cli import models
from torch_overlay._cli.probe import observe


Compile = Callable[[Any], Any]
Steps = Generator[None, None, None]


class Task:
    """The demo's model, with a batch of any length up to its own."""

    def __init__(
        self,
        layers: int,
        shape: models.Shape,
        device: str = "cpu",
        by_hand: bool = False,
    ) -> None:
        self.shape, self.device = shape, device
        torch.manual_seed(0)
        self.model, self.layers = self._build(layers, by_hand)
        self.model.to(device)
        self.optimizer: torch.optim.Optimizer = torch.optim.AdamW(
            self.model.parameters(), lr=1e-4, eps=1e-4
        )

    def tokens(self, share: float = 1) -> Tensor:
        size = self.shape.batch, int(self.shape.tokens * share)
        return torch.randint(3, self.shape.vocabulary, size).to(self.device)

    def loss(self, model: Any, share: float = 1) -> Tensor:
        return model(self.tokens(share), self.tokens(share))

    def update(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()

    def _build(self, layers: int, by_hand: bool) -> tuple[Any, nn.ModuleList]:
        model = models.LanguageModel("llama", layers, self.shape)
        model.checkpoint_each_layer = by_hand
        return model, model.blocks


class TransformersTask(Task):
    def loss(self, model: Any, share: float = 1) -> Tensor:
        tokens = self.tokens(share)
        return model(input_ids=tokens, labels=tokens.clone()).loss

    def _build(self, layers: int, by_hand: bool) -> tuple[Any, nn.ModuleList]:
        import transformers

        config = transformers.LlamaConfig(
            vocab_size=self.shape.vocabulary,
            hidden_size=self.shape.width,
            intermediate_size=4 * self.shape.width,
            num_hidden_layers=layers,
            num_attention_heads=self.shape.heads,
            use_cache=False,
        )
        model = transformers.LlamaForCausalLM(config).train()
        if by_hand:
            model.gradient_checkpointing_enable()
        return model, model.model.layers


# A loop yields after each update of the weights, and ends on its largest batch.
Loop = Callable[[Any, Compile], Steps]


def whole(task: Task, compile: Compile) -> Steps:
    model = compile(task.model)
    while True:
        task.loss(model).backward()
        task.update()
        yield


def lengths(task: Task, compile: Compile) -> Steps:
    """Short batches come first."""
    model, shares = compile(task.model), (3 / 16, 1 / 4, 3 / 8, 5 / 16, 1, 1 / 2)
    for share in itertools.chain(shares, itertools.repeat(1)):
        task.loss(model, share).backward()
        task.update()
        yield


def blocks(task: Task, compile: Compile) -> Steps:
    """Each layer is compiled alone. The embedding, the head and the loss are eager."""
    for layer in task.layers:
        layer.forward = compile(layer.forward)
    return whole(task, lambda model: model)


def breaks(task: Task, compile: Compile) -> Steps:
    """One layer logs a value, which breaks the graph."""
    log = torch.compiler.disable(lambda module, inputs, output: None)
    task.layers[1].register_forward_hook(log)
    return whole(task, compile)


def accumulation(task: Task, compile: Compile) -> Steps:
    model = compile(task.model)
    while True:
        for _ in range(2):
            task.loss(model).backward()
        task.update()
        yield


def two_passes(task: Task, compile: Compile) -> Steps:
    """Two forwards share one backward, as in preference and contrastive training."""
    model = compile(task.model)
    while True:
        (task.loss(model, 1 / 2) - task.loss(model, 1 / 2) / 2).backward()
        task.update()
        yield


LOOPS: list[Loop] = [whole, lengths, blocks, breaks, accumulation, two_passes]


class Training(NamedTuple):
    peaks: list[int]  # of each step, with weights and optimizer state
    seconds: float  # of the last of them
    flops: int  # of one more step
    weights: list[float]


def train(loop: Loop, task: Task, compile: Compile, steps: int) -> Training:
    torch.compiler.reset()
    running, peaks = loop(task, compile), []
    start_afresh(task.device)
    for _ in range(steps):
        start = time.perf_counter()
        next(running)
        seconds = time.perf_counter() - start
        peaks.append(take_peak(task.device))
    _, flops = observe(lambda: next(running))
    running.close()
    # As a list, so that it takes no tensor bytes from the next training.
    local = (getattr(w, "_local_tensor", w).detach() for w in task.model.parameters())
    samples = (w.flatten()[:: w.numel() // 999 + 1] for w in local)
    return Training(peaks, seconds, flops, torch.cat(list(samples)).tolist())


class Trial(NamedTuple):
    limit: int
    peaks: list[int]
    eager_peak: int
    by_hand_peak: int
    recomputed: float  # over what checkpointing every layer recomputes
    error: float  # the largest difference of a weight from eager training's
    status: Any
    seconds: float  # of the last step


def trial(
    loop: Loop,
    make_task: Callable[..., Task],
    backend: str,
    steps: int = 8,
    room: float = 1 / 3,
    **options: Any,
) -> Trial:
    """The limit lies ``room`` of the way from every layer checkpointed to none."""
    eager = train(loop, make_task(), lambda f: f, steps)
    by_hand = train(loop, make_task(by_hand=True), lambda f: f, steps)
    low, high = max(by_hand.peaks), max(eager.peaks)
    limit = int(low + room * (high - low))
    with torch_overlay.applied(memory_limit=limit, **options):
        ours = train(
            loop, make_task(), lambda f: torch.compile(f, backend=backend), steps
        )
        status = torch_overlay.status()
    return Trial(
        limit,
        ours.peaks,
        high,
        low,
        (ours.flops - eager.flops) / max(by_hand.flops - eager.flops, 1),
        max(abs(a - b) for a, b in zip(ours.weights, eager.weights)),
        status,
        ours.seconds,
    )

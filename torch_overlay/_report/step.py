"""What is said of a whole training step."""

from dataclasses import dataclass

from .text import format_bytes


NOTHING_COMPILED = (
    "memory_limit is unused, since no training graph has been compiled. Wrap the model "
    "in torch.compile(), or give the transformers Trainer torch_compile=True."
)
OWN_CHECKPOINTS = (
    "the model's own checkpointing recomputes its regions however much room "
    "memory_limit leaves, and keeps a better plan out of reach. Turn it off: remove "
    "gradient_checkpointing_enable() or torch.utils.checkpoint, or give a trainer "
    "gradient_checkpointing=False."
)
PAST_RECOMPILE_LIMIT = (
    "a function reached torch._dynamo.config.recompile_limit, so it runs eagerly on "
    "new inputs, where memory_limit has no hold on it. TORCH_LOGS=recompiles shows why."
)
CANNOT_MEASURE = (
    "memory_limit cannot measure a step while a profiler runs. Until a step is free of "
    "one, the limit is not checked, and new kinds of step get plans that save little."
)
SHARED_EXPANDABLE = (
    "memory_limit turned on CUDA's expandable segments, and a tensor is being shared "
    "with another process. Some containers and kernels do not allow that. If the "
    "receiver fails, set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:False."
)


@dataclass(frozen=True)
class GraphUse:
    name: str
    runs: int
    bytes: int  # of all those runs


@dataclass(frozen=True)
class StepRecord:
    """The highest peak that was measured, and what was live at it."""

    device: str
    limit: int
    peak: int
    resting: int
    graphs: tuple[GraphUse, ...]
    rest: int
    unusable: int = 0  # the most that a GPU's allocator had reserved and could not use
    set_aside: int = 0  # for that, out of the limit

    def __str__(self) -> str:
        parts = [
            f"{format_bytes(self.resting)} rests between steps",
            *(
                f"{format_bytes(g.bytes)} in graph {g.name} ({_runs(g.runs)})"
                for g in self.graphs
            ),
            f"{format_bytes(self.rest)} outside the graphs",
        ]
        text = (
            f"measured peak on {self.device}: {format_bytes(self.peak)} of "
            f"{format_bytes(self.limit)}; {', '.join(parts)}"
        )
        if self.unusable:
            text += f"; {format_bytes(self.unusable)} more is reserved and unusable"
        if self.set_aside:
            text += f", so plans get {format_bytes(self.limit - self.set_aside)}"
        return text


def over_the_limit(step: StepRecord, has_checkpoints: bool, held_twice: int) -> str:
    causes = [
        (
            step.resting,
            "what rests between steps: weights, optimizer state and kept tensors",
            "Try a lighter optimizer, lower precision, LoRA or sharding.",
        ),
        (
            step.rest,
            "gradients, and what runs outside the compiled graphs",
            "Try compiling more of the step, the loss above all, or a smaller batch.",
        ),
        *(
            (
                graph.bytes,
                f"graph {graph.name} ({_runs(graph.runs)})",
                "Try a smaller batch with gradient accumulation.",
            )
            for graph in step.graphs
        ),
    ]
    size, cause, advice = max(causes)
    if has_checkpoints:
        advice += " Turning off the model's own checkpointing may allow a lower plan."
    if held_twice:
        advice += (
            f" {format_bytes(held_twice)} of gradients could not be added in place, as "
            "with hooks on their parameters, or autograd.grad()."
        )
    return (
        f"{_excess(step.peak, step.limit)} The largest part, {format_bytes(size)}, is "
        f"{cause}. {advice}"
    )


def pinned(because: str) -> str:
    return (
        f"under memory_limit, a graph keeps its first plan, since {because}. That plan "
        "saves little, and may recompute more than the limit needs."
    )


def while_tuning(peak: int, limit: int) -> str:
    return (
        f"memory rose to {format_bytes(peak)} ({peak} bytes) while kernels were being "
        f"autotuned, and memory_limit is {format_bytes(limit)} ({limit} bytes). The "
        "step itself is within it. Tuning takes memory when a kernel first runs, "
        "and most under max-autotune or cudnn.benchmark."
    )


def unmeasured(peak: int, limit: int, has_measured: bool) -> str:
    if not has_measured:
        return f"{_excess(peak, limit)} That is the allocator's own peak."
    return (
        f"{_excess(peak, limit)} Measured steps were within it, so look first at what "
        "runs between them, such as evaluation or saving."
    )


def _excess(peak: int, limit: int) -> str:
    return (
        f"a step took {format_bytes(peak)} ({peak} bytes), and memory_limit is "
        f"{format_bytes(limit)} ({limit} bytes)."
    )


def _runs(count: int) -> str:
    return "1 run" if count == 1 else f"{count} runs"

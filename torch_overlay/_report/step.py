"""What is said of a whole training step."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from .._schedule.terms import Schedule
from .text import format_bytes


_COMPILE = "leave compiling the model to apply(compile=True)"
_SMALLER_BATCH = "Try a smaller batch with gradient accumulation."
# Logits are blamed from this share of what a step adds. Their loss holds more copies.
_WEIGHTY_LOGITS = 0.1
# A peak is warned of again once it has grown this many times.
_NEWS = 1.02

NOTHING_FOUND = (
    "memory_limit is unused. It acts on an nn.Module that is called with gradients on "
    "and has layers inside it, and on training graphs that torch.compile makes. It "
    "leaves what is under the script's own saved-tensor hooks or selective checkpoints."
)
PAST_RECOMPILE_LIMIT = (
    "a function reached torch._dynamo.config.recompile_limit, so it runs eagerly on "
    "new inputs, where memory_limit has no hold on it. TORCH_LOGS=recompiles shows why."
)
CANNOT_MEASURE = (
    "memory_limit cannot measure a step while a profiler runs. Until a step is free of "
    "one, the limit is not checked, and new kinds of step get plans that save little."
)
RAN_OUT = (
    "the device ran out of memory in a step that was planned to fit memory_limit. The "
    "next step saves little and is measured, and later ones aim lower. Set a lower "
    "limit if other things share the device."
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
    is_graph: bool = True  # and not a kind of block

    def __str__(self) -> str:
        return f"{'graph ' if self.is_graph else ''}{self.name} ({_runs(self.runs)})"


@dataclass(frozen=True)
class StepRecord:
    """The highest peak, and what was live at it."""

    device: str
    limit: int
    peak: int
    resting: int
    graphs: tuple[GraphUse, ...]
    rest: int
    unusable: int = 0  # the most that a GPU's allocator had reserved and could not use
    set_aside: int = 0  # for that and for paged state, out of the limit
    paged: int = 0  # an optimizer's state, outside the allocator
    unmeasured: int = 0  # of ``rest``; only a GPU's own statistics showed it
    moment: str = ""  # of the highest step that was measured

    def raised_to(self, peak: int) -> "StepRecord":
        more = max(peak - self.peak, 0)
        return replace(
            self, peak=self.peak + more, rest=self.rest + more, unmeasured=more
        )

    def __str__(self) -> str:
        parts_are = "graphs" if all(each.is_graph for each in self.graphs) else "blocks"
        parts_are = parts_are if self.graphs else "blocks and graphs"
        outside = max(self.rest - self.unmeasured, 0)
        parts = [
            f"{format_bytes(self.resting)} rests between steps",
            *(f"{format_bytes(each.bytes)} in {each}" for each in self.graphs),
            f"{format_bytes(outside)} outside the {parts_are}",
        ]
        if self.unmeasured == self.peak:
            parts = ["its parts were not measured"]
        elif self.unmeasured:
            parts.append(f"{format_bytes(self.unmeasured)} beyond any measured step")
        moment = f", in {self.moment}" if self.moment and not self.unmeasured else ""
        text = (
            f"measured peak on {self.device}: {format_bytes(self.peak)} of "
            f"{format_bytes(self.limit)}{moment}; {', '.join(parts)}"
        )
        if self.paged:
            text += f"; {format_bytes(self.paged)} more is the optimizer's paged state"
        if self.unusable:
            text += f"; {format_bytes(self.unusable)} more is reserved and unusable"
        if self.set_aside:
            text += f", so plans get {format_bytes(self.limit - self.set_aside)}"
        return text


@dataclass(frozen=True)
class Work:
    """What the latest pass did to fit the limit."""

    recomputed: float  # an estimate, as a share of the forward
    reruns: int  # of whole blocks, for the inputs of later ones
    offloaded: int  # bytes
    bound_by: str = ""  # "device", "host" or "link", by the pass's schedule
    checkpoints: int = 0  # of the script's, that ran where ``recomputed`` misses them

    def __str__(self) -> str:
        facts = [f"about {self.recomputed:.0%} of the forward is recomputed"]
        if self.reruns:
            facts.append(
                f"{self.reruns} blocks run again, for the inputs of later ones"
            )
        if self.offloaded:
            facts.append(f"{format_bytes(self.offloaded)} is offloaded")
        if self.checkpoints:
            facts.append(
                f"{self.checkpoints} of the script's checkpoints also run again"
            )
        if self.bound_by:
            facts.append(f"the {self.bound_by}'s time bounds the step")
        return "; ".join(facts)


class Logits(NamedTuple):
    """The largest that a compiled graph returned."""

    bytes: int = 0
    come_with_a_loss: bool = False


class Setting(NamedTuple):
    """What decides which advice applies."""

    is_frozen: bool  # most of the weights, as under LoRA
    itemsize: int  # of most of the weights
    is_one_example: bool
    is_update: bool  # the peak is in the optimizer's step
    logits: Logits = Logits()


def over_the_limit(
    step: StepRecord, setting: Setting, remarks: Sequence[str] = ()
) -> str:
    lighter = _for_lighter_weights(setting)
    smaller = (
        "Try shorter sequences or smaller images."
        if setting.is_one_example
        else _SMALLER_BATCH
    )
    rest = "gradients, the blocks' inputs and what runs outside them", smaller
    if setting.is_update:
        rest = "gradients and the optimizer's update", lighter
    size, cause, advice = max(
        (
            step.resting,
            "what rests between steps: weights, optimizer state and kept tensors",
            lighter,
        ),
        (step.rest, *rest),
        *((each.bytes, str(each), smaller) for each in step.graphs),
    )
    if step.resting >= step.limit:
        advice = f"What rests between steps passes the limit alone. {lighter}"
    elif setting.logits.bytes >= _WEIGHTY_LOGITS * (step.peak - step.resting) > 0:
        advice = _about_logits(setting.logits)
    largest = f"The largest part, {format_bytes(size)}, is {cause}."
    return " ".join([_excess(step.peak, step.limit), largest, *remarks, advice])


def nowhere_to_offload(device: object) -> str:
    return (
        f"offload=True is unused on {device}, since only a GPU with memory of its own, "
        "under Linux, offloads to the host's. Give offload a folder."
    )


def is_news(peak: int, limit: int, last_said: int) -> bool:
    """Say whether a peak is over the limit, and higher than a warning has said."""
    return peak > max(limit, _NEWS * last_said)


def pinned(because: str) -> str:
    return (
        f"under memory_limit, a graph keeps its first plans, since {because}. They "
        "may recompute more than the limit needs."
    )


def scheduled(schedule: Schedule) -> str:
    options = [each.option for each in schedule.choices]
    ways = Counter(getattr(o.plan, "name", o.way.name.lower()) for o in options)
    uses = ", ".join(f"{name} ({_runs(count)})" for name, count in ways.items())
    away = format_bytes(sum(each.link_bytes for each in options))
    return f"{uses}, with {away} offloaded, for a peak of {format_bytes(schedule.peak)}"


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
        "runs between them, such as evaluation or saving. If a loss took more for its "
        "data, later passes leave it that room."
    )


def _for_lighter_weights(setting: Setting) -> str:
    ways = [] if setting.is_frozen else ["a lighter optimizer", "LoRA"]
    ways += ["half precision"] * (setting.itemsize > 2)
    ways += ["4-bit weights"] * (setting.is_frozen and setting.itemsize > 1)
    return f"Try {', '.join(ways)}{' or ' * bool(ways)}sharding."


def _about_logits(logits: Logits) -> str:
    size = format_bytes(logits.bytes)
    if logits.come_with_a_loss:
        return (
            f"A compiled graph returns its logits, so all {size} of them are made. "
            f"Compile a function that returns only the loss, or {_COMPILE}."
        )
    return (
        f"A compiled graph ends at {size} of logits, as at a graph break before the "
        "loss, so the two cannot run in tiles. Compile them as one graph "
        f"(TORCH_LOGS=graph_breaks shows any break), or {_COMPILE}."
    )


def _excess(peak: int, limit: int) -> str:
    return (
        f"a step took {format_bytes(peak)} ({peak} bytes), and memory_limit is "
        f"{format_bytes(limit)} ({limit} bytes)."
    )


def _runs(count: int) -> str:
    return "1 run" if count == 1 else f"{count} runs"

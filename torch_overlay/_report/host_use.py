"""What is said of a model that is larger than its card."""

from dataclasses import dataclass

from .text import format_bytes


READ_IN_PLACE = (
    "a function that the script compiles reads weights that rest on the host. They are "
    "read in place, which is right but slow. Leave compiling to apply(compile=True)."
)


@dataclass(frozen=True)
class HostUse:
    """The bytes that rest on the host."""

    frozen: int
    state: int  # of the optimizer
    gradients: int
    trained: int
    # The tokens in a batch from which the weights' copies hide behind its kernels.
    hidden_from: int | None = None

    def __bool__(self) -> bool:
        return bool(self.frozen or self.state or self.gradients or self.trained)

    def __str__(self) -> str:
        names = "frozen weights", "optimizer state", "gradients", "trained weights"
        sizes = self.frozen, self.state, self.gradients, self.trained
        parts = (f"{format_bytes(n)} of {name}" for name, n in zip(names, sizes) if n)
        text = f"on the host: {', '.join(parts)}"
        if self.hidden_from:
            text += f"; copies are hidden from {self.hidden_from:,} tokens in a batch"
        return text


def cannot_rest(cause: str, need: int, limit: int) -> str:
    return (
        f"the model needs at least {format_bytes(need)}, and memory_limit is "
        f"{format_bytes(limit)}. No weights can rest on the host, since {cause}."
    )


def stays_on_the_device(
    cause: str, size: int, pinned: int, spare: int, on_device: int, limit: int
) -> str:
    return (
        f"a tensor of {format_bytes(size)} could not move, since {cause}. "
        f"{format_bytes(pinned)} of the model rests on the host, which has "
        f"{format_bytes(max(spare, 0))} more to spare. {format_bytes(on_device)} is on "
        f"the device, where memory_limit is {format_bytes(limit)}. Nothing is lost, "
        "but the device may run out."
    )


def too_large_to_load(size: int, card: int, spare: int) -> str:
    return (
        f"torch_overlay: this model takes {format_bytes(size)}. The device has room "
        f"for {format_bytes(card)}, and the host for {format_bytes(max(spare, 0))}. "
        "Load it in fewer bits, or on a host with more memory."
    )


def left_on_the_host(size: int) -> str:
    return (
        f"{format_bytes(size)} of the model stays on the host, since the device has no "
        "room for it. Its tensors still work, but nothing fetches them, which is slow."
    )

"""Taking over the inputs that the script's checkpoint keeps, so that they can leave."""

import inspect
import weakref
from typing import Any

from torch import Tensor
from torch._C._autograd import SavedTensor

from .call_inputs import alive
from .hook_stack import Hooks


class CheckpointInput:
    """The checkpoint holds it in place of a tensor. It holds its call weakly."""

    def __init__(self, call: Any, original: Tensor) -> None:
        self._call, self._original = weakref.ref(call), weakref.ref(original)
        self.tensor: Any = None

    @property
    def is_current(self) -> bool:
        return self.tensor._version == self._version_then

    def leave(self) -> None:
        self.tensor = None

    def come_back(self, tensor: Tensor) -> None:
        self.tensor, self._version_then = tensor, tensor._version

    def pack(self, tensor: Tensor) -> "CheckpointInput":
        self.come_back(tensor.detach())
        return self

    def before_a_swap(self, tensor: Tensor) -> None:
        """The checkpoint kept the script's own object, and would see its new memory."""
        if alive(self._original) is tensor:
            self.tensor = tensor

    def unpack(self) -> Tensor:
        if self.tensor is None and (call := self._call()) is not None:
            call.bring_back()
        if not self.is_current:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been "
                "modified by an inplace operation: the input of a checkpoint, of shape "
                f"{list(self.tensor.shape)}"
            )
        return self.tensor


def inputs_of(checkpoint: Hooks, call: Any) -> list[CheckpointInput]:
    """One that is not found stays on the device, since the checkpoint holds it."""
    frame = inspect.getclosurevars(checkpoint.pack).nonlocals.get("frame")
    found = []
    try:
        for saved, tensor in _unchanged_inputs(frame):
            own = CheckpointInput(call, tensor)
            saved.register_hooks(own.pack, CheckpointInput.unpack)
            found.append(own)
    except RuntimeError:  # it was written to, or has another's hooks
        pass
    return found


def _unchanged_inputs(frame: Any) -> list[Any]:
    """Unpacking raises if one was written to. Under hooks, that check is ours."""
    # Before 2.12, a node of its own saves them.
    if node := getattr(getattr(frame, "input_saver", None), "grad_fn", None):
        pairs = zip(node._raw_saved_tensors, node.saved_tensors)
        return [(saved, tensor) for saved, tensor in pairs if tensor.numel()]
    found = (a for a in getattr(frame, "saved_args", ()) if isinstance(a, SavedTensor))
    return [(e, tensor) for e in found if (tensor := e.unpack()).numel()]  # type: ignore[attr-defined]

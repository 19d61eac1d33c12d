"""Finding what the process holds, from the objects that Python tracks."""

import gc
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, compress, starmap
from typing import Any

import torch
from torch import nn, Tensor, UntypedStorage
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils.weak import TensorWeakRef

from .._runtime.storages import is_unknown_to_python


class Census:
    """It holds on to what it finds until the storages are taken.

    No ``__torch_function__`` runs, and a tensor that cannot be read is passed over.
    """

    def __init__(
        self, device: torch.device, known: Iterable[Any] = (), collects: bool = True
    ) -> None:
        """``known`` adds objects, since ``gc.freeze()`` hides those made before it."""
        if collects:
            gc.collect()
        elif device.type == "cpu":
            # Garbage that left the heap after the count would pass for freed tensors.
            gc.collect(1)
        self.device = device
        kinds = [Tensor, torch.optim.Optimizer, DistributedDataParallel]
        for kind in kinds:
            kinds += type.__subclasses__(kind)
        found = _instances_of(kinds, known)
        self.optimizers = [o for o in found if isinstance(o, torch.optim.Optimizer)]
        self._replicas = [o for o in found if isinstance(o, DistributedDataParallel)]
        self._tensors = {id(o): o for o in found if isinstance(o, Tensor)}
        with torch._C.DisableTorchFunction():
            trained = (t for t in self._tensors.values() if _is_trained(t, device))
            self._parameters = list(map(TensorWeakRef, trained))
            frozen = (t for t in self._tensors.values() if isinstance(t, nn.Parameter))
            parts = (
                p for t in frozen if not t.requires_grad for p in _readable(t, device)
            )
            self._frozen = Counter[int]()  # bytes, by the size of an element
            for each in parts:
                self._frozen[each.itemsize] += each.nbytes

    @property
    def parameters(self) -> list[Tensor]:
        return [each for known in self._parameters if (each := known()) is not None]

    def take_storages(self) -> tuple[list[UntypedStorage], int]:
        """Return the storages that PyTorch allocated, and all other tensor bytes.

        Call it once: it lets go of all that was found.
        """
        tensors = [*self._tensors.values(), *_gradients(self.parameters)]
        replicas = self._replicas
        self._tensors, self.optimizers, self._replicas = {}, [], []
        storages: dict[int, UntypedStorage] = {}
        # A mapped file is one storage, of which a model may use little.
        borrowed: dict[int, int] = {}
        with torch._C.DisableTorchFunction():
            for part in (p for each in tensors for p in _readable(each, self.device)):
                storage = part.untyped_storage()
                if storage.resizable():
                    storages[storage._cdata] = storage
                elif part.is_cpu:
                    size, address = min(part.nbytes, storage.nbytes()), part.data_ptr()
                    borrowed[address] = max(borrowed.get(address, 0), size)
            buckets = sum(_unseen_buckets(each, tensors) for each in replicas)
        return list(storages.values()), sum(borrowed.values()) + buckets

    def has_gradients(self) -> bool:
        """Say whether most of the trained weights have one."""
        found = [each is None for each in _gradients(self.parameters)]
        return 2 * sum(found) < len(found)

    def weights(self) -> tuple[bool, int]:
        """Say whether most are frozen, and give the size of an element of most."""
        trained = Counter[int]()
        with torch._C.DisableTorchFunction():
            for each in self.parameters:
                trained[each.itemsize] += bytes_of([each], self.device)
        is_frozen = self._frozen.total() > trained.total()
        sizes = self._frozen if is_frozen else trained
        return is_frozen, max(sizes, key=sizes.__getitem__, default=4)

    def gradient_bytes(self) -> int:
        """Those that rest on the host are left out."""
        with torch._C.DisableTorchFunction():
            found = (
                p for e in _gradients(self.parameters) for p in parts_of(e, self.device)
            )
            return bytes_of(e for e in found if e.is_cpu or not _is_mapped(e))


def _instances_of(kinds: list[type], known: Iterable[Any]) -> list[Any]:
    """All objects are listed, sifted and let go of in one call that runs no Python.

    So no other thread runs meanwhile. One that is building a tuple would get a
    ``SystemError``, since Python resizes only a tuple that nothing else holds.
    """
    objects, is_wanted = list(known), {*map(id, kinds)}.__contains__
    listing = map(objects.extend, starmap(gc.get_objects, [()]))
    # isinstance() would wake lazy modules and proxies, and a class may be unhashable.
    wanted = compress(objects, map(is_wanted, map(id, map(type, objects))))
    clearing = starmap(objects.clear, [()])
    return list(chain(filter(None, listing), wanted, filter(None, clearing)))


def _is_mapped(tensor: Tensor) -> bool:
    return not (is_unknown_to_python(tensor) or tensor.untyped_storage().resizable())


def _unseen_buckets(replica: DistributedDataParallel, seen: list[Any]) -> int:
    """Python sees a bucket only through views of it that have been gradients."""
    if not hasattr(replica, "reducer"):
        return 0
    trained = [each for each in replica.parameters() if each.requires_grad]
    if not replica.gradient_as_bucket_view:
        return bytes_of(trained)
    plain = (each for each in seen if type(each) is Tensor and not each.requires_grad)
    shapes = {t.shape for t in plain if t._base is not None and t._base.dim() == 1}
    return bytes_of(each for each in trained if each.shape not in shapes)


def bytes_of(tensors: Iterable[Any], device: torch.device | None = None) -> int:
    with torch._C.DisableTorchFunction():
        parts = (part for tensor in tensors for part in parts_of(tensor, device))
        return sum(min(part.nbytes, part.untyped_storage().nbytes()) for part in parts)


def parts_of(tensor: Any, device: torch.device | None) -> Iterator[Tensor]:
    """Yield the real, dense tensors that hold its data."""
    if not isinstance(tensor, Tensor) or isinstance(tensor, _WITHOUT_DATA):
        return
    if is_traceable_wrapper_subclass(tensor):
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    elif tensor.is_sparse:
        inner = [tensor._indices(), tensor._values()]
    else:
        keys = torch._C._dispatch_keys(tensor)
        is_dense = keys.has(_Key.Dense) and not any(map(keys.has, _WRAPPERS))
        if is_dense and device in (None, tensor.device):
            yield tensor
        return
    for each in inner:
        yield from parts_of(each, device)


_Key = torch._C.DispatchKey
_WITHOUT_DATA = (
    FakeTensor,
    FunctionalTensor,
    nn.UninitializedParameter,
    nn.UninitializedBuffer,
)
_WRAPPERS = (
    _Key.Python,
    _Key.Functionalize,
    _Key.FuncTorchBatched,
    _Key.FuncTorchGradWrapper,
    _Key.ZeroTensor,
)


def _readable(tensor: Any, device: torch.device) -> list[Tensor]:
    """A subclass that is half built, or has let go of its parts, may raise anything."""
    try:
        return list(parts_of(tensor, device))
    except Exception:
        return []


def _is_trained(tensor: Tensor, device: torch.device) -> bool:
    try:
        has_gradient = (
            type(tensor) is Tensor and tensor.is_leaf and tensor.grad is not None
        )
    except RuntimeError:  # a view, taken under no_grad, of a weight that has changed
        return False
    is_weight = has_gradient or isinstance(tensor, nn.Parameter)
    return is_weight and tensor.requires_grad and bool(_readable(tensor, device))


def _gradients(parameters: Iterable[Tensor]) -> list[Tensor | None]:
    with torch._C.DisableTorchFunction():
        return [parameter.grad for parameter in parameters]

"""Tracing a training step with fake tensors, as far as the partitioner."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import fx, nn, Tensor
from torch._functorch import config
from torch._guards import TracingContext
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils._pytree import tree_leaves, tree_map_only

from ..._graphs.graph.joint import JointGraph
from ..._graphs.policy.budget import StockChoice
from ..._patching import switch
from ..._state import Observer
from .gpu_stand_in import cpu_as_gpu


Result = TypeVar("Result")


class _Stop(BaseException):
    """Leaves the compiler, and then the compiled function, before anything runs."""


class Traced(NamedTuple):
    """What a step is traced for."""

    device: str = "cpu"
    backend: str = "aot_eager"
    autocast: torch.dtype | None = None
    moves_real_tensors: bool = False  # to the device, as meta ones always are

    @property
    def stands_in(self) -> bool:
        """Whether CPU tensors stand in for those of a GPU that is not there."""
        return self.device == "cuda" and not torch.cuda.is_available()


def default_device(function: Callable[..., Any], inputs: Any) -> str:
    """Return the device of the real tensors, or else the best that this machine has."""
    weights = (w for m in modules_used_by(function, inputs) for w in m.parameters())
    tensors = (t for t in (*tree_leaves(inputs), *weights) if isinstance(t, Tensor))
    if real := {t.device.type for t in tensors if not t.is_meta}:
        return min(real, key=lambda kind: kind == "cpu")
    return "cuda" if torch.cuda.is_available() else "cpu"


def study(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    analyse: Callable[[StockChoice, JointGraph], Result],
    traced: Traced = Traced(),  # noqa: B008
    check: Callable[[fx.GraphModule], object] = lambda module: None,
) -> Result:
    """Return what ``analyse`` makes of the graph that the backend would partition.

    ``check`` sees Dynamo's graph first, and may raise.
    """
    results: list[Result] = []

    def stop(*_: Any) -> NoReturn:
        raise _Stop

    def on_graph(stock: StockChoice, joint: JointGraph) -> NoReturn:
        results.append(analyse(stock, joint))
        stop()

    def backend(module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        check(module)
        # 2.6 refuses fake tensors from a mode other than its own.
        adopt = TracingContext.get().fake_mode.from_tensor  # type: ignore[union-attr]
        inputs = tree_map_only(FakeTensor, adopt, inputs)
        # A cache hit would skip the partitioner.
        with config.patch(enable_autograd_cache=False), contextlib.suppress(_Stop):
            torch._dynamo.lookup_backend(traced.backend)(module, inputs)
        return torch.compiler.disable(stop)

    def step(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    # A code object of its own keeps this call out of Dynamo's recompile count.
    step.__code__ = step.__code__.replace()
    compiled = torch.compile(step, backend=backend, fullgraph=True, dynamic=False)
    device = "cpu" if traced.stands_in else traced.device
    with (
        switch.observing(Observer(on_graph, cpu_stands_for_gpu=traced.stands_in)),
        cpu_as_gpu() if traced.stands_in else contextlib.nullcontext(),
        torch.autocast(device, traced.autocast)
        if traced.autocast
        else contextlib.nullcontext(),
        _moved_to(device, traced.moves_real_tensors, function, (args, kwargs)) as (
            args,
            kwargs,
        ),
    ):
        try:
            with torch.enable_grad(), contextlib.suppress(_Stop):
                compiled(*args, **kwargs)
        except torch._dynamo.exc.Unsupported as error:
            raise ValueError(
                f"explain() needs a step that compiles as one graph: {error}"
            ) from error
        except torch._dynamo.exc.BackendCompilerFailed as error:
            raise error.inner_exception from None
    if not results:
        raise ValueError("explain() found no backward: no output requires a gradient")
    return results[0]


@contextlib.contextmanager
def _moved_to(
    device: str, real_too: bool, function: Callable[..., Any], inputs: Any
) -> Iterator[Any]:
    """Swap meta tensors, and perhaps those of other devices, for fake ones here."""

    def moves(tensor: Tensor) -> bool:
        return tensor.is_meta or (real_too and tensor.device.type != device)

    mode = FakeTensorMode()

    @functools.cache  # keeps tied weights tied
    def stand_in(tensor: Tensor) -> Tensor:
        if not moves(tensor):
            return tensor
        with mode:
            fake = torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device
            )
            if isinstance(tensor, nn.Parameter):
                return nn.Parameter(fake, tensor.requires_grad)
            return fake.requires_grad_(tensor.requires_grad)

    with contextlib.ExitStack() as stack:
        for module in modules_used_by(function, inputs):
            tensors = [
                *module.named_parameters(remove_duplicate=False),
                *module.named_buffers(remove_duplicate=False),
            ]
            fakes = {name: stand_in(t) for name, t in tensors if moves(t)}
            stack.enter_context(_reparametrize_module(module, fakes))
        yield tree_map_only(Tensor, stand_in, inputs)


def modules_used_by(function: Callable[..., Any], inputs: Any) -> list[nn.Module]:
    candidates = [function, getattr(function, "__self__", None), *tree_leaves(inputs)]
    if isinstance(function, functools.partial):
        return modules_used_by(
            function.func, (function.args, function.keywords, inputs)
        )
    if inspect.isfunction(function):
        variables = inspect.getclosurevars(function)
        candidates += [*variables.nonlocals.values(), *variables.globals.values()]
    return [each for each in candidates if isinstance(each, nn.Module)]

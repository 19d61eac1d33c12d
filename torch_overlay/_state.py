"""Everything in the package that changes while it runs. Importing it needs no torch."""

import itertools
import logging
import threading
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple
from weakref import ReferenceType, WeakSet, WeakValueDictionary

from ._options import Options
from ._report.status import GraphRecord, Status


log = logging.getLogger("torch_overlay")


class Solve(NamedTuple):
    """One knapsack, whoever solved it."""

    memory_used: float
    runtime_saved: float
    seconds: float


class Observer(NamedTuple):
    """Sees one thread's partitioning, whether or not the overlay is applied."""

    on_graph: Callable[..., None] | None = None
    on_solve: Callable[[Solve], None] | None = None
    cpu_stands_for_gpu: bool = False


class CacheLookup(NamedTuple):
    key: str
    tracing_context: ReferenceType[Any]
    served: list[GraphRecord]


@dataclass
class Partitioning:
    """What the wrappers share about the graph that one thread is partitioning."""

    joint: Any  # a JointGraph
    constraints: Any
    budget: float
    limiter: Any = None  # the core's, if the peak is planned
    traced: Any = None  # the JointGraph before tiling, if it was tiled
    request: Any = None  # what the whole step asks of the plan
    default: list[Any] = field(default_factory=list)  # what PyTorch's own plan saves
    choice: Any = None  # the core's BudgetChoice or PeakChoice
    unplanned_because: str = ""
    solver_calls: int = 0
    last_solve: str = ""
    min_cuts: dict[tuple[bool, ...], Any] = field(default_factory=dict)


@dataclass
class Compiling:
    """What the wrappers share about the plan that one thread compiles for a step."""

    name: str
    request: Any
    inputs: Any  # what is known of the graph's real inputs, by their fake storages
    may_skip_inductor: bool = False
    skips_inductor: bool = False
    footprint: Any = None
    is_replayed: bool = False  # by CUDA graphs


class State:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        # What each patched attribute was, by its target in the table of patches.
        self.originals: dict[str, Any] = {}
        self.observers_running = 0
        # An entry is saved once its backward is compiled, perhaps in another thread.
        self.unsaved_records: dict[str, list[tuple[GraphRecord, Any]]] = {}

        self.observer: ContextVar[Observer] = ContextVar("observer")
        self.partitioning: ContextVar[Partitioning | None] = ContextVar(
            "partitioning", default=None
        )
        self.output_count: ContextVar[int] = ContextVar("output_count")
        # The sizes of the heads' matmuls, in the graph that Inductor's joint passes are
        # on.
        self.heads: ContextVar[Any] = ContextVar("heads", default=frozenset())
        self.cache_lookup: ContextVar[CacheLookup | None] = ContextVar(
            "cache_lookup", default=None
        )
        # The name and the code of the frame whose graph is with a backend.
        self.frame: ContextVar[Any] = ContextVar("frame", default=None)
        self.compiling: ContextVar[Compiling | None] = ContextVar(
            "compiling", default=None
        )
        # The block that this thread is running: through Dynamo, or eagerly.
        self.block: ContextVar[Any] = ContextVar("block", default=None)
        self.run: ContextVar[Any] = ContextVar("run", default=None)
        self.gaps: ContextVar[Any] = ContextVar("gaps", default=None)
        # Storages that may have been written to, outside the tape that made them.
        self.changed: WeakSet[Any] = WeakSet()
        # Those whose address is known outside PyTorch, and those that were resized.
        self.handed_out: WeakSet[Any] = WeakSet()
        self.refilled: WeakSet[Any] = WeakSet()
        # What the script has got from ``data`` and still holds, by its id.
        self.aliases: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self.write_kernels: Any = None  # the libraries that report writes
        self.retry_kernels: Any = None
        # A Triton kernel, whose reads and writes are known.
        self.is_launching = ContextVar("is_launching", default=False)
        # True, or a context that enters the checkpoint after all.
        self.skips_a_checkpoint = ContextVar[Any]("skips_a_checkpoint", default=False)
        self.saved_hooks: ContextVar[Any] = ContextVar("saved_hooks", default=())
        self.ticks = itertools.count()  # order the ops on deferred logits
        self.optimizer_hook: Any = None
        self.segments: Any = None  # our preference for expandable ones
        self.update_hook: Any = None
        self.list_writes: Any = None  # the library of kernels that watch them
        self.follows_forks = False
        # The weights on each GPU. Those that rest on the host may outlast the overlay.
        self.weights: Any = None
        self.loads_in_turn = ContextVar("loads_in_turn", default=False)
        self.clear()

    def clear(self) -> None:
        """Forget the options, and all that has happened since they were applied."""
        with self.lock:
            self.options: Options | None = None
            # The tracing context of each compile since Dynamo's last reset, by name.
            self.compiles: dict[str, ReferenceType[Any]] = {}
            # What is known of the steps under each set of options.
            self.trainings: dict[Options, Any] = {}
            self.regions: Any = None  # the blocks and heads that were found
            self.has_compiled = False  # or may, so the compiler's seams are patched
            self._solver_calls = 0
            self._records: list[GraphRecord] = []
            self._warned: set[str] = set()

    def stop_measuring(self) -> None:
        for training in self.trainings.values():
            training.stop_measuring()

    def count_solver_call(self) -> None:
        with self.lock:
            self._solver_calls += 1

    def add(self, record: GraphRecord) -> None:
        with self.lock:
            self._records.append(record)
        log.info("%s", record)
        for message in record.warnings:
            self.warn_once(message)

    def withdraw(self, records: list[GraphRecord]) -> None:
        withdrawn = set(map(id, records))
        with self.lock:
            self._records = [r for r in self._records if id(r) not in withdrawn]

    def warn_once(self, message: str) -> None:
        with self.lock:
            is_new = message not in self._warned
            self._warned.add(message)
        if is_new:
            warnings.warn(f"torch_overlay: {message}", RuntimeWarning, stacklevel=1)

    def snapshot(self) -> Status:
        with self.lock:
            options = asdict(self.options) if self.options else {}
            training = self.trainings.get(self.options) if self.options else None
            return Status(
                self.options is not None,
                options,
                self._solver_calls,
                tuple(self._records),
                training.record() if training else None,
                self.regions.records() if self.regions else (),
                training.work() if training else None,
                self.weights.record() if self.weights else None,
            )


state = State()

"""All that is known of the training that runs under one set of options."""

import operator
import threading
from collections.abc import Callable

import torch

from .._measure.capacity import limit_in_bytes
from .._measure.gauges import GpuGauge
from .._measure.paging import PagedState
from .._measure.watch import Watch
from .._options import Options
from .._report import step as words
from .._report.step import StepRecord, Work
from .._runtime.engine import is_in_backward
from .._weights.weights import Weights
from .placing import Placing
from .repeats import RepeatCounter
from .scheduler import Scheduler


# A script may update some other model before its compiled one has run.
_UPDATES_BEFORE_A_WARNING = 3
# It has no frame of its own, which Dynamo would compile under a script's torch.compile.
_IS_WARY = operator.attrgetter("is_wary")


Schedulers = dict[torch.device, Scheduler]


class Training:
    def __init__(self, options: Options, warn: Callable[[str], None]) -> None:
        """Without ``memory_limit``, runs are only counted."""
        self.options, self._warn = options, warn
        # Each thread that trains has its own, so none frees what another is using.
        self._by_thread: dict[int, Schedulers] = {}
        self._in_backward: Schedulers = {}  # whose backward began last
        self.all_schedulers: list[Scheduler] = []
        self.weights: Weights | None = None
        self.is_on = False  # its options are in force, with a limit
        self.has_own_pools = False  # of a GPU's memory, which may be put to sleep
        self.counter, self._paged = RepeatCounter(), PagedState()
        # In the forwards so far, and in those before the latest backward.
        self._stock_checkpoints = self._unseen_checkpoints = 0
        self.logits = words.Logits()
        self.has_graphs, self._updates = False, 0  # that the script compiled

    @property
    def schedulers(self) -> Schedulers:
        """This thread's. Autograd's own threads work for the one that called it."""
        if (own := self._by_thread.get(threading.get_ident())) is not None:
            return own
        return self._in_backward if torch._C._current_graph_task_id() != -1 else {}

    def scheduler(self, device: torch.device) -> Scheduler:
        if (scheduler := self.schedulers.get(device)) is None:
            own = self._in_backward if is_in_backward() else self._join()
            if device in own:
                return own[device]
            limit, offload = self.options.memory_limit, self.options.offload
            assert limit is not None
            size = limit_in_bytes(limit, device, self.has_own_pools)
            watch = Watch(device, size, isinstance(limit, str), self)
            self.all_schedulers.append(scheduler := Scheduler(watch, offload))
            own[device] = scheduler
            if self.weights and (streamer := self.weights.streamer(device)):
                scheduler.guard.placing = Placing(self.weights, streamer, watch)
            if offload is True and not scheduler.stash.tiers.exist:
                watch.warnings.append(words.nowhere_to_offload(device))
        return scheduler

    @property
    def is_wary(self) -> bool:
        """True during a forward of blocks that is like no measured one."""
        return True in map(_IS_WARY, self.schedulers.values())

    def backward_begins(self, creates_graph: bool, asks_for_activations: bool) -> None:
        if not is_in_backward():
            self._in_backward = self._served() or self._join()
            self._unseen_checkpoints, self._stock_checkpoints = (
                self._stock_checkpoints,
                0,
            )
        for scheduler in self._served().values():
            scheduler.asks_for_activations = asks_for_activations
            if not is_in_backward():
                scheduler.backward_begins(creates_graph)

    def backward_ended(self, error: BaseException | None) -> None:
        if self.weights and self.weights.active and not is_in_backward():
            self.weights.backward_ended()
        if self.all_schedulers and not is_in_backward():
            for scheduler in self._served().values():
                scheduler.backward_ended(error)
            if error is None:
                self.send_warnings()

    def note_stock_checkpoint(self) -> None:
        """One of the script's runs where no scheduler sees it."""
        self._stock_checkpoints += 1

    def work(self) -> Work | None:
        """Return what the latest pass did to fit."""
        passes = [each.finished for each in self.all_schedulers if each.finished]
        if not passes:
            return None
        agendas = (each.agenda for each in passes if each.agenda and each.has_worked)
        return Work(
            sum(each.forwards.recomputed for each in passes) / len(passes),
            sum(each.reruns for each in passes),
            sum(each.offloaded for each in passes),
            next((each.schedule.bound_by for each in agendas), ""),
            self._unseen_checkpoints,
        )

    def optimizer_stepped(self, optimizer: torch.optim.Optimizer) -> None:
        self._updates += 1
        for scheduler in self._served().values():
            scheduler.watch.optimizer_stepped()
            if placing := scheduler.guard.placing:
                placing.note_update()
        self._paged.note_update(optimizer)
        for each in self._watches():
            each.note_paged(self._paged.bytes_on(each.gauge.device))
        if self._updates == _UPDATES_BEFORE_A_WARNING:
            self.warn_if_unused()
        self.send_warnings()

    def before_a_reset(self, index: int) -> None:
        """The script is about to reset the peak of this GPU."""
        for gauge in (each.gauge for each in self._watches()):
            if isinstance(gauge, GpuGauge) and gauge.device.index == index:
                gauge.before_a_reset()

    def stop_measuring(self, unless_under_way: bool = False) -> None:
        for scheduler in list(self.all_schedulers):
            scheduler.watch.stop(unless_under_way)
            if not unless_under_way:
                scheduler.collector.resume()

    def forget_graphs(self) -> None:
        self.stop_measuring()
        self.send_warnings()
        self.counter = RepeatCounter()
        for scheduler in self.all_schedulers:
            scheduler.agendas.forget(traces_too=True)

    def record(self) -> StepRecord | None:
        """Return the highest step, on the device that is nearest to its limit."""
        records = filter(None, (each.report() for each in self._watches()))
        return max(records, key=lambda each: each.peak / each.limit, default=None)

    def warn_if_unused(self) -> None:
        is_used = self.has_graphs or self.all_schedulers
        if self.options.memory_limit is not None and not is_used:
            self._warn(words.NOTHING_FOUND)

    def send_warnings(self) -> None:
        """Issue the queued warnings, where it is safe for a filter to raise."""
        for watch in self._watches():
            while watch.warnings:
                self._warn(watch.warnings.pop(0))

    def _watches(self) -> list[Watch]:
        return [each.watch for each in self.all_schedulers]

    def _join(self) -> Schedulers:
        """A new thread takes over what an ended one has learnt."""
        if (key := threading.get_ident()) not in self._by_thread:
            ended = self._by_thread.keys() - {
                each.ident for each in threading.enumerate()
            }
            self._by_thread[key] = self._by_thread.pop(min(ended, default=key), {})
            if self.weights and len(self._by_thread) > 1:
                self.weights.moves_reluctantly = True
        return self._by_thread[key]

    def _served(self) -> Schedulers:
        """A thread that has run no forward serves the latest one that has."""
        return self.schedulers or next(reversed(list(self._by_thread.values())), {})

"""Bringing PyTorch into line with the table of seams, and back."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .._errors import UnsupportedTorchError
from .._options import Options
from .._state import Observer, state
from .seam import FOR_THE_COMPILER, Need, Seam


SUPPORTED_RELEASES = "2.6 to 2.16"
_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"


def install(options: Options) -> None:
    if doubt := options.doubt():
        state.warn_once(doubt)
    with state.lock, _leaving_cuda_forkable():
        state.has_compiled |= options.memory_limit is None
        _switch_to(_need_of(options))
        if is_new := options != state.options:
            state.stop_measuring()
        state.options = options
        if is_new:
            _find_regions(options)
        _listen(options.memory_limit is not None)


def before_a_first_compile() -> None:
    """A script that compiles nothing needs none of the compiler's seams."""
    with state.lock:
        state.has_compiled = True
        try:
            _switch_to(_need_of(state.options))
        except UnsupportedTorchError as error:
            state.warn_once(f"memory_limit has no hold on compiled graphs. {error}")


def uninstall() -> None:
    with state.lock:
        state.stop_measuring()
        _listen(False)
        _find_regions(None)
        _switch_to(Need(0))
        state.clear()


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Show this thread's partitioning to ``observer``, and change nothing else."""

    def count_observer(change: int) -> None:
        with state.lock:
            state.observers_running += change
            _switch_to(_need_of(state.options))

    token = state.observer.set(observer)
    try:
        count_observer(+1)
        yield
    finally:
        count_observer(-1)
        state.observer.reset(token)


def check(need: Need | None = None) -> None:
    """Raise ``UnsupportedTorchError`` if a needed seam differs; by default, any."""
    for seam in _seams():
        is_needed = need is None or seam.need & need
        if is_needed and not seam.is_patched and (difference := seam.difference()):
            raise _unsupported(f"{seam.target.replace(':', '.')} {difference}")


def something_is_compiled() -> bool:
    """Say whether Dynamo holds compiled code, which no later patch can change."""
    convert_frame = sys.modules.get("torch._dynamo.convert_frame")
    tracker = getattr(convert_frame, "output_codes", None)
    return any(code() is not None for code in getattr(tracker, "seen", ()))


@contextmanager
def _leaving_cuda_forkable() -> Iterator[None]:
    """Importing Inductor may ask the driver for a GPU, which bars CUDA after a fork."""
    if _ASK_NVML in os.environ:
        yield
        return
    os.environ[_ASK_NVML] = "1"
    try:
        yield
    finally:
        del os.environ[_ASK_NVML]


def _need_of(options: Options | None) -> Need:
    if options is None:
        return Need(0)
    need = Need.APPLIED
    if options.replace_dp:
        need |= Need.REPLACE_DP
    # Inductor compiles a backward at its first use, which may be yet to come.
    was_peak = any(seam.is_patched for seam in _seams() if seam.need == Need.PEAK)
    if options.plans_peak or was_peak:
        need |= Need.PEAK
    if options.follows_steps:
        need |= Need.STEP
    if options.memory_limit is not None:
        need |= Need.BLOCKS | Need.TRACED_BLOCKS
    if options.compile:
        need |= Need.COMPILE
    if options.memory_limit is not None and not (options.compile or state.has_compiled):
        need &= ~FOR_THE_COMPILER
    return need


def _listen(is_wanted: bool) -> None:
    # Imported late, so that a missing seam is reported by check() and not by an import.
    from .step_events import listen

    listen(is_wanted)


def _find_regions(options: Options | None) -> None:
    from .module_calls import begin

    begin(options)


def _switch_to(need: Need) -> None:
    if state.observers_running:
        need |= Need.OBSERVED
    check(need)
    from .loading import prepare

    prepare(Need.BLOCKS in need)
    for seam in _seams():
        if seam.need & need:
            seam.patch()
        else:
            seam.restore()


def _seams() -> list[Seam]:
    try:
        from .table import SEAMS
    except ImportError as error:
        raise _unsupported(str(error)) from error
    return [seam for seam in SEAMS if seam.applies]


def _unsupported(cause: str) -> UnsupportedTorchError:
    return UnsupportedTorchError(
        f"torch_overlay cannot patch PyTorch {torch.__version__}: {cause}. Releases "
        f"{SUPPORTED_RELEASES} are supported. Nothing was changed."
    )

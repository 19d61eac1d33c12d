"""Turning the overlay on and off."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ._options import checked_options
from ._report.status import ledger, Status


# The hooks are imported on use: they import the partitioner, which takes seconds.


def apply(*, replace_dp: bool = True) -> None:
    """Patch PyTorch's partitioner, in every thread, until ``revert()``.

    ``replace_dp`` makes the overlay's solver serve ``"dp"``, the default, and
    ``"dynamic_memory_budget_dp"`` as well as ``"dp_knapsack_sliding_hirschberg"``.

    Applying again replaces the options. If this raises, nothing has changed.
    """
    from ._hooks import install

    install.install(checked_options(replace_dp))


def revert() -> None:
    """Restore stock PyTorch and clear ``status()``. Compiled code keeps its plans."""
    if ledger.options is not None:
        from ._hooks import install

        install.uninstall()


@contextmanager
def applied(**options: Any) -> Iterator[None]:
    """Apply the overlay within a block, then return to the state before it."""
    from ._hooks import install

    before = ledger.options
    apply(**options)
    try:
        yield
    finally:
        if before is None:
            revert()
        else:
            install.install(before)


def status() -> Status:
    """Return a snapshot of the overlay's state and of each graph it has planned."""
    return ledger.snapshot()

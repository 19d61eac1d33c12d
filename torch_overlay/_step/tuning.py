"""Telling when kernels are being timed, which takes memory that is not the step's."""

from torch._dynamo.utils import counters


def benchmarks_run() -> int:
    """Return a count that changes whenever Inductor times something."""
    counts = counters.get("inductor", {}).items()
    return sum(count for name, count in counts if name.startswith("benchmarking."))

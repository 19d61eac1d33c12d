"""What CUDA's allocator is, and what it holds that no tensor can have."""

import os
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch._dynamo.utils import counters


# An expandable segment is mapped in pages of this size, by its pool.
PAGE_BYTES = {"small": 2 * 2**20, "large": 20 * 2**20}


def backend() -> str:
    # This also answers while CUDA is being initialized, and on a build without it.
    has_cuda = hasattr(torch._C, "_cuda_getAllocatorBackend")
    return torch.cuda.get_allocator_backend() if has_cuda else "native"


def is_capturing() -> bool:
    """Say whether what runs now is being recorded into a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def tuning_bytes(device: torch.device) -> int:
    """Inductor times a new kernel beside a buffer that flushes the GPU's cache."""
    is_cuda = device.type == "cuda" and torch.cuda.is_initialized()
    return torch.cuda.get_device_properties(device).L2_cache_size if is_cuda else 0


def benchmarks_run() -> int:
    """Return a count that changes when Inductor times a kernel, which takes memory."""
    counts = counters.get("inductor", {}).items()
    return sum(count for name, count in counts if name.startswith("benchmarking."))


def workspace_bytes(device: torch.device) -> int:
    """Return what cuBLAS takes for its matmuls, which each CUDA graph takes anew."""
    if device.type != "cuda" or not torch.cuda.is_initialized():
        return 0
    is_recent = torch.cuda.get_device_capability(device) >= (9, 0)
    usual = ":4096:8" if is_recent else ":4096:2:16:8"
    given = re.findall(r":(\d+):(\d+)", os.getenv("CUBLAS_WORKSPACE_CONFIG") or usual)
    return sum(1024 * int(size) * int(count) for size, count in given)


def workspace_to_come(device: torch.device) -> int:
    """Return what cuBLAS has yet to take for autograd's thread, as it does for each."""
    if not (size := workspace_bytes(device)) or backend() != "native":
        return 0
    segments = (s for s in torch.cuda.memory_snapshot() if s["device"] == device.index)
    blocks = (b for s in segments for b in s["blocks"] if b["state"] != "inactive")
    return 0 if sum(each["requested_size"] == size for each in blocks) > 1 else size


def is_out_of_memory(error: BaseException | None) -> bool:
    """The CPU's allocator raises a plain RuntimeError."""
    is_cpus = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return is_cpus or isinstance(error, (torch.OutOfMemoryError, MemoryError))


def asleep_bytes(device: torch.device) -> int:
    """Return the least that is reserved and not on the device.

    vLLM's sleep mode unmaps its pool, and PyTorch goes on counting it.
    """
    free, total = torch.cuda.mem_get_info(device)
    return max(torch.cuda.memory_reserved(device) - (total - free), 0)


def unusable_bytes(device: torch.device) -> int:
    """Return the free bytes that the allocator could not give back to the device.

    Before it runs out of memory, it gives back all other cached blocks.
    """
    segments = torch.cuda.memory_snapshot()
    return sum(_stranded(each) for each in segments if each["device"] == device.index)


def _stranded(segment: Mapping[str, Any]) -> int:
    page = segment["total_size"]
    if segment["is_expandable"]:
        page = PAGE_BYTES[segment["segment_type"]]
    # A CUDA graph's pool keeps all of its memory.
    is_private = any(segment["segment_pool_id"])
    stranded = end = 0
    for block in segment["blocks"]:
        start, end = end, end + block["size"]
        if block["state"] == "inactive":
            whole_pages = max(end // page + -start // page, 0)
            stranded += block["size"] - (0 if is_private else whole_pages * page)
    return stranded

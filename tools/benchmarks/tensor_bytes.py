"""Every tensor byte on a device, counted without the overlay and without a profiler.

On the CPU, ``tensor_bytes.c`` is loaded under PyTorch's allocator, with Linux and gcc.
"""

import ctypes
import gc
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch


def counter_variables(folder: str | Path) -> dict[str, str]:
    """Build the counter in this folder, and return the variables that load it."""
    library, source = f"{folder}/count.so", Path(__file__).with_suffix(".c")
    subprocess.run(
        ["gcc", "-O2", "-shared", "-fPIC", "-o", library, source], check=True
    )
    return {"LD_PRELOAD": library, "KINETO_LOG_LEVEL": "6"}


def restart_with_the_counter() -> None:
    if hasattr(ctypes.CDLL(None), "take_peak_tensor_bytes"):
        return
    with tempfile.TemporaryDirectory() as folder:
        variables = {**os.environ, **counter_variables(folder)}
        sys.exit(subprocess.run([sys.executable, *sys.argv], env=variables).returncode)


def take_peak(device: str = "cpu") -> int:
    """Return the most that was live since the last call."""
    if device == "cuda":
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return peak
    take = ctypes.CDLL(None).take_peak_tensor_bytes
    take.restype = ctypes.c_long
    return take()


def start_afresh(device: str = "cpu") -> None:
    gc.collect()
    take_peak(device)

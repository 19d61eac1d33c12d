"""Turning a share of a device, or "auto", into bytes."""

import os
from fractions import Fraction
from pathlib import Path

import torch

from .allocator import asleep_bytes, PAGE_BYTES


# "auto" leaves this share to fragmentation, and to memory that is not tensors.
ALLOWANCE = Fraction(1, 10)
# It is rounded down to this share of the device, so that runs find the same plans.
_GRAIN = Fraction(1, 64)
# Of a GPU, what even a careful allocator wastes. Of the host, what is never pinned.
_LEAST_WASTE, HOST_RESERVE = Fraction(1, 32), Fraction(1, 16)


def limit_in_bytes(
    limit: int | str, device: torch.device, may_sleep: bool = False
) -> int:
    if isinstance(limit, int):
        return limit
    total, ours = _cpu_bytes() if device.type == "cpu" else _gpu_bytes(device)
    if may_sleep and device.type == "cuda":
        ours = min(ours, torch.cuda.mem_get_info(device)[0] + _awake_bytes(device))
    if limit != "auto":
        if size := int(total * Fraction(limit.removesuffix("%")) / 100):
            return size
        raise ValueError(f"memory_limit {limit!r} of {device} rounds to no bytes")
    return automatic_limit(total, ours)


def automatic_limit(total: int, ours: int) -> int:
    """Return what "auto" is on a device of which the process can have ``ours``."""
    grain = int(total * _GRAIN) or 1
    allowed = int(ours * (1 - ALLOWANCE))
    return allowed // grain * grain or allowed


def host_bytes() -> int:
    """Return this process's share of what is free on the host."""
    return _cpu_bytes()[1] - _own_bytes(Path("/"))


def host_spare() -> int:
    """Return what this process may yet pin. The system needs the rest."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return host_bytes() - int(HOST_RESERVE * _cpu_bytes()[0]) // ranks


def card_bytes(device: torch.device) -> int:
    """Return what this process's tensors can take before a GPU runs out."""
    ours = _gpu_bytes(device)[1]
    return ours - max(int(_LEAST_WASTE * ours), PAGE_BYTES["large"])


def _own_bytes(root: Path) -> int:
    own = _sizes(root / "proc/self/status")
    return own.get("RssAnon", own["VmRSS"])


def _awake_bytes(device: torch.device) -> int:
    return torch.cuda.memory_reserved(device) - asleep_bytes(device)


def _gpu_bytes(device: torch.device) -> tuple[int, int]:
    """Return the device's size, and what this process can have of it."""
    module = torch.get_device_module(device)
    if hasattr(module, "recommended_max_memory"):  # MPS shares the machine's memory
        return (total := module.recommended_max_memory()), total
    if not hasattr(module, "mem_get_info"):
        raise ValueError(
            f"memory_limit must be a size on {device.type}, such as '12GiB'"
        )
    free, total = module.mem_get_info(device)
    fraction = getattr(module, "get_per_process_memory_fraction", lambda _: 1)(device)
    return total, min(free + module.memory_reserved(device), int(fraction * total))


def _cpu_bytes(root: Path = Path("/")) -> tuple[int, int]:
    """A container's limit stands for the machine's size. Ranks share what is free."""
    if not (root / "proc/meminfo").exists():
        raise ValueError(
            "memory_limit can be a share or 'auto' on the CPU only under Linux. "
            "Give a size, such as '12GiB'."
        )
    machine = _sizes(root / "proc/meminfo")
    total, free = machine["MemTotal"], machine["MemAvailable"]
    for limit, used in _group_limits(root):
        total, free = min(total, limit), min(free, limit - used)
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return total, max(free, 0) // ranks + _own_bytes(root)


def _sizes(path: Path) -> dict[str, int]:
    rows = (line.split() for line in path.read_text().splitlines())
    return {r[0].rstrip(":"): int(r[1]) * 1024 for r in rows if r[-1:] == ["kB"]}


def _group_limits(root: Path) -> list[tuple[int, int]]:
    """Return the limit of each control group above us, and what it cannot reclaim."""
    limits = []
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        name, used = ("memory.max", "anon")
        if controllers:
            name, used = ("memory.limit_in_bytes", "total_rss")
        for part in (Path(group), *Path(group).parents):
            folder = root / "sys/fs/cgroup" / controllers / str(part).lstrip("/")
            text = (folder / name).read_text() if (folder / name).exists() else ""
            if text.strip().isdigit():
                stat = folder / "memory.stat"
                words = stat.read_text().split() if stat.exists() else []
                counts = dict(zip(words[::2], words[1::2]))
                limits.append((int(text), int(counts.get(used, 0))))
    return limits

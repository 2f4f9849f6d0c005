"""Detecting the CPUs, memory and GPUs of this machine, or of this container.

`root` is the root of the file system, so that a test can supply its own /proc, /sys and /dev.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from miniserve.worker.gpus import gpu_ids


def detect(root: Path = Path("/")) -> dict[str, float]:
    """The resources that this process may use. A resource that it has none of is left out."""
    cpu_limits: list[float] = [_usable_cores()]
    memory_limits: list[float] = [psutil.virtual_memory().total]
    for cgroup in _own_cgroups(root):
        # Each list of names has cgroup version 2's file, and then version 1's.
        bandwidth = _read_numbers(cgroup, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        match bandwidth:
            case [quota, period] if quota > 0:  # No limit is written as "max" or as -1.
                cpu_limits.append(quota / period)
        memory_limits += _read_numbers(cgroup, "memory.max", "memory.limit_in_bytes")
    resources = {"CPU": min(cpu_limits), "memory": min(memory_limits), "GPU": len(gpu_ids(root))}
    return {name: amount for name, amount in resources.items() if amount}


def free_memory_share(root: Path = Path("/")) -> float:
    """The share of the memory that is still available, under the tightest limit."""
    memory = psutil.virtual_memory()
    shares = [memory.available / memory.total]
    for cgroup in _own_cgroups(root):
        limits = _read_numbers(cgroup, "memory.max", "memory.limit_in_bytes")
        usages = _read_numbers(cgroup, "memory.current", "memory.usage_in_bytes")
        if limits and usages:
            shares.append(1 - (usages[0] - _cached_bytes(cgroup)) / limits[0])
    return float(min(shares))


def _cached_bytes(cgroup: Path) -> int:
    """The file pages that the kernel would reclaim before it killed a process."""
    with contextlib.suppress(OSError):
        statistics = dict(
            line.split() for line in (cgroup / "memory.stat").read_text().splitlines()
        )
        prefix = "total_" if "total_inactive_file" in statistics else ""  # As in version 1.
        return sum(
            int(statistics.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive")
        )
    return 0


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _own_cgroups(root: Path) -> Iterator[Path]:
    """The folders of this process's cgroups, and of their ancestors, whose limits also apply."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own = Path(path.lstrip("/"))
            for controller in controllers.split(","):  # Version 2 has one tree, with no name.
                for cgroup in (own, *own.parents):
                    yield root / "sys/fs/cgroup" / controller / cgroup


def _read_numbers(folder: Path, *file_names: str) -> list[float]:
    """The numbers in these files. A file that is missing or holds other words is skipped."""
    numbers: list[float] = []
    for name in file_names:
        with contextlib.suppress(OSError, ValueError):
            numbers += [float(word) for word in (folder / name).read_text().split()]
    return numbers

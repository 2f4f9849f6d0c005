"""What this machine, or this container, has to offer."""

import contextlib
import os
import re
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

import psutil

_DEVICE = re.compile(r"[0-9]|GPU-|MIG-")


def detect(root: Path = Path("/")) -> dict[str, float]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cpus: list[float] = [cores or 1]
    memory: list[float] = [psutil.virtual_memory().total]
    for group in _own_groups(root):
        # Version 2's files, then version 1's. No limit is written as "max" or as -1.
        quota = _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0] > 0:
            cpus.append(quota[0] / quota[1])
        memory += _numbers(group, "memory.max", "memory.limit_in_bytes")
    found = {"CPU": min(cpus), "memory": min(memory), "GPU": len(gpu_ids(root))}
    return {name: amount for name, amount in found.items() if amount}


def gpu_ids(root: Path = Path("/")) -> list[str]:
    """The devices that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        # As in CUDA, the list ends at the first entry that names no device.
        return list(takewhile(_DEVICE.match, map(str.strip, visible.split(","))))
    # Counting device files leaves CUDA untouched, which a process that forks must.
    return [str(index) for index, _ in enumerate((root / "dev").glob("nvidia[0-9]*"))]


def _own_groups(root: Path) -> Iterator[Path]:
    """A limit on any group above this process's own also binds it."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own = Path(path.lstrip("/"))
            for name in controllers.split(","):  # Version 2 has one tree, with no name.
                yield from (root / "sys/fs/cgroup" / name / one for one in (own, *own.parents))


def _numbers(folder: Path, *names: str) -> list[float]:
    found: list[float] = []
    for name in names:
        with contextlib.suppress(OSError, ValueError):
            found += [float(word) for word in (folder / name).read_text().split()]
    return found

"""What this machine, or this container, has to offer."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def detect(cgroup: Path = _CGROUP) -> dict[str, float]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cpus: list[float] = [cores or 1]
    memory: list[float] = [psutil.virtual_memory().total]
    for folder in _own_groups(cgroup):
        # Version 2 first, then version 1. No limit is written as "max" or as -1.
        for quota in (
            _numbers(folder / "cpu.max"),
            _numbers(folder / "cpu/cpu.cfs_quota_us") + _numbers(folder / "cpu/cpu.cfs_period_us"),
        ):
            if len(quota) == 2 and quota[0] > 0:
                cpus.append(quota[0] / quota[1])
        memory += _numbers(folder / "memory.max") + _numbers(
            folder / "memory/memory.limit_in_bytes"
        )
    found = {"CPU": min(cpus), "memory": min(memory), "GPU": len(gpu_ids())}
    return {name: amount for name, amount in found.items() if amount}


def gpu_ids() -> list[str]:
    """The devices that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name.strip() for name in visible.split(",") if name.strip() not in ("", "-1")]
    # Counting device files leaves CUDA untouched, which a process that forks must.
    return [str(index) for index, _ in enumerate(Path("/dev").glob("nvidia[0-9]*"))]


def _own_groups(root: Path) -> Iterator[Path]:
    """A limit on any group above this process's own also binds it."""
    yield root
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            if line.startswith("0::/"):
                own = Path(line.removeprefix("0::/"))
                yield from (root / folder for folder in (own, *own.parents))


def _numbers(path: Path) -> list[float]:
    try:
        return [float(word) for word in path.read_text().split()]
    except (OSError, ValueError):
        return []

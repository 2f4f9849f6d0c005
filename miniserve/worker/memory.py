"""Measuring the memory of the replicas that have a `max_replica_memory`.

A replica's memory is the proportional set size (PSS) of its process and all its descendants. PSS
divides a shared page among the processes that share it, so a fork adds only what it really uses.
macOS has no PSS, so there it is the resident set size (RSS).

`policy/memory.py` decides what a size means.
"""

import contextlib
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple, NoReturn

import anyio
import anyio.to_thread
import psutil

from miniserve.policy.memory import Lineage, MemoryBudget

_INTERVAL_S = 1.0
# On a node where measuring is slow, the interval grows so that it takes this share of one core.
_MAX_CPU_SHARE = 0.02
_MEBIBYTE = 2**20


class MemoryFindings(NamedTuple):
    """Sentences for the fields of `ReplicaReport` that have these names."""

    memory_excess: str = ""
    memory_warning: str = ""


class MemoryWatch:
    """Measures all the limited replicas of a node together, because that takes one process scan."""

    def __init__(self) -> None:
        self.guards: dict[int, MemoryGuard] = {}
        """By process id, those of the replicas that are to be measured."""
        self._lineages: defaultdict[tuple[str, int], Lineage] = defaultdict(Lineage)

    def lineage(self, version: str, limit: int) -> Lineage:
        return self._lineages[version, limit]

    async def run(self) -> NoReturn:
        interval_s = _INTERVAL_S
        while True:
            await anyio.sleep(interval_s)
            if not self.guards:
                continue
            guards = dict(self.guards)
            thresholds = {pid: guard.budget.allowed for pid, guard in guards.items()}
            sizes, cpu_s = await anyio.to_thread.run_sync(_measure_and_time, thresholds)
            for pid, size in sizes.items():
                if self.guards.get(pid) is guards[pid]:
                    guards[pid].on_size(size)
            interval_s = max(_INTERVAL_S, cpu_s / _MAX_CPU_SHARE)


class MemoryGuard:
    """Applies one limit to one replica until `close`, and calls `on_change` with new findings."""

    def __init__(
        self,
        watch: MemoryWatch,
        pid: int,
        version: str,
        limit: int,
        on_change: Callable[[MemoryFindings], None],
    ) -> None:
        self.budget = MemoryBudget(limit, watch.lineage(version, limit), anyio.current_time())
        self._watch = watch
        self._pid = pid
        self._on_change = on_change
        self._findings = MemoryFindings()
        watch.guards[pid] = self

    def close(self) -> None:
        self._watch.guards.pop(self._pid, None)

    def measure_fresh_replica(self) -> None:
        """Measure at once, so that no call has added to the size yet."""
        for size in measure({self._pid: self.budget.limit}).values():
            self.budget.on_ready(size)
            self.on_size(size)

    def on_size(self, size: int) -> None:
        self.budget.on_size(size, anyio.current_time())
        if self.budget.is_exceeded:
            self.close()
        findings = self._describe(size)
        if findings != self._findings:
            self._findings = findings
            self._on_change(findings)

    def _describe(self, size: int) -> MemoryFindings:
        budget = self.budget
        limit = f"max_replica_memory ({_in_mebibytes(budget.limit)})"
        if budget.is_exceeded:
            return MemoryFindings(f"It uses {_in_mebibytes(size)}, which is over {limit}.")
        if budget.need is None:
            return MemoryFindings()
        warning = (
            f"A fresh replica needs {_in_mebibytes(budget.need)}, so {limit} is too low. This one "
            f"is kept until it uses {_in_mebibytes(budget.allowed)}. Raise the limit."
        )
        return MemoryFindings(memory_warning=warning)


def measure(thresholds: Mapping[int, float]) -> dict[int, int]:
    """The bytes that each process uses, with its descendants. Empty if they cannot be listed.

    A size that is not above the process's threshold may be overstated. It is then the RSS, which
    is never below the PSS. The kernel keeps count of the RSS, but walks every page for the PSS.
    """
    sizes = {}
    for pid, family in find_families(list(thresholds)).items():
        sizes[pid] = _resident_size(family)
        if sizes[pid] > thresholds[pid]:
            sizes[pid] = size_of(family)
    return sizes


def find_families(pids: list[int]) -> dict[int, list[int]]:
    """Each process, followed by its descendants. Empty if they cannot be listed."""
    if not pids:
        return {}
    try:
        children = _children_by_parent()
    except OSError:  # The worker has no descriptor left to read with.
        return {}
    families = {}
    for pid in pids:
        family = [pid]
        for member in family:
            family += children.pop(member, [])
        families[pid] = family
    return families


def size_of(pids: list[int]) -> int:
    if sys.platform != "linux":
        return _resident_size(pids)
    return _total(pids, lambda process: process.memory_full_info().pss)


def _resident_size(pids: list[int]) -> int:
    return _total(pids, lambda process: process.memory_info().rss)


def proportional_size(pid: int) -> int:
    """The PSS of one process, on Linux. It is 0 if the process has ended."""
    return size_of([pid])


def _measure_and_time(thresholds: Mapping[int, float]) -> tuple[dict[int, int], float]:
    began_at = time.thread_time()
    sizes = measure(thresholds)
    return sizes, time.thread_time() - began_at


def _children_by_parent() -> dict[int, list[int]]:
    children = defaultdict(list)
    for process in psutil.process_iter(["ppid"]):
        children[process.info["ppid"]].append(process.pid)
    return children


def _total(pids: list[int], read_bytes: Callable[[psutil.Process], int]) -> int:
    total = 0
    for pid in pids:
        with contextlib.suppress(psutil.Error, OSError):  # It may have exited since the scan.
            total += read_bytes(psutil.Process(pid))
    return total


def _in_mebibytes(size: float) -> str:
    return f"{size / _MEBIBYTE:,.0f} MiB"

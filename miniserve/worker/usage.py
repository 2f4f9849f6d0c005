"""Measuring the memory and the CPU of every replica, for people to look at.

Both include the replica's descendants, and memory is the PSS, as in `memory.py`. A replica whose
own process has not changed is measured only now and then, so that an idle node stays idle.
"""

import contextlib
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NoReturn

import anyio
import anyio.to_thread
import psutil

from miniserve.wire.messages import ReplicaUsage, UsageReport
from miniserve.worker import memory

_INTERVAL_S = 1.0
_IDLE_INTERVAL_S = 15
"""Only a descendant can have changed meanwhile."""
# On a node where measuring is slow, the interval grows so that it takes this share of one core.
_MAX_CPU_SHARE = 0.005


@dataclass
class _Measured:
    """The last measurement of one replica."""

    pid: int
    at: float = -math.inf
    cpu_s: float = 0
    own_state: object = None
    """The CPU time and the RSS of the replica's own process, which are cheap to read."""
    usage: ReplicaUsage | None = None


class UsageWatch:
    def __init__(self) -> None:
        self._measured: dict[str, _Measured] = {}

    def full_report(self) -> UsageReport:
        """For a controller that knows nothing yet."""
        usages = {name: one.usage for name, one in self._measured.items() if one.usage}
        return UsageReport(replicas=usages)

    async def run(
        self, find_pids: Callable[[], Mapping[str, int]], send: Callable[[UsageReport], None]
    ) -> NoReturn:
        """`find_pids` gives the process of each replica, by the replica's id."""
        cpu_s = 0.0
        while True:
            await anyio.sleep(max(_INTERVAL_S, cpu_s / _MAX_CPU_SHARE))
            self._follow(find_pids())
            if not self._measured:
                continue
            changed, cpu_s = await anyio.to_thread.run_sync(_measure_and_time, self._measured)
            if changed:
                send(UsageReport(replicas=changed))

    def _follow(self, pids: Mapping[str, int]) -> None:
        earlier = self._measured
        self._measured = {}
        for replica_id, pid in pids.items():
            is_known = replica_id in earlier and earlier[replica_id].pid == pid
            self._measured[replica_id] = earlier[replica_id] if is_known else _Measured(pid)


def _measure_and_time(replicas: Mapping[str, _Measured]) -> tuple[dict[str, ReplicaUsage], float]:
    """Return the usages that have changed, and the CPU time that finding them took."""
    began_at = time.thread_time()
    due = {replica_id: one for replica_id, one in replicas.items() if _is_due(one)}
    families = memory.find_families([one.pid for one in due.values()])
    changed = {}
    for replica_id, measured in due.items():
        earlier = measured.usage
        if measured.pid in families:
            _measure(measured, families[measured.pid])
        if measured.usage is not None and measured.usage != earlier:
            changed[replica_id] = measured.usage
    return changed, time.thread_time() - began_at


def _is_due(measured: _Measured) -> bool:
    try:
        process = psutil.Process(measured.pid)
        own_state = (process.cpu_times(), process.memory_info().rss)
    except (psutil.Error, OSError):
        return False
    has_changed = own_state != measured.own_state
    measured.own_state = own_state
    was_busy = measured.usage is None or measured.usage.cpu > 0
    return has_changed or was_busy or time.monotonic() - measured.at > _IDLE_INTERVAL_S


def _measure(measured: _Measured, family: list[int]) -> None:
    cpu_s = 0.0
    for pid in family:
        with contextlib.suppress(psutil.Error, OSError):  # It may have exited since the scan.
            times = psutil.Process(pid).cpu_times()
            cpu_s += times.user + times.system + times.children_user + times.children_system
    size = memory.size_of(family)
    now = time.monotonic()
    cores = max(0, cpu_s - measured.cpu_s) / (now - measured.at)
    measured.at = now
    measured.cpu_s = cpu_s
    if size:
        measured.usage = ReplicaUsage(memory_bytes=size, cpu=round(cores, 2))

"""Measuring how many cores a replica's process uses."""

import time
from typing import NamedTuple

import psutil

_MIN_INTERVAL_S = 0.25
"""The kernel counts CPU time in ticks, so a much shorter interval would exaggerate the use."""


class _Reading(NamedTuple):
    taken_at: float
    cpu_s: float


class CPUMeter:
    """Samples the CPU use of one process, beginning when the meter is created."""

    def __init__(self, pid: int | None) -> None:
        self._pid = pid
        self._process: psutil.Process | None = None
        self._last = self._read()

    def sample_cores(self) -> float:
        """The mean number of cores in use since the last reading, or zero if that is unknown."""
        reading = self._read()
        if reading is None:
            return 0.0
        last = self._last or reading
        self._last = reading
        interval_s = max(_MIN_INTERVAL_S, reading.taken_at - last.taken_at)
        return round((reading.cpu_s - last.cpu_s) / interval_s, 3)

    def _read(self) -> _Reading | None:
        """None if the process has ended, or if the worker has no descriptor left to read with."""
        try:
            if self._process is None:
                self._process = psutil.Process(self._pid)
            times = self._process.cpu_times()
        except (psutil.Error, OSError):
            return None
        cpu_s = times.user + times.system + times.children_user + times.children_system
        return _Reading(time.monotonic(), cpu_s)

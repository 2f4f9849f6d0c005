"""Measuring how many cores a replica's process uses."""

import time

import psutil

_MIN_INTERVAL_S = 0.25
"""The kernel counts CPU time in ticks, so a much shorter interval would exaggerate the use."""


class CPUMeter:
    """Samples the CPU use of one process. The constructor raises psutil.Error if it has ended."""

    def __init__(self, process: psutil.Process) -> None:
        self._process = process
        self._sampled_at = time.monotonic()
        self._cpu_s = self._read_cpu_seconds()

    def sample_cores(self) -> float:
        """The mean number of cores in use since the last sample. Zero if the process has ended."""
        now = time.monotonic()
        try:
            cpu_s = self._read_cpu_seconds()
        except psutil.Error:
            return 0.0
        interval_s = max(_MIN_INTERVAL_S, now - self._sampled_at)
        cores = (cpu_s - self._cpu_s) / interval_s
        self._sampled_at = now
        self._cpu_s = cpu_s
        return round(cores, 3)

    def _read_cpu_seconds(self) -> float:
        times = self._process.cpu_times()
        return times.user + times.system + times.children_user + times.children_system

"""The counters of one deployment for /metrics, with its canaries' calls included.

A canary's `Traffic` ends with the canary, and a revision's statistics with the revision. A counter
must not fall, so these are kept apart from both.
"""

from collections.abc import Mapping

from miniserve.controller.call_stats import CallStats
from miniserve.controller.histogram import Histogram
from miniserve.wire.messages import DeploymentLoad

KEPT_VERSIONS = 5
"""Each version is about twenty series. A rollout has two versions, or three if it is replaced."""


class Totals:
    """Every call that has ended, in all and by the application's version."""

    def __init__(self) -> None:
        self.calls = CallStats()
        self.queue_waits = Histogram()
        self.shed = 0
        self.abandoned = 0
        self.by_version: dict[str, CallStats] = {}
        """The calls that reached a replica, without queueing. The least recently used is first."""

    def add(self, load: DeploymentLoad, app_versions: Mapping[str, str | None]) -> None:
        """Count a router's report. `app_versions` has an entry for each of its revisions."""
        self.calls.add(load.statuses, load.latencies, load.latency_s)
        self.queue_waits.add(load.waits, load.wait_s)
        self.shed += load.shed
        self.abandoned += load.abandoned
        for part in load.revisions:
            version = app_versions[part.version]
            if version is None:
                continue
            calls = self.by_version.pop(version, None) or CallStats()
            calls.add(part.statuses, part.service_times, part.service_s)
            self.by_version[version] = calls
        while len(self.by_version) > KEPT_VERSIONS:
            del self.by_version[next(iter(self.by_version))]

"""/metrics: miniserve's own figures, and those that replicas record with `miniserve.metrics`.

The figures are copied from the controller on its loop, and then rendered in a thread.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

import anyio.to_thread
from starlette.responses import Response

from miniserve.controller.admin.deployment_status import ShownReplicaState, shown_replica_state
from miniserve.controller.admin.routing import route
from miniserve.controller.call_stats import CallStats
from miniserve.controller.core import Controller
from miniserve.controller.histogram import Histogram
from miniserve.controller.records import AppRecord, Replica
from miniserve.controller.rollout.deployment import Deployment
from miniserve.controller.rollout.problems import ProblemKind
from miniserve.controller.rollout.version_ids import app_version
from miniserve.controller.telemetry import MetricFamily
from miniserve.controller.totals import Totals
from miniserve.wire.messages import LATENCY_BUCKETS, NO_CANARY, ReplicaLoad

if TYPE_CHECKING:
    from prometheus_client import Metric

MetricType = Literal["counter", "gauge", "histogram"]

# Prometheus stores a series for each bucket, so only some of LATENCY_BUCKETS are shown.
_SHOWN_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
# The endings that a metric of each type adds to its name on the page.
_SUFFIXES: dict[MetricType, list[str]] = {
    "counter": ["_total"],
    "gauge": [""],
    "histogram": ["", "_bucket", "_count", "_sum"],
}
# Each name gets the prefix "miniserve_".
_OWN_METRICS: dict[str, tuple[MetricType, str]] = {
    "requests": ("counter", "Requests and handle calls that have ended, by status."),
    "errors": ("counter", "Requests and handle calls that ended with 5xx or 408."),
    "requests_shed": ("counter", "Calls that a queue refused because of overload."),
    "requests_abandoned": ("counter", "Calls whose clients gave up after waiting in a queue."),
    "problems": ("gauge", "The problems that the status lists, by kind."),
    "request_duration_seconds": ("histogram", "From arrival to the end, queue wait included."),
    "queue_wait_seconds": ("histogram", "From arrival until sent to a replica."),
    "requests_running": ("gauge", "Requests that replicas are working on."),
    "requests_queued": ("gauge", "Requests that wait for a replica."),
    "replicas": ("gauge", "Replicas, by state."),
    "target_replicas": ("gauge", "How many replicas are wanted."),
    "replica_starts": ("counter", "Replicas that were started, whether or not they came up."),
    "replica_memory_bytes": ("gauge", "The PSS of a replica's process and its descendants."),
    "replica_cpu_cores": ("gauge", "The cores that those processes use."),
    "replica_requests_running": ("gauge", "Requests that a replica is working on."),
    "replica_oldest_request_seconds": ("gauge", "How long it has had the oldest of those."),
    "version_requests": ("counter", "Calls that have ended at a replica, by version."),
    "version_errors": ("counter", "Calls that ended at a replica with 5xx or 408, by version."),
    "version_service_seconds": ("histogram", "A call's time at a replica, by version."),
    "version_replicas": ("gauge", "Replicas that are serving, by version."),
    "nodes": ("gauge", "Nodes that are connected."),
    "metric_clashes": ("gauge", "Replicas whose metric is left out, as its name has another type."),
}


class _Sample(NamedTuple):
    """One line of one of miniserve's own metrics."""

    metric: str
    """A key of _OWN_METRICS."""
    suffix: str
    labels: dict[str, str]
    value: float


class Prometheus:
    """The route /metrics."""

    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._cluster = controller.cluster

    @route("GET", "/metrics")
    async def metrics(self) -> Response:
        """Metrics, in Prometheus's text format."""
        page = _Page(self._own_families() + self._user_families())
        text = await anyio.to_thread.run_sync(page.render)
        return Response(text, media_type="text/plain; version=0.0.4")

    def _own_families(self) -> list[MetricFamily]:
        connected = sum(1 for node in self._cluster.nodes.values() if node.channel)
        samples = [_Sample("nodes", "", {}, connected)]
        for app in self._controller.apps.values():
            with app.containment.guard_view("metrics"):
                app_samples: list[_Sample] = []
                for deployment in app.deployments.values():
                    app_samples += self._samples(deployment)
                samples += app_samples

        families: dict[str, MetricFamily] = {
            name: {"name": f"miniserve_{name}", "type": kind, "help": text, "samples": []}
            for name, (kind, text) in _OWN_METRICS.items()
        }
        for sample in samples:
            family = families[sample.metric]
            family["samples"].append((family["name"] + sample.suffix, sample.labels, sample.value))
        return list(families.values())

    def _samples(self, deployment: Deployment) -> Iterator[_Sample]:
        """The figures of one of an application's own deployments, with its canary's included."""
        app = self._controller.apps[deployment.record.app]
        labels = {"application": app.name, "deployment": deployment.spec.name}
        totals = deployment.totals
        # A series that first appears above zero hides that rise from rate(), so 200 starts at zero.
        statuses = {"200": 0, **totals.calls.statuses}
        for status, count in statuses.items():
            yield _Sample("requests", "_total", labels | {"status": status}, count)
        yield _Sample("errors", "_total", labels, totals.calls.errors)
        yield _Sample("requests_shed", "_total", labels, totals.shed)
        yield _Sample("requests_abandoned", "_total", labels, totals.abandoned)
        yield from _histogram_samples("request_duration_seconds", labels, totals.calls.durations)
        yield from _histogram_samples("queue_wait_seconds", labels, totals.queue_waits)

        sides = [side for side in app.all_deployments if side.spec.name == deployment.spec.name]
        yield _Sample("requests_running", "", labels, sum(side.traffic.running for side in sides))
        yield _Sample("requests_queued", "", labels, sum(side.traffic.queued for side in sides))
        problems = Counter(problem.kind for side in sides for problem in side.problems.current())
        for kind in get_args(ProblemKind):
            yield _Sample("problems", "", labels | {"kind": kind}, problems[kind])
        replicas = [replica for side in sides for replica in side.replicas]
        states = Counter(shown_replica_state(self._cluster, replica) for replica in replicas)
        for state in get_args(ShownReplicaState):
            yield _Sample("replicas", "", labels | {"state": state}, states[state])
        yield _Sample("target_replicas", "", labels, sum(_target(side) for side in sides))
        starts = sum(side.replicas.starts for side in sides)
        yield _Sample("replica_starts", "_total", labels, starts)
        yield from _version_samples(app.record, labels, totals, replicas)
        for side in sides:
            yield from _replica_samples(side, labels)

    def _user_families(self) -> list[MetricFamily]:
        """The users' metrics, oldest replica first, since the first to use a name sets its type."""
        started_at: dict[str, float] = {}
        for node in self._cluster.nodes.values():
            for replica in node.replicas.values():
                started_at[replica.id] = replica.started_at

        reports = self._controller.telemetry.metrics
        families: list[MetricFamily] = []
        for replica_id in sorted(started_at, key=lambda replica_id: started_at[replica_id]):
            families += reports.get(replica_id, [])
        # A gauge ends with its replica. Counters and histograms stay, or their totals would fall.
        for replica_id, reported in reports.items():
            if replica_id not in started_at:
                families += [family for family in reported if family["type"] != "gauge"]
        return families


def _target(deployment: Deployment) -> int:
    """A promotion lowers the stable side's count, and leaves its stored target as it is."""
    if deployment.is_retiring and deployment.record.canary_id != NO_CANARY:
        return 0
    if deployment.count_limit is None:
        return deployment.record.target
    return min(deployment.record.target, deployment.count_limit)


def _replica_samples(deployment: Deployment, labels: dict[str, str]) -> Iterator[_Sample]:
    loads = deployment.traffic.by_replica()
    for replica in deployment.replicas:
        own_labels = labels | {"replica": replica.id}
        load = loads.get(replica.id) or ReplicaLoad()
        yield _Sample("replica_requests_running", "", own_labels, load.running)
        yield _Sample("replica_oldest_request_seconds", "", own_labels, load.oldest_s)
        if replica.usage is not None:
            yield _Sample("replica_memory_bytes", "", own_labels, replica.usage.memory_bytes)
            yield _Sample("replica_cpu_cores", "", own_labels, replica.usage.cpu)


def _version_samples(
    record: AppRecord, labels: dict[str, str], totals: Totals, replicas: list[Replica]
) -> Iterator[_Sample]:
    """A version's series appear with its first replica, so that they start at zero."""
    # Replicas are counted first, since each id costs a hash.
    running_by_revision = Counter(one.version for one in replicas if one.state == "running")
    running: Counter[str] = Counter()
    for revision_version in {replica.version for replica in replicas}:
        version = app_version(record, revision_version)
        if version is not None:
            running[version] += running_by_revision[revision_version]

    for version in sorted({*totals.by_version, *running}):
        version_labels = labels | {"version": version}
        calls = totals.by_version.get(version) or CallStats()
        yield _Sample("version_requests", "_total", version_labels, calls.statuses.total())
        yield _Sample("version_errors", "_total", version_labels, calls.errors)
        yield from _histogram_samples("version_service_seconds", version_labels, calls.durations)
        yield _Sample("version_replicas", "", version_labels, running[version])


def _histogram_samples(
    metric: str, labels: dict[str, str], histogram: Histogram
) -> Iterator[_Sample]:
    totals = list(accumulate(histogram.counts))
    for bound in _SHOWN_BUCKETS:
        total = totals[LATENCY_BUCKETS.index(bound)]
        yield _Sample(metric, "_bucket", labels | {"le": str(float(bound))}, total)
    yield _Sample(metric, "_bucket", labels | {"le": "+Inf"}, totals[-1])
    yield _Sample(metric, "_count", labels, totals[-1])
    yield _Sample(metric, "_sum", labels, histogram.sum_s)


@dataclass
class _Page:
    """A collector for prometheus-client. It holds no live state, so a thread can render it."""

    families: list[MetricFamily]

    def render(self) -> bytes:
        from prometheus_client import generate_latest

        return generate_latest(self)

    def collect(self) -> list["Metric"]:
        """Merge the families of one name. Prometheus refuses a page that gives a name two types."""
        from prometheus_client import Metric

        merged: dict[tuple[str, MetricType], Metric] = {}
        taken_names: set[str] = set()
        clashes: Counter[str] = Counter()
        for family in self.families:
            name = family["name"]
            kind = family["type"]
            if (name, kind) not in merged:
                names_on_page = {name + suffix for suffix in _SUFFIXES[kind]}
                if names_on_page & taken_names:
                    clashes[name] += 1
                    continue
                taken_names.update(names_on_page)
                help_text = family["help"] or "Recorded by an application."
                merged[name, kind] = Metric(name, help_text, kind)
            for sample_name, labels, value in family["samples"]:
                # A replica sends NaN and infinity as text, and one of an earlier release as null.
                number = math.nan if value is None else float(value)
                merged[name, kind].add_sample(sample_name, labels, number)

        clash_gauge = merged["miniserve_metric_clashes", "gauge"]
        for name, count in clashes.items():
            clash_gauge.add_sample(clash_gauge.name, {"name": name}, count)
        return list(merged.values())

"""/metrics: miniserve's own figures, and those that replicas record with `miniserve.metrics`."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import anyio.to_thread
from starlette.responses import Response

from miniserve.controller.admin.deployment_status import REPLICA_STATES, replica_state
from miniserve.controller.admin.routing import route
from miniserve.controller.core import Controller
from miniserve.controller.histogram import Histogram
from miniserve.controller.rollout.deployment import Deployment
from miniserve.wire.messages import LATENCY_BUCKETS

Sample = tuple[str, dict[str, str], float]
Family = dict[str, Any]
"""A name, type, help and samples, as replicas send them."""

# Every bucket is a series to store, so only some of LATENCY_BUCKETS are shown.
_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
_SUFFIXES = {"counter": ["_total"], "gauge": [""], "histogram": ["", "_bucket", "_count", "_sum"]}
_OWN = {
    "requests": ("counter", "Requests and handle calls that have ended, by status."),
    "errors": ("counter", "Requests and handle calls that ended with 5xx or 408."),
    "request_duration_seconds": ("histogram", "From arrival to the end, queue wait included."),
    "queue_wait_seconds": ("histogram", "From arrival until sent to a replica."),
    "requests_running": ("gauge", "Requests that replicas are working on."),
    "requests_queued": ("gauge", "Requests that wait for a replica."),
    "replicas": ("gauge", "Replicas, by state."),
    "target_replicas": ("gauge", "How many replicas are wanted."),
    "replica_starts": ("counter", "Replicas that were started, whether or not they came up."),
    "nodes": ("gauge", "Nodes that are connected."),
    "metric_clashes": ("gauge", "Replicas whose metric is left out, as its name has another type."),
}


class Prometheus:
    def __init__(self, controller: Controller) -> None:
        self._controller = controller

    @route("GET", "/metrics")
    async def metrics(self) -> Response:
        """Metrics, in Prometheus's text format."""
        nodes = self._controller.cluster.nodes.values()
        own = {
            name: {"name": f"miniserve_{name}", "type": kind, "help": text, "samples": []}
            for name, (kind, text) in _OWN.items()
        }
        samples: dict[str, Any] = {name: family["samples"] for name, family in own.items()}
        samples["nodes"].append(("miniserve_nodes", {}, sum(bool(node.channel) for node in nodes)))
        found = []
        for owner in self._controller.apps.values():
            with owner.containment.guard_view("metrics"):
                found += [(one.key, list(self._samples(one))) for one in owner.deployments.values()]
        for (app, deployment), its_samples in found:
            where = {"application": app, "deployment": deployment}
            for name, (suffix, labels, value) in its_samples:
                samples[name].append((f"miniserve_{name}{suffix}", where | labels, value))

        reports = self._controller.telemetry.metrics
        alive = {name: one.started_at for node in nodes for name, one in node.replicas.items()}
        # The oldest replica has the first claim to a name. Gauges end with theirs; counts stay.
        oldest_first = sorted(alive, key=alive.__getitem__)
        theirs = [family for name in oldest_first for family in reports.get(name, ())]
        exited = [family for name in reports if name not in alive for family in reports[name]]
        theirs += [family for family in exited if family["type"] != "gauge"]
        text = await anyio.to_thread.run_sync(_Page([*own.values(), *theirs]).render)
        return Response(text, media_type="text/plain; version=0.0.4")

    def _samples(self, deployment: Deployment) -> Iterator[tuple[str, Sample]]:
        """Each with its family's name, and the suffix that its own name adds to that."""
        traffic, replicas = deployment.traffic, deployment.replicas
        # A series that first appears above zero hides that rise from rate().
        for status, count in {"200": 0, **traffic.calls.statuses}.items():
            yield "requests", ("_total", {"status": status}, count)
        yield "errors", ("_total", {}, traffic.calls.errors)
        yield from (
            ("request_duration_seconds", one) for one in _histogram(traffic.calls.durations)
        )
        yield from (("queue_wait_seconds", one) for one in _histogram(traffic.queue_waits))
        yield "requests_running", ("", {}, traffic.running)
        yield "requests_queued", ("", {}, traffic.queued)
        states = [replica_state(self._controller, one) for one in replicas]
        for state in REPLICA_STATES:
            yield "replicas", ("", {"state": state}, states.count(state))
        yield "target_replicas", ("", {}, deployment.record.target)
        yield "replica_starts", ("_total", {}, replicas.starts)


def _histogram(histogram: Histogram) -> Iterator[Sample]:
    totals = list(accumulate(histogram.counts))
    for bound in _BOUNDS:
        yield "_bucket", {"le": str(float(bound))}, totals[LATENCY_BUCKETS.index(bound)]
    yield "_bucket", {"le": "+Inf"}, totals[-1]
    yield "_count", {}, totals[-1]
    yield "_sum", {}, histogram.sum_s


@dataclass
class _Page:
    """A collector, to prometheus-client. It holds no live state, so a thread can render it."""

    families: list[Family]

    def render(self) -> bytes:
        from prometheus_client import generate_latest

        return generate_latest(self)

    def collect(self) -> list[Any]:
        """One family for each name. Prometheus refuses a whole page that gives one two types."""
        from prometheus_client import Metric

        merged: dict[tuple[str, str], Metric] = {}
        taken: set[str] = set()
        clashes: Counter[str] = Counter()
        for family in self.families:
            name, kind = key = family["name"], family["type"]
            names = {name + suffix for suffix in _SUFFIXES[kind]}
            if key not in merged and not names & taken:
                merged[key] = Metric(name, family["help"] or "Recorded by an application.", kind)
                taken |= names
            if key not in merged:
                clashes[name] += 1
                continue
            for sample in family["samples"]:
                merged[key].add_sample(*sample)
        for name, count in clashes.items():
            report = merged["miniserve_metric_clashes", "gauge"]
            report.add_sample(report.name, {"name": name}, count)
        return list(merged.values())

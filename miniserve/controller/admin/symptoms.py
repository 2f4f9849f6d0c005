"""A deployment's symptoms, in words: it is slow, a call hangs, or a replica's memory keeps growing.

Unlike a problem, a symptom may be normal. `policy/symptoms.py` has the rules.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from miniserve.controller.cluster import Cluster
from miniserve.controller.rollout.application import Application
from miniserve.controller.rollout.deployment import Deployment
from miniserve.controller.slow_requests import own_seconds
from miniserve.policy import symptoms
from miniserve.wire.messages import ReplicaLoad, TimedStep

_RECENT_S = 15
"""The timeline's last seconds are what is being judged, so they are not what is usual."""
_MAX_REPLICAS_OF_A_KIND = 5


class Symptom(NamedTuple):
    kind: Literal["slow", "hanging", "growing"]
    message: str
    replica_id: str | None = None


def find_symptoms(
    cluster: Cluster, app: Application, deployment: Deployment, loads: dict[str, ReplicaLoad]
) -> list[Symptom]:
    found = list(_find_growing(cluster, deployment))[:_MAX_REPLICAS_OF_A_KIND]
    p99_s = deployment.traffic.calls.recent().p99_s
    if p99_s is None and not loads:
        return found
    earlier = [
        point.p99_s
        for point in deployment.traffic.timeline
        if point.p99_s is not None and point.time < cluster.now - _RECENT_S
    ]
    usual_s = symptoms.usual_p99_s(earlier)
    found += list(_find_hanging(loads, usual_s or p99_s))[:_MAX_REPLICAS_OF_A_KIND]
    if p99_s is not None and symptoms.is_slow(p99_s, usual_s):
        message = f"p99 is {p99_s:.3g} s"
        if usual_s is not None:
            message += f", and usually {usual_s:.3g} s"
        found.append(Symptom("slow", f"{message}.{_explain_slowness(cluster, app, deployment)}"))
    return found


def _find_growing(cluster: Cluster, deployment: Deployment) -> Iterator[Symptom]:
    for replica in deployment.replicas.in_state("running"):
        history = cluster.nodes[replica.node_id].memory_histories.get(replica.id)
        growth = history and history.steady_growth(cluster.now)
        if growth and replica.usage:
            message = (
                f"{replica.id} has grown steadily by {growth.added_bytes / 2**20:,.0f} MiB in "
                f"{_in_words(growth.seconds)}, to {replica.usage.memory_bytes / 2**20:,.0f} MiB."
            )
            yield Symptom("growing", message, replica.id)


def _find_hanging(loads: dict[str, ReplicaLoad], usual_s: float | None) -> Iterator[Symptom]:
    for replica_id, load in loads.items():
        if symptoms.looks_stuck(load.unanswered_s, usual_s):
            message = (
                f"{replica_id} has run request {load.unanswered_id} for "
                f"{_in_words(load.unanswered_s)} without an answer. Its stacks show where."
            )
            yield Symptom("hanging", message, replica_id)


def _explain_slowness(cluster: Cluster, app: Application, deployment: Deployment) -> str:
    """Say where the deployment's slowest known call spent most of its time."""
    slowest: list[TimedStep] = []
    for one in app.all_deployments:
        for ended in one.traffic.slowest.of_late(cluster.now):
            for steps in _calls_to(deployment, ended.request.steps):
                if not slowest or _total_s(steps[0]) > _total_s(slowest[0]):
                    slowest = steps
    if not slowest:
        return ""
    parts = []
    for step, own_s in zip(slowest, own_seconds(slowest), strict=True):
        where = f"a batch of {step.name}" if step.batch_size else step.deployment
        parts += [(step.wait_s, f"waiting for {where}"), (own_s, f"running in {where}")]
    seconds, activity = max(parts)
    return f" A call of {_total_s(slowest[0]):.3g} s spent {seconds:.3g} s {activity}."


def _calls_to(deployment: Deployment, steps: list[TimedStep]) -> Iterator[list[TimedStep]]:
    """Each call to the deployment in a request's tree, as a tree of its own."""
    key = (deployment.record.app, deployment.spec.name)
    for index, step in enumerate(steps):
        if (step.app, step.deployment) != key or step.batch_size:
            continue
        end = index + 1
        while end < len(steps) and steps[end].depth > step.depth:
            end += 1
        yield [one.model_copy(update={"depth": one.depth - step.depth}) for one in steps[index:end]]


def _total_s(step: TimedStep) -> float:
    return step.wait_s + step.run_s


def _in_words(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.0f} h"

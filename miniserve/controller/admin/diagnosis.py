"""The routes that explain trouble: exceptions, the slowest requests, and replicas' stacks."""

from dataclasses import asdict
from typing import cast

import anyio
from pydantic import Field

from miniserve.config.base import Options
from miniserve.config.suggestions import name_hint_with_list
from miniserve.controller.admin.activity import unknown_deployment
from miniserve.controller.admin.routing import API, route
from miniserve.controller.core import Controller, UnknownNameError
from miniserve.controller.records import Replica
from miniserve.controller.slow_requests import KEPT_S, EndedRequest, own_seconds
from miniserve.instance.client import Json
from miniserve.wire.channel import Channel
from miniserve.wire.messages import ReadStacks

_READ_STACKS_TIMEOUT_S = 6


class Selection(Options):
    app: str | None = None
    deployment: str | None = None

    def includes(self, app: str, deployment: str) -> bool:
        return self.app in (None, app) and self.deployment in (None, deployment)


class SlowestQuery(Selection):
    limit: int = Field(10, ge=1, le=1000)
    seconds: float = Field(KEPT_S, gt=0, description="Only requests that ended within this time.")
    request: str | None = Field(None, description="Only the request with this id.")


class StacksQuery(Selection):
    replica: str | None = None


class DiagnosisRoutes:
    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._cluster = controller.cluster

    @route("GET", API + "/errors")
    async def errors(self) -> list[Json]:
        """The latest exceptions of handlers, with their tracebacks, oldest first."""
        return list(self._controller.telemetry.errors)

    @route("GET", API + "/error-groups")
    async def error_groups(self, query: Selection) -> list[Json]:
        """Exceptions by deployment, type and place, in the order in which each first occurred."""
        self._check_names(query)
        shown = []
        for key, groups in self._controller.telemetry.error_groups.by_deployment.items():
            if query.includes(*key):
                app, deployment = key
                for group in groups.values():
                    entry = {"app": app, "deployment": deployment, **asdict(group)}
                    shown.append(entry | {"request_ids": list(group.request_ids)})
        return sorted(shown, key=lambda entry: entry["first_time"])

    @route("GET", API + "/slowest")
    async def slowest(self, query: SlowestQuery) -> list[Json]:
        """The slowest recent requests, each with its time in every deployment, slowest first."""
        self._check_names(query)
        since = self._cluster.now - min(query.seconds, KEPT_S)
        found = [
            ended
            for deployment in self._controller.deployments()
            for ended in deployment.traffic.slowest.since(since)
            if query.request in (None, ended.request.request_id)
            and any(query.includes(step.app, step.deployment) for step in ended.request.steps)
        ]
        found.sort(key=lambda ended: ended.request.latency_s, reverse=True)
        return [_shown_request(ended) for ended in found[: query.limit]]

    @route("GET", API + "/stacks")
    async def stacks(self, query: StacksQuery) -> list[Json]:
        """Where the threads and tasks of each selected replica are, with their request ids."""
        self._check_names(query)
        replicas = self._select_replicas(query)
        answers: list[Json] = []

        async def fill_in(answer: Json, replica: Replica) -> None:
            answer["stacks"] = await self._read_stacks(replica)

        async with anyio.create_task_group() as tasks:
            for replica in replicas:
                answer = {
                    "app": replica.app,
                    "deployment": replica.deployment,
                    "replica_id": replica.id,
                    "node_id": replica.node_id,
                    "pid": replica.pid,
                }
                answers.append(answer)
                tasks.start_soon(fill_in, answer, replica)
        return answers

    def _select_replicas(self, query: StacksQuery) -> list[Replica]:
        replicas = [
            replica
            for deployment in self._controller.deployments()
            for replica in deployment.replicas
            if query.includes(replica.app, replica.deployment)
        ]
        if query.replica is None:
            return replicas
        named = [replica for replica in replicas if replica.id == query.replica]
        if not named:
            hint = name_hint_with_list(query.replica, [replica.id for replica in replicas])
            raise UnknownNameError(f"no replica {query.replica!r} is running. {hint}")
        return named

    async def _read_stacks(self, replica: Replica) -> str:
        node = self._cluster.nodes.get(replica.node_id)
        if node is None:
            return "It has no process, because no node has room for it."
        if not node.record.release:
            return f"Node {node.record.id} runs an earlier release, which cannot show stacks."
        if node.channel is not None:
            try:
                question = ReadStacks(replica_id=replica.id)
                return str(await cast(Channel, node.channel).ask(question, _READ_STACKS_TIMEOUT_S))
            except OSError:  # A lost link, or a timeout.
                pass
        return f"Node {node.record.id} does not answer."

    def _check_names(self, query: Selection) -> None:
        if query.app is not None:
            self._controller.app(query.app)  # Raises UnknownNameError unless it exists.
        deployments = self._controller.deployments()
        names = {one.spec.name for one in deployments if query.app in (None, one.record.app)}
        if query.deployment is not None and query.deployment not in names:
            raise unknown_deployment(query.deployment, names)


def _shown_request(ended: EndedRequest) -> Json:
    request = ended.request
    steps = [
        step.model_dump(exclude_unset=False) | {"own_s": own_s}
        for step, own_s in zip(request.steps, own_seconds(request.steps), strict=True)
    ]
    return {
        "time": ended.time,
        "request_id": request.request_id,
        "latency_s": request.latency_s,
        "steps": steps,
    }

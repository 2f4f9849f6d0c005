"""The routes that tell what has happened: events, logs, and the traffic timeline."""

from typing import TypeVar, cast

import anyio
from pydantic import Field

from miniserve.config.base import Options
from miniserve.config.suggestions import name_hint_with_list
from miniserve.controller.admin.routing import API, route
from miniserve.controller.core import Controller, UnknownNameError
from miniserve.controller.mailbox import Mailbox
from miniserve.controller.records import Event, Replica
from miniserve.controller.traffic import TIMELINE_S
from miniserve.instance.client import MAX_RECORDS, Json
from miniserve.wire.channel import Channel
from miniserve.wire.messages import ReadLogs

# A node that takes longer to send its log lines is left out of the response.
_READ_LOGS_TIMEOUT_S = 5
_SEARCH_LOGS_TIMEOUT_S = 25

T = TypeVar("T")


class RecordQuery(Options):
    """The query parameters that the events and logs routes share."""

    app: str | None = None
    deployment: str | None = None
    after: float = Field(0, description="An event's id, or a log line's time.")
    limit: int = Field(200, ge=1, le=MAX_RECORDS)

    def apply_limit(self, records: list[T]) -> list[T]:
        """Keep the latest records or, with `after`, the first, so that a reader misses none."""
        if self.after:
            return records[: self.limit]
        return records[-self.limit :]


class EventQuery(RecordQuery):
    wait_s: float = Field(0, ge=0, le=30, description="How long to wait for a first one.")


class LogQuery(RecordQuery):
    replica: str | None = Field(None, description="Or proxy, controller, worker or builder.")
    node: str | None = Field(None, description="Times rise strictly only within one node.")
    request: str | None = Field(None, min_length=1, description="Search all kept logs for this id.")


class TimelineQuery(Options):
    app: str
    deployment: str
    seconds: float = Field(TIMELINE_S, gt=0)
    memory: bool = Field(False, description="Add each replica's times and sizes.")


class ActivityRoutes:
    """Events and timelines are in the controller's memory. Logs are on the nodes."""

    def __init__(self, controller: Controller, mailbox: Mailbox) -> None:
        self._controller = controller
        self._cluster = controller.cluster
        self._mailbox = mailbox

    @route("GET", API + "/events")
    async def events(self, query: EventQuery) -> list[Json]:
        """Scaling, update, health and node decisions, oldest first."""
        self._check_names(query)
        with anyio.move_on_after(query.wait_s):
            while not self._matching_events(query):
                await self._mailbox.next_step()
        events = query.apply_limit(self._matching_events(query))
        return [event.model_dump() for event in events]

    @route("GET", API + "/logs")
    async def logs(self, query: LogQuery) -> list[Json]:
        """Output from every node, oldest first, that of dead replicas included."""
        self._check_names(query)
        lines: list[Json] = []

        timeout_s = _SEARCH_LOGS_TIMEOUT_S if query.request else _READ_LOGS_TIMEOUT_S

        async def read_from(node_id: str, channel: Channel) -> None:
            can_search = bool(self._cluster.nodes[node_id].record.release)
            try:
                node_lines = await channel.ask(ReadLogs(**query.model_dump()), timeout_s)
            except OSError:  # A lost link, or a timeout.
                return
            if query.request and not can_search:
                node_lines = [line for line in node_lines if query.request in line["text"]]
            lines.extend(line | {"node_id": node_id} for line in node_lines)

        async with anyio.create_task_group() as tasks:
            for node_id, node in self._cluster.nodes.items():
                if node.channel and query.node in (None, node_id):
                    tasks.start_soon(read_from, node_id, cast(Channel, node.channel))
        lines.sort(key=lambda line: line["time"])
        return query.apply_limit(lines)

    @route("GET", API + "/timeline")
    async def timeline(self, query: TimelineQuery) -> Json:
        """One deployment's load, replicas, rate and latency, by the second."""
        app = self._controller.app(query.app)
        if query.deployment not in app.deployments:
            raise unknown_deployment(query.deployment, set(app.deployments))
        now = self._cluster.now
        since = now - query.seconds
        sides = [side for side in app.all_deployments if side.spec.name == query.deployment]
        points, *canary_points = (
            [point._asdict() for point in side.traffic.timeline if point.time > since]
            for side in sorted(sides, key=lambda side: side is not app.deployments[side.spec.name])
        )
        memory = {
            replica.id: self._memory_samples(replica) for side in sides for replica in side.replicas
        }
        return {
            "now": now,
            "points": points,
            "canary_points": next(iter(canary_points), []),
            "memory": memory if query.memory else {},
        }

    def _memory_samples(self, replica: Replica) -> list[tuple[float, int]]:
        node = self._cluster.nodes.get(replica.node_id)
        history = node and node.memory_histories.get(replica.id)
        return history.samples if history else []

    def _matching_events(self, query: RecordQuery) -> list[Event]:
        events = self._cluster.events
        # A waiting request asks after every step of the controller, and mostly nothing is new.
        if not events or events[-1].id <= query.after:
            return []
        return [
            event
            for event in events
            if event.id > query.after
            and query.app in (None, event.app)
            and query.deployment in (None, event.deployment)
        ]

    def _check_names(self, query: RecordQuery) -> None:
        """Refuse a filter that names nothing. A deleted name is valid while it has events."""
        if query.after:
            return  # A follower's names were checked on its first request.
        if not query.app and not query.deployment:
            return
        keys = {(event.app, event.deployment) for event in self._cluster.events}
        keys |= {deployment.key for deployment in self._controller.deployments()}
        if query.app and query.app not in {app for app, _ in keys}:
            self._controller.app(query.app)  # Raises UnknownNameError unless it exists.
        deployment_names = {name for app, name in keys if name and query.app in (None, app)}
        if query.deployment and query.deployment not in deployment_names:
            raise unknown_deployment(query.deployment, deployment_names)


def unknown_deployment(name: str, known: set[str]) -> UnknownNameError:
    return UnknownNameError(f"there is no deployment {name!r}. {name_hint_with_list(name, known)}")

"""What has happened, on the admin API: events, logs, recent errors and the traffic's timeline."""

from typing import Any, cast

import anyio
from pydantic import Field

from miniserve.config.base import Options
from miniserve.config.suggestions import name_hint_with_list
from miniserve.controller.admin.routing import API, route
from miniserve.controller.core import Controller, UnknownNameError
from miniserve.controller.mailbox import Mailbox
from miniserve.controller.traffic import TIMELINE_S
from miniserve.wire.channel import Channel
from miniserve.wire.messages import ReadLogs

_NODE_ANSWER_S = 5


class Filter(Options):
    app: str | None = None
    deployment: str | None = None
    after: float = Field(0, description="An event's id, or a log line's time.")
    limit: int = Field(200, ge=1, le=10_000)

    def cut(self, found: list[Any]) -> list[Any]:
        """The latest; or with `after`, the first since then, so that a reader can catch up."""
        return found[: self.limit] if self.after else found[-self.limit :]


class EventFilter(Filter):
    wait_s: float = Field(0, ge=0, le=30, description="How long to wait for a first one.")


class LogFilter(Filter):
    replica: str | None = Field(None, description="Or proxy, controller, worker or builder.")
    node: str | None = Field(None, description="Times rise strictly only within one node.")


class Window(Options):
    app: str
    deployment: str
    seconds: float = Field(TIMELINE_S, gt=0)


class ActivityRoutes:
    def __init__(self, controller: Controller, mailbox: Mailbox) -> None:
        self._controller = controller
        self._cluster = controller.cluster
        self._mailbox = mailbox

    @route("GET", API + "/events")
    async def events(self, query: EventFilter) -> Any:
        """Scaling, update, health and node decisions, oldest first."""
        self._check_names(query)
        with anyio.move_on_after(query.wait_s):
            while not self._events(query):
                await self._mailbox.next_step()
        return [event.model_dump() for event in query.cut(self._events(query))]

    def _events(self, wanted: Filter) -> list[Any]:
        events = self._cluster.events
        return [
            event
            for event in (events if events and events[-1].id > wanted.after else ())
            if event.id > wanted.after
            and wanted.app in (None, event.app)
            and wanted.deployment in (None, event.deployment)
        ]

    @route("GET", API + "/logs")
    async def logs(self, query: LogFilter) -> Any:
        """Output from every node, oldest first, that of dead replicas included."""
        self._check_names(query)
        lines: list[dict[str, Any]] = []

        async def read(node_id: str, line: Channel) -> None:
            try:
                found = await line.ask(ReadLogs(**query.model_dump()), _NODE_ANSWER_S)
            except OSError:
                return
            lines.extend(one | {"node_id": node_id} for one in found)

        async with anyio.create_task_group() as tasks:
            for node_id, node in self._cluster.nodes.items():
                if node.channel and query.node in (None, node_id):
                    tasks.start_soon(read, node_id, cast(Channel, node.channel))
        return query.cut(sorted(lines, key=lambda line: line["time"]))

    @route("GET", API + "/errors")
    async def errors(self) -> Any:
        """The latest exceptions of handlers, with their tracebacks, oldest first."""
        return list(self._controller.errors)

    @route("GET", API + "/timeline")
    async def timeline(self, query: Window) -> Any:
        """One deployment's load, replicas, rate and latency, by the second."""
        deployments, now = self._controller.app(query.app).deployments, self._cluster.now
        if query.deployment not in deployments:
            raise _no_deployment(query.deployment, set(deployments))
        points = deployments[query.deployment].traffic.timeline
        recent = [point._asdict() for point in points if point.time > now - query.seconds]
        return {"now": now, "points": recent}

    def _check_names(self, wanted: Filter) -> None:
        """What has been deleted still counts as a name, for as long as it has events."""
        if wanted.after or not (wanted.app or wanted.deployment):
            return
        keys = {(event.app, event.deployment) for event in self._cluster.events}
        keys |= {deployment.key for deployment in self._controller.deployments()}
        if wanted.app and wanted.app not in {app for app, _ in keys}:
            self._controller.app(wanted.app)
        names = {name for app, name in keys if name and wanted.app in (None, app)}
        if wanted.deployment and wanted.deployment not in names:
            raise _no_deployment(wanted.deployment, names)


def _no_deployment(name: str, known: set[str]) -> UnknownNameError:
    return UnknownNameError(f"there is no deployment {name!r}. {name_hint_with_list(name, known)}")

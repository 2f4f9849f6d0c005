"""The admin API: Ray Serve's routes, and miniserve's own. OpenAPI is made from the same table."""

import inspect
import json
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import anyio
import pydantic
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from miniserve import __version__
from miniserve._options import Options
from miniserve.actor.channel import Channel
from miniserve.actor.mailbox import Mailbox
from miniserve.actor.messages import ReadLogs
from miniserve.actor.spec import AppSpec, Source
from miniserve.app.archive import MAX_WORKING_DIR_BYTES
from miniserve.config import Int, ServeConfig
from miniserve.controller import changes
from miniserve.controller.core import Controller, UnknownNameError, listing
from miniserve.controller.deploys import Deploys
from miniserve.controller.guard import Guard
from miniserve.controller.status import instance_status
from miniserve.controller.store import StoreError
from miniserve.exceptions import ConfigError, DeployFailedError, MiniserveError

MAX_BODY_BYTES = 4 * 2**20
MAX_NESTING = 60
_MAX_BLOB_BYTES = 2 * MAX_WORKING_DIR_BYTES
_STATUSES = {UnknownNameError: 404, ConfigError: 400, DeployFailedError: 400, StoreError: 507}

API = "/api/serve"
APP = API + "/applications/{app}"


class Deploy(Options):
    config: Any = pydantic.Field(description="A config, as the body of the PUT.")
    sources: dict[str, Source] = pydantic.Field({}, description="Uploaded code, by application.")
    prune: bool = False
    dry_run: bool = False


class Run(Options):
    applications: list[AppSpec]


class Scale(Options):
    num_replicas: Int | None = None
    min_replicas: Int | None = None
    max_replicas: Int | None = None


class Restart(Options):
    deployment: str | None = None


class Rollback(Options):
    to: Int | None = pydantic.Field(None, description="The number of a deploy in the history.")


class Filter(Options):
    app: str | None = None
    deployment: str | None = None
    after: float = pydantic.Field(0, description="An event's id, or a log line's time.")
    limit: int = pydantic.Field(200, ge=1, le=10_000)


class EventFilter(Filter):
    wait_s: float = pydantic.Field(0, ge=0, le=30, description="How long to wait for a first one.")


class LogFilter(Filter):
    replica: str | None = pydantic.Field(None, description="Or proxy, controller or worker.")


@dataclass(frozen=True)
class _Operation:
    method: str
    path: str
    function: Callable[..., Awaitable[Any]]

    @property
    def takes(self) -> type[Options] | None:
        """The model of its query for a GET, and otherwise of its body."""
        return cast("type[Options] | None", self.function.__annotations__.get("given"))


F = TypeVar("F", bound=Callable[..., Awaitable[Any]])
_OPERATIONS: list[_Operation] = []


def _route(method: str, path: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        _OPERATIONS.append(_Operation(method, path, function))
        return function

    return register


class Admin:
    """Handlers read the controller directly, as they share its loop. Changes go by its mailbox."""

    def __init__(self, controller: Controller, mailbox: Mailbox) -> None:
        self._controller = controller
        self._cluster = controller.cluster
        self._mailbox = mailbox
        self._deploys = Deploys(controller, mailbox)

    def asgi(self) -> ASGIApp:
        routes = [
            Route(one.path.replace("}", ":path}"), self._endpoint(one), methods=[one.method])
            for one in _OPERATIONS
        ]
        return Guard(Starlette(routes=routes), self._cluster.settings, {"/-/healthz"})

    def _endpoint(self, operation: _Operation) -> Callable[[Request], Awaitable[Response]]:
        wants_request = "request" in operation.function.__annotations__

        async def endpoint(request: Request) -> Response:
            arguments = dict(request.path_params) | ({"request": request} if wants_request else {})
            try:
                if model := operation.takes:
                    is_query = operation.method == "GET"
                    given = dict(request.query_params) if is_query else await _json(request)
                    arguments["given"] = model.parse(given)
                result = await operation.function(self, **arguments)
            except MiniserveError as error:
                return _refusal(error)
            except ClientDisconnect:
                return Response(status_code=499)
            if isinstance(result, Response):
                return result
            return Response(json.dumps(result), media_type="application/json")

        return endpoint

    @_route("GET", "/-/healthz")
    async def healthz(self) -> Response:
        """Answers while the controller runs. It needs no token."""
        return PlainTextResponse("success")

    @_route("GET", "/api/ray/version")
    async def version(self) -> Any:
        """The version, where Ray's command line looks for it."""
        return {"version": "4", "ray_version": f"miniserve {__version__}", "ray_commit": ""}

    @_route("GET", API + "/applications/")
    async def status(self) -> Any:
        """The status of the instance and of every application."""
        return instance_status(self._controller)

    @_route("PUT", API + "/applications/")
    async def replace(self, given: ServeConfig) -> Response:
        """Serve this config, and delete the applications that it leaves out.

        It answers once the change is stored, before it is running.
        """
        await self._deploys.deploy(given, {}, prune=True, dry_run=False)
        return Response()

    @_route("DELETE", API + "/applications/")
    async def delete_all(self) -> Response:
        """Delete every application, and shut the instance down."""
        if not self._cluster.is_closing:
            await self._mailbox.ask(lambda: self._controller.apply([], [*self._controller.apps]))
        return await self.shutdown()

    @_route("POST", API + "/shutdown")
    async def shutdown(self) -> Response:
        """Drain and stop every node. A lasting instance keeps its apps for its next start."""
        await self._mailbox.ask(self._controller.close)
        return Response()

    @_route("POST", API + "/blobs")
    async def upload(self, request: Request) -> Any:
        """Store an archive of code under its SHA-256, for a deploy to name."""
        data = await _body(request, _MAX_BLOB_BYTES)
        return {"name": await self._mailbox.ask(lambda: self._cluster.store.put_blob(data))}

    @_route("POST", API + "/deploy")
    async def deploy(self, given: Deploy) -> Any:
        """Apply a config and leave other applications alone. It answers with what changes."""
        config = ServeConfig.parse(given.config)
        how = {"prune": given.prune, "dry_run": given.dry_run}
        return await self._deploys.deploy(config, given.sources, **how)

    @_route("POST", API + "/build")
    async def build(self, given: Deploy) -> Any:
        """The config with every deployment's options as its code sets them. Nothing is deployed."""
        config = ServeConfig.parse(given.config)
        specs, _ = await self._deploys.build(config, given.sources)
        built = config.model_dump(mode="json")
        for app, spec in zip(built["applications"], specs, strict=True):
            app["deployments"] = [
                {"name": one.name} | one.config.model_dump(mode="json", exclude={"name"})
                for one in spec.deployments
            ]
        return built

    @_route("POST", API + "/run")
    async def run(self, given: Run) -> Any:
        """Deploy applications that `serve.run` has described."""
        return await self._deploys.deploy_specs(given.applications)

    @_route("GET", API + "/config")
    async def config(self) -> Any:
        """The config that is running, env_vars included. Apps from `serve.run` have none."""
        records = [app.record for app in self._controller.apps.values()]
        specs = [one.spec for one in records if one.spec.config and one.phase != "deleting"]
        http = self._cluster.record.http_options.model_dump(mode="json")
        return ({"http_options": http} if http else {}) | {
            "applications": [changes.submitted(spec) for spec in specs]
        }

    @_route("POST", APP + "/deployments/{deployment}/scale")
    async def scale(self, app: str, deployment: str, given: Scale) -> Any:
        """Fix the replica count, or move the autoscaling bounds."""
        counts = given.model_dump(exclude_none=True)
        if not counts or ("num_replicas" in counts and len(counts) > 1):
            raise ConfigError("give either num_replicas, or min_replicas and max_replicas.")
        return await self._deploys.alter(
            app, lambda it: changes.scaled(it.spec, deployment, counts)
        )

    @_route("POST", APP + "/restart")
    async def restart(self, app: str, given: Restart) -> Any:
        """Replace the replicas with new ones of the same code, as a rolling update."""
        return await self._deploys.alter(
            app, lambda it: changes.restarted(it.spec, given.deployment)
        )

    @_route("POST", APP + "/rollback")
    async def rollback(self, app: str, given: Rollback) -> Any:
        """Return to an earlier deploy: by default, the last good one of another version."""
        return await self._deploys.alter(app, lambda record: changes.earlier(record, given.to))

    @_route("DELETE", APP)
    async def delete(self, app: str) -> Response:
        """Drain and delete one application."""
        await self._mailbox.ask(
            lambda: self._controller.apply([], [self._controller.app(app).name])
        )
        return Response()

    @_route("GET", API + "/events")
    async def events(self, given: EventFilter) -> Any:
        """Scaling, update, health and node decisions, oldest first."""
        self._check_names(given)
        with anyio.move_on_after(given.wait_s):
            while not self._events(given):
                await self._mailbox.next_step()
        found = self._events(given)
        return found[: given.limit] if given.after else found[-given.limit :]

    def _events(self, wanted: Filter) -> list[dict[str, Any]]:
        events = self._cluster.events
        return [
            event.model_dump()
            for event in (events if events and events[-1].id > wanted.after else ())
            if event.id > wanted.after
            and wanted.app in (None, event.app)
            and wanted.deployment in (None, event.deployment)
        ]

    @_route("GET", API + "/logs")
    async def logs(self, given: LogFilter) -> Any:
        """Output from every node, oldest first, that of dead replicas included."""
        self._check_names(given)
        lines: list[dict[str, Any]] = []

        async def read(node_id: str, line: Channel) -> None:
            try:
                found = await line.ask(ReadLogs(**given.model_dump()), 5)
            except OSError:
                return
            lines.extend(one | {"node_id": node_id} for one in found)

        async with anyio.create_task_group() as tasks:
            for node_id, node in self._cluster.nodes.items():
                if node.line:
                    tasks.start_soon(read, node_id, cast(Channel, node.line))
        lines.sort(key=lambda line: line["time"])
        return lines[: given.limit] if given.after else lines[-given.limit :]

    def _check_names(self, wanted: Filter) -> None:
        """What has been deleted still counts as a name, for as long as it has events."""
        if wanted.after:
            return
        keys = {(event.app, event.deployment) for event in self._cluster.events}
        keys |= {deployment.key for deployment in self._controller.deployments()}
        if wanted.app and wanted.app not in {app for app, _ in keys}:
            self._controller.app(wanted.app)
        names = {name for app, name in keys if name and wanted.app in (None, app)}
        if wanted.deployment and wanted.deployment not in names:
            hint = listing(wanted.deployment, names)
            raise UnknownNameError(f"there is no deployment {wanted.deployment!r}. {hint}")

    @_route("GET", "/openapi.json")
    async def openapi(self) -> Any:
        """This document."""
        return _openapi()


def _refusal(error: MiniserveError) -> Response:
    status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 409)
    # For the command line, which finds the line in its file by the path.
    path = (
        {"miniserve-config-path": json.dumps(error.path)} if isinstance(error, ConfigError) else {}
    )
    return PlainTextResponse(str(error).encode(errors="backslashreplace"), status, path)


async def _body(request: Request, limit: int) -> bytes:
    too_large = HTTPException(413, f"The body is above the limit of {limit} bytes.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > limit:
            raise too_large
    return bytes(body)


async def _json(request: Request) -> Any:
    def refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in pairs:
            if key in values:
                raise ValueError(f"the key {key!r} is given twice")
            values[key] = value
        return values

    body = await _body(request, MAX_BODY_BYTES)
    try:
        value = json.loads(body or b"{}", object_pairs_hook=refuse_repeats)
        json.dumps(value, ensure_ascii=False).encode()  # Half a surrogate pair cannot be stored.
    except ValueError as error:
        raise ConfigError(f"the body is not valid JSON: {error}.") from None
    except RecursionError:
        value = None
    level = [value]
    for _ in range(MAX_NESTING):
        nested = (one for one in level if isinstance(one, dict | list))
        level = [
            item for one in nested for item in (one.values() if isinstance(one, dict) else one)
        ]
    if level or (value is None and body.strip() != b"null"):
        raise ConfigError(f"the body is nested more than {MAX_NESTING} levels deep.")
    return value


def _openapi() -> dict[str, Any]:
    paths: dict[str, dict[str, Any]] = {}
    schemas: dict[str, Any] = {}
    for one in _OPERATIONS:
        summary, _, details = (inspect.getdoc(one.function) or "").partition("\n\n")
        names = re.findall(r"{(\w+)}", one.path)
        parameters = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in names
        ]
        entry = paths.setdefault(one.path, {})[one.method.lower()] = {
            "operationId": one.function.__name__,
            "summary": summary,
            "description": details,
            "parameters": parameters,
            "responses": {
                "200": {"description": "Done, or accepted and stored."},
                "default": {"description": "Refused, with the cause as text. Nothing has changed."},
            },
        }
        if one.takes is None:
            continue
        schema = one.takes.model_json_schema(ref_template="#/components/schemas/{model}")
        schemas |= schema.pop("$defs", {})
        if one.method == "GET":
            fields = schema["properties"].items()
            parameters += [{"name": name, "in": "query", "schema": kind} for name, kind in fields]
        else:
            entry["requestBody"] = {"content": {"application/json": {"schema": schema}}}
    bearer = {"token": {"type": "http", "scheme": "bearer"}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "miniserve admin API", "version": __version__},
        "security": [{"token": []}],
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": bearer},
    }

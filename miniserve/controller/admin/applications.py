"""The admin API: Ray Serve's routes, and miniserve's own."""

import math
from typing import Any

import pydantic
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from miniserve import __version__
from miniserve.app.archive import MAX_WORKING_DIR_BYTES
from miniserve.config import Int, ServeConfig
from miniserve.config.base import Options
from miniserve.controller.admin import spec_edits
from miniserve.controller.admin.body import read_body
from miniserve.controller.admin.deploys import Deploys
from miniserve.controller.admin.routing import API, route
from miniserve.controller.admin.specs import submitted
from miniserve.controller.admin.status import instance_status
from miniserve.controller.core import Controller
from miniserve.controller.mailbox import Mailbox
from miniserve.exceptions import ConfigError
from miniserve.instance.client import ELAPSED_HEADER
from miniserve.spec import AppSpec, Source

_MAX_BLOB_BYTES = 2 * MAX_WORKING_DIR_BYTES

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


def _elapsed_s(request: Request) -> float:
    """How long the client spent on a deploy before this request, or 0 if it does not say."""
    text = request.headers.get(ELAPSED_HEADER, "0")
    invalid = ConfigError(f"the header {ELAPSED_HEADER} should be 0 or more seconds, got {text!r}.")
    try:
        elapsed_s = float(text)
    except ValueError:
        raise invalid from None
    if not 0 <= elapsed_s < math.inf:
        raise invalid
    return elapsed_s


class ApplicationRoutes:
    """Handlers read the controller directly, as they share its loop. Changes go by its mailbox."""

    def __init__(self, controller: Controller, mailbox: Mailbox) -> None:
        self._controller = controller
        self._cluster = controller.cluster
        self._mailbox = mailbox
        self._deploys = Deploys(controller, mailbox)

    @route("GET", "/-/healthz", is_open=True)
    async def healthz(self) -> Response:
        """Answers while the controller runs. It needs no token."""
        return PlainTextResponse("success")

    @route("GET", "/api/ray/version")
    async def version(self) -> Any:
        """The version, where Ray's command line looks for it."""
        return {"version": "4", "ray_version": f"miniserve {__version__}", "ray_commit": ""}

    @route("GET", API + "/applications/")
    async def status(self) -> Any:
        """The status of the instance and of every application."""
        return instance_status(self._controller)

    @route("PUT", API + "/applications/")
    async def replace(self, body: ServeConfig) -> Response:
        """Serve this config, and delete the applications that it leaves out.

        It answers once the change is stored, before it is running.
        """
        await self._deploys.deploy(body, {}, prune=True, dry_run=False)
        return Response()

    @route("DELETE", API + "/applications/")
    async def delete_all(self) -> Response:
        """Delete every application, and shut the instance down."""
        if not self._cluster.is_closing:
            await self._deploys.delete_all()
        return await self.shutdown()

    @route("POST", API + "/shutdown")
    async def shutdown(self) -> Response:
        """Drain and stop every node. A lasting instance keeps its apps for its next start."""
        await self._mailbox.ask(self._controller.close)
        return Response()

    @route("POST", API + "/blobs")
    async def upload(self, request: Request) -> Any:
        """Store an archive of code under its SHA-256, for a deploy to name."""
        data = await read_body(request, _MAX_BLOB_BYTES)
        return {"name": await self._mailbox.ask(lambda: self._cluster.store.put_blob(data))}

    @route("POST", API + "/deploy")
    async def deploy(self, body: Deploy, request: Request) -> Any:
        """Apply a config and leave other applications alone. It answers with what changes."""
        config = ServeConfig.parse(body.config)
        return await self._deploys.deploy(
            config,
            body.sources,
            request.is_disconnected,
            prune=body.prune,
            dry_run=body.dry_run,
            elapsed_s=_elapsed_s(request),
        )

    @route("POST", API + "/build")
    async def build(self, body: Deploy) -> Any:
        """The config with every deployment's options as its code sets them. Nothing is deployed."""
        config = ServeConfig.parse(body.config)
        specs, _ = await self._deploys.build(config, body.sources)
        built = config.model_dump(mode="json")
        for app, spec in zip(built["applications"], specs, strict=True):
            app["import_path"] = spec.deployments[-1].source.import_path
            app["deployments"] = [
                {"name": one.name} | one.config.model_dump(mode="json", exclude={"name"})
                for one in spec.deployments
            ]
        return built

    @route("POST", API + "/run")
    async def run(self, body: Run, request: Request) -> Any:
        """Deploy applications that `serve.run` has described."""
        return await self._deploys.deploy_specs(body.applications, _elapsed_s(request))

    @route("GET", API + "/config")
    async def config(self) -> Any:
        """The config that is running, env_vars included. Apps from `serve.run` have none."""
        records = [app.record for app in self._controller.apps.values()]
        specs = [one.spec for one in records if one.spec.config and one.phase != "deleting"]
        http = self._cluster.record.http_options.model_dump(mode="json")
        return ({"http_options": http} if http else {}) | {
            "applications": [submitted(spec) for spec in specs]
        }

    @route("POST", APP + "/deployments/{deployment}/scale")
    async def scale(self, app: str, deployment: str, body: Scale) -> Any:
        """Fix the replica count, or move the autoscaling bounds."""
        counts = body.model_dump(exclude_none=True)
        if not counts or ("num_replicas" in counts and len(counts) > 1):
            raise ConfigError("give either num_replicas, or min_replicas and max_replicas.")
        return await self._deploys.alter(
            "scale", app, lambda it: spec_edits.scaled(it.spec, deployment, counts)
        )

    @route("POST", APP + "/restart")
    async def restart(self, app: str, body: Restart) -> Any:
        """Replace the replicas with new ones of the same code, as a rolling update."""
        return await self._deploys.alter(
            "restart", app, lambda it: spec_edits.restarted(it.spec, body.deployment)
        )

    @route("POST", APP + "/rollback")
    async def rollback(self, app: str, body: Rollback) -> Any:
        """Return to an earlier deploy: by default, the last good one of another version."""
        return await self._deploys.alter(
            "rollback", app, lambda record: spec_edits.earlier(record, body.to)
        )

    @route("DELETE", APP)
    async def delete(self, app: str) -> Response:
        """Drain and delete one application."""
        await self._deploys.delete(app)
        return Response()

"""The routes that show and change applications: Ray Serve's, and miniserve's own."""

import math
from typing import Any

from pydantic import Field
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from miniserve import __version__
from miniserve.app.archive import MAX_WORKING_DIR_BYTES
from miniserve.config import Int, ServeConfig
from miniserve.config.base import Options
from miniserve.controller.admin import spec_edits
from miniserve.controller.admin.body import read_body
from miniserve.controller.admin.deploy_options import RequestedOptions
from miniserve.controller.admin.deploys import Deploys
from miniserve.controller.admin.routing import API, route
from miniserve.controller.admin.specs import config_entry
from miniserve.controller.admin.status import instance_status
from miniserve.controller.core import Controller
from miniserve.controller.mailbox import Mailbox
from miniserve.controller.records import AppRecord
from miniserve.exceptions import ConfigError, MiniserveError
from miniserve.instance.client import ELAPSED_HEADER, Json
from miniserve.instance.deploy_result import DeployResult
from miniserve.spec import MAX_MESSAGE_LENGTH, ApiKeys, AppSpec, DeploymentSpec, Source

# An archive is larger than its files, since it is not compressed and has a header for each.
_MAX_BLOB_BYTES = 2 * MAX_WORKING_DIR_BYTES

_APP = API + "/applications/{app}"

# The bodies of requests. Their class names appear in the OpenAPI document.


class Deploy(Options):
    # Parsed separately, so that the path of an error starts at the top of the config.
    config: Any = Field(description="A config, as the body of the PUT.")
    sources: dict[str, Source] = Field({}, description="Uploaded code, by application.")
    api_keys: dict[str, ApiKeys] = Field({}, description="Hashes of keys, by application.")
    prune: bool = False
    dry_run: bool = False
    options: RequestedOptions = RequestedOptions.parse({})


class Run(Options):
    applications: list[AppSpec]


class Scale(Options):
    num_replicas: Int | None = None
    min_replicas: Int | None = None
    max_replicas: Int | None = None


class Restart(Options):
    deployment: str | None = None


class Rollback(Options):
    to: Int | None = Field(None, description="The number of a deploy in the history.")


class PassCheck(Options):
    deploy: Int = Field(description="The number of the deploy whose preview was checked.")


class FailCheck(PassCheck):
    reason: str = Field("its check failed.", min_length=1, max_length=MAX_MESSAGE_LENGTH)


class ApplicationRoutes:
    """The handlers read and check each request, and pass changes on to `Deploys`."""

    def __init__(self, controller: Controller, mailbox: Mailbox, deploys: Deploys) -> None:
        self._controller = controller
        self._cluster = controller.cluster
        self._mailbox = mailbox
        self._deploys = deploys

    @route("GET", "/-/healthz", is_open=True)
    async def healthz(self) -> Response:
        """Answers 200 while the controller and the head's worker run. It needs no token."""
        if self._cluster.is_head_worker_hung:
            return PlainTextResponse("The head's worker hangs.", 503)
        return PlainTextResponse("success")

    @route("GET", "/api/ray/version")
    async def version(self) -> Json:
        """The version, where Ray's command line looks for it."""
        return {"version": "4", "ray_version": f"miniserve {__version__}", "ray_commit": ""}

    @route("GET", API + "/applications/")
    async def status(self) -> Json:
        """The status of the instance and of every application."""
        return instance_status(self._controller)

    @route("PUT", API + "/applications/")
    async def replace(self, body: ServeConfig) -> Response:
        """Serve this config, and delete the applications that it leaves out.

        Applications from `serve.run` stay. The response comes once the change is stored, before it
        is running.
        """
        options = RequestedOptions.parse({})
        await self._deploys.deploy(body, {}, options, prune=True, spares_imperative=True)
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
    async def upload(self, request: Request) -> Json:
        """Store an archive of code under its SHA-256, by which a deploy then refers to it."""
        data = await read_body(request, _MAX_BLOB_BYTES)
        name = await self._mailbox.ask(lambda: self._controller.registry.blobs.upload(data))
        return {"name": name}

    @route("POST", API + "/deploy")
    async def deploy(self, body: Deploy, request: Request) -> DeployResult:
        """Apply a config, and leave other applications alone. The response lists the changes."""
        return await self._deploys.deploy(
            ServeConfig.parse(body.config),
            body.sources,
            body.options,
            api_keys=body.api_keys,
            prune=body.prune,
            dry_run=body.dry_run,
            elapsed_s=_elapsed_s(request),
            is_client_gone=request.is_disconnected,
        )

    @route("POST", API + "/build")
    async def build(self, body: Deploy) -> Json:
        """The config with every deployment's options as its code sets them. Nothing is deployed."""
        config = ServeConfig.parse(body.config)
        built = await self._deploys.build(config, body.sources)
        document = config.model_dump(mode="json")
        for entry, spec in zip(document["applications"], built.specs, strict=True):
            entry["import_path"] = spec.deployments[-1].source.import_path
            entry["deployments"] = [
                _deployment_entry(deployment) for deployment in spec.deployments
            ]
        return document

    @route("POST", API + "/run")
    async def run(self, body: Run, request: Request) -> DeployResult:
        """Deploy applications that `serve.run` has described."""
        return await self._deploys.deploy_specs(body.applications, _elapsed_s(request))

    @route("GET", API + "/config")
    async def config(self) -> Json:
        """The config that is running, env_vars included. Apps from `serve.run` have none."""
        document: Json = {}
        http_options = self._cluster.record.http_options.model_dump(mode="json")
        if http_options:
            document["http_options"] = http_options
        if self._cluster.record.grpc is not None:
            document["grpc_options"] = self._cluster.record.grpc.options.model_dump(mode="json")
        if self._cluster.record.target_capacity is not None:
            document["target_capacity"] = self._cluster.record.target_capacity
        document["applications"] = [
            _entry_with_keys(app.record)
            for app in self._controller.apps.values()
            if app.record.spec.config and app.record.phase != "deleting"
        ]
        return document

    @route("POST", _APP + "/deployments/{deployment}/scale")
    async def scale(self, app: str, deployment: str, body: Scale) -> DeployResult:
        """Fix the replica count, or move the autoscaling bounds."""
        counts = body.model_dump(exclude_none=True)
        has_count = body.num_replicas is not None
        has_bounds = body.min_replicas is not None or body.max_replicas is not None
        if has_count == has_bounds:
            raise ConfigError("give either num_replicas, or min_replicas and max_replicas.")
        return await self._deploys.edit(
            "scale", app, lambda record: spec_edits.scaled(record.spec, deployment, counts)
        )

    @route("POST", _APP + "/restart")
    async def restart(self, app: str, body: Restart) -> DeployResult:
        """Replace the replicas with new ones of the same code, as a rolling update."""

        def restarted(record: AppRecord) -> AppSpec:
            if record.canary is not None:
                raise MiniserveError(
                    f"application {app} cannot restart while it has a canary. End that first, "
                    f"with `miniserve promote {app}` or `miniserve rollback {app}`."
                )
            return spec_edits.restarted(record.spec, body.deployment)

        return await self._deploys.edit("restart", app, restarted)

    @route("POST", _APP + "/rollback")
    async def rollback(self, app: str, body: Rollback) -> DeployResult:
        """Return to an earlier deploy: by default, the last good one of another version."""
        return await self._deploys.edit(
            "rollback", app, lambda record: spec_edits.rolled_back(record, body.to)
        )

    @route("POST", _APP + "/promote")
    async def promote(self, app: str) -> DeployResult:
        """Give the application's canary all the requests, and retire the version before it."""
        return await self._deploys.decide(app, lambda: self._controller.promote(app))

    @route("POST", _APP + "/check/pass")
    async def pass_check(self, app: str, body: PassCheck) -> DeployResult:
        """Let a deploy that serves only its preview go on."""
        return await self._deploys.decide(
            app, lambda: self._controller.pass_check(app, body.deploy)
        )

    @route("POST", _APP + "/check/fail")
    async def fail_check(self, app: str, body: FailCheck) -> DeployResult:
        """Roll back a deploy that waits for its check. A first deploy fails instead."""
        return await self._deploys.decide(
            app, lambda: self._controller.abort(app, body.deploy, body.reason)
        )

    @route("DELETE", _APP)
    async def delete(self, app: str) -> Response:
        """Drain and delete one application."""
        await self._deploys.delete(app)
        return Response()


def _entry_with_keys(record: AppRecord) -> Json:
    """After a rollback, the spec's config may name another file than the keys came from."""
    entry = config_entry(record.spec)
    entry.pop("api_keys_file", None)
    if record.api_keys is not None:
        entry["api_keys_file"] = record.api_keys.file
    return entry


def _deployment_entry(deployment: DeploymentSpec) -> Json:
    """Return a deployment's entry in a config file, with its name first."""
    options = deployment.config.model_dump(mode="json", exclude={"name"})
    return {"name": deployment.name, **options}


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

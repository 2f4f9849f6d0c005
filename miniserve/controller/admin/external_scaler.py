"""Ray Serve's route for a scaler outside the instance. Unlike the others, it refuses in JSON."""

from pydantic import Field
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from miniserve.config import Int
from miniserve.config.base import Options
from miniserve.controller.admin import spec_edits
from miniserve.controller.admin.body import read_json
from miniserve.controller.admin.deploys import Deploys
from miniserve.controller.admin.routing import route
from miniserve.controller.core import UnknownNameError
from miniserve.controller.records import AppRecord
from miniserve.controller.store import StoreError
from miniserve.exceptions import ConfigError, MiniserveError
from miniserve.spec import AppSpec

_STATUS_BY_ERROR = {UnknownNameError: 404, ConfigError: 400, StoreError: 503, MiniserveError: 412}


class _Body(Options):
    target_num_replicas: Int = Field(ge=0)


class ExternalScalerRoutes:
    def __init__(self, deploys: Deploys) -> None:
        self._deploys = deploys

    @route("POST", "/api/v1/applications/{app}/deployments/{deployment}/scale")
    async def set_replicas(self, app: str, deployment: str, request: Request) -> Response:
        """Set a replica count, from a body of the form `{"target_num_replicas": 3}`."""

        def scaled(record: AppRecord) -> AppSpec:
            if not record.spec.has_external_scaler:
                raise MiniserveError(f"application {app} does not have external_scaler_enabled.")
            if count == 0:
                return spec_edits.paused(record.spec, deployment)
            return spec_edits.scaled(record.spec, deployment, {"num_replicas": count})

        try:
            count = _Body.parse(await read_json(request)).target_num_replicas
            await self._deploys.edit("scale", app, scaled)
        except MiniserveError as error:
            status = next(
                code for kind, code in _STATUS_BY_ERROR.items() if isinstance(error, kind)
            )
            return JSONResponse({"error": str(error)}, status)
        return JSONResponse({"message": f"{app}/{deployment} is being scaled to {count}."})

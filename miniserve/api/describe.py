"""Describing and pickling an application."""

import logging
import os
import sys
import sysconfig
from dataclasses import dataclass
from typing import Any

from miniserve.app import archive, graph, pickling
from miniserve.app.deployment import Application, Deployment
from miniserve.config import ApplicationConfig, LoggingConfig
from miniserve.exceptions import ConfigError
from miniserve.handle import DeploymentHandle
from miniserve.spec import AppSpec, Source

log = logging.getLogger("miniserve")


@dataclass(frozen=True)
class RunTarget:
    """One application for `run_many`."""

    target: Application[Any]
    name: str = "default"
    route_prefix: str | None = "/"
    logging_config: LoggingConfig | dict[str, Any] | None = None


def _describe(run: RunTarget, blobs: list[bytes]) -> AppSpec:
    if not isinstance(run.target, Application):
        hint = f": write {run.target.name}.bind()" if isinstance(run.target, Deployment) else ""
        raise TypeError(f"serve.run takes a bound application, not {run.target!r}{hint}.")
    options = {
        "name": run.name,
        "route_prefix": run.route_prefix,
        "logging_config": run.logging_config,
    }
    config = ApplicationConfig.parse(options | {"import_path": ""}, "serve.run")
    deployments = graph.flatten(run.target, lambda callee: DeploymentHandle(callee, config.name))
    source = Source(cwd=os.getcwd(), sys_path=[os.path.abspath(path) for path in sys.path])
    is_unknown = False
    if folder := _folder_of(deployments):
        try:
            blobs.append(archive.pack(folder))
            source.folder, source.archive = folder, archive.blob_name(blobs[-1])
        except ConfigError as error:
            log.warning(
                "No copy of the source is kept, so a rollback would use the files: %s", error
            )
            is_unknown = True

    spec = graph.describe(deployments, config.name, source)
    spec.route_prefix, spec.logging_config = config.route_prefix, config.logging_config
    for bound, described in zip(deployments, spec.deployments, strict=True):
        try:
            data, has_code = pickling.dumps_noting_code((bound.target, bound.args, bound.kwargs))
        except Exception as error:
            raise TypeError(
                f"Deployment {bound.name} or one of its arguments cannot be serialised: {error}. "
                "Make such objects in the constructor, or define the class in a module of its own."
            ) from None
        blobs.append(data)
        described.pickled = archive.blob_name(data)
        described.pickled_code = os.urandom(8).hex() if has_code or is_unknown else ""
    return spec


def _folder_of(deployments: list[graph.BoundDeployment]) -> str | None:
    """The import root of the user's own code, going by the ingress first."""
    installed = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    for bound in reversed(deployments):
        name = bound.target.__module__
        module = sys.modules.get(name)
        file = getattr(module, "__file__", None)
        if not file or file.startswith(installed) or name.startswith("miniserve."):
            continue
        parts = (getattr(module, "__package__", None) or "").split(".")
        return os.path.abspath(
            os.path.join(os.path.dirname(file), *[".."] * len([*filter(None, parts)]))
        )
    return None

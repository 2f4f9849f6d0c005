"""Turns an application of this process into the spec and the blobs that `serve.run` sends.

A config file names an application by its import path, and `app/builder.py` describes that one in
a process of its own. `serve.run` is given the objects themselves, so it pickles each deployment's
class and arguments, and the replicas load those pickles.
"""

import logging
import os
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from miniserve.app import archive, git, graph
from miniserve.app.deployment import Application, Deployment
from miniserve.app.script_pickling import PickledDeployment, pickle_deployment
from miniserve.app.snapshot.capture import Capture
from miniserve.config import ApplicationConfig, CanaryConfig, LoggingConfig
from miniserve.exceptions import ConfigError
from miniserve.handle import DeploymentHandle
from miniserve.spec import AppSpec, DeployOptions, Source, check_message

log = logging.getLogger("miniserve")

Canary = float | Sequence[float] | CanaryConfig | dict[str, Any]
"""A percentage, the percentages of several steps, or the options under `canary` in a config."""


@dataclass(frozen=True)
class RunTarget:
    """One application for `serve.run_many`. The fields are the arguments of `serve.run`."""

    target: Application[Any]
    name: str = "default"
    route_prefix: str | None = "/"
    logging_config: LoggingConfig | dict[str, Any] | None = None
    canary: Canary | None = field(default=None, kw_only=True)
    message: str = field(default="", kw_only=True)
    external_scaler_enabled: bool = field(default=False, kw_only=True)


class Description(NamedTuple):
    """An application's spec, and the blobs that it names. Upload the blobs first."""

    spec: AppSpec
    blobs: list[bytes]


def describe(run_target: RunTarget) -> Description:
    """Validate an application, take a snapshot of its source, and pickle its deployments."""
    config = _validate(run_target)
    deployments = graph.flatten(
        run_target.target, make_handle=lambda callee: DeploymentHandle(callee, config.name)
    )
    pickles = [_pickle(deployment) for deployment in deployments]
    capture = Capture(folder="", sys_path=[os.path.abspath(path) for path in sys.path])

    snapshot_failed = False
    folder = _find_source_folder(deployments)
    if folder is not None:
        try:
            capture.add_folder(folder)
        except ConfigError as error:
            log.warning(
                "No copy of the source is kept, so a rollback would use the files: %s", error
            )
            snapshot_failed = True
    capture.add_imported_code(module for pickled in pickles for module in pickled.modules)
    for warning in capture.warnings:
        log.warning("%s", warning)
    blobs = capture.blobs

    spec = graph.describe(deployments, config.name, Source(**capture.source))
    spec.route_prefix = config.route_prefix
    spec.has_external_scaler = config.external_scaler_enabled
    spec.logging_config = config.logging_config
    spec.deploy_options = DeployOptions(canary=config.canary, message=run_target.message)
    if folder is not None:
        spec.deploy_options.git_commit = git.commit_of(folder)
    for pickled, deployment_spec in zip(pickles, spec.deployments, strict=True):
        blobs.append(pickled.data)
        deployment_spec.pickled = archive.blob_name(pickled.data)
        if pickled.definitions:
            blobs.append(pickled.definitions)
            deployment_spec.definitions = archive.blob_name(pickled.definitions)
        if pickled.has_code or snapshot_failed:
            # No hash tells reliably whether this code has changed, so each run is a new version.
            deployment_spec.pickled_code = os.urandom(8).hex()
    return Description(spec, blobs)


def _validate(run_target: RunTarget) -> ApplicationConfig:
    """Check the arguments of `serve.run` by the rules for an application in a config file."""
    app: object = run_target.target
    if not isinstance(app, Application):
        hint = f": write {app.name}.bind()" if isinstance(app, Deployment) else ""
        raise TypeError(f"serve.run takes a bound application, not {app!r}{hint}.")
    check_message(run_target.message, "serve.run: message")
    options = {
        "name": run_target.name,
        "route_prefix": run_target.route_prefix,
        "logging_config": run_target.logging_config,
        "canary": _canary_options(run_target.canary),
        "external_scaler_enabled": run_target.external_scaler_enabled,
        "import_path": "",
    }
    return ApplicationConfig.parse(options, "serve.run")


def _canary_options(canary: Canary | None) -> CanaryConfig | dict[str, Any] | None:
    if canary is None or isinstance(canary, CanaryConfig | dict):
        return canary
    if isinstance(canary, list | tuple | range):
        return {"steps": list(canary)}
    return {"steps": [canary]}


def _pickle(deployment: graph.BoundDeployment) -> PickledDeployment:
    try:
        return pickle_deployment((deployment.func_or_class, deployment.args, deployment.kwargs))
    except Exception as error:
        raise TypeError(
            f"Deployment {deployment.name} or one of its arguments cannot be serialised: {error}. "
            "Make such objects in the constructor, or define the class in a module of its own."
        ) from None


def _find_source_folder(deployments: list[graph.BoundDeployment]) -> str | None:
    """Return the folder that the user's own code is imported from, trying the ingress first.

    None if every deployment comes from an installed package or has no file, as in a notebook.
    """
    installed = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    for deployment in reversed(deployments):
        module_name = deployment.func_or_class.__module__
        module = sys.modules.get(module_name)
        file = getattr(module, "__file__", None)
        if not file or file.startswith(installed) or module_name.startswith("miniserve."):
            continue
        # Go up one level for each package that the module is in.
        folder: str = os.path.dirname(file)
        package = getattr(module, "__package__", None)
        if package:
            for _ in package.split("."):
                folder = os.path.join(folder, os.pardir)
        return os.path.abspath(folder)
    return None

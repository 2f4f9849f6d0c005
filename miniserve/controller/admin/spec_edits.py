"""Derives an application's next spec for a scale, a restart or a rollback. None needs a build."""

from collections.abc import Mapping
from typing import Any

from miniserve.config import ApplicationConfig, DeploymentConfig
from miniserve.config.suggestions import name_hint_with_list
from miniserve.controller.core import UnknownNameError
from miniserve.controller.records import AppRecord, Deploy
from miniserve.exceptions import ConfigError, MiniserveError
from miniserve.spec import AppSpec, DeploymentSpec, DeployOptions


def scaled(spec: AppSpec, name: str, counts: Mapping[str, int]) -> AppSpec:
    """Return the spec with new replica counts for the deployment `name`.

    `counts` has either num_replicas, or one or both of min_replicas and max_replicas.
    """
    deployment = _find_deployment(spec, name)
    if counts.get("num_replicas") == 0:
        raise ConfigError("a fixed count is at least 1. With a minimum of 0, it stops when idle.")
    options: dict[str, Any] = dict(counts)
    if "num_replicas" not in counts:
        options = {"autoscaling_config": _autoscaling_with_bounds(deployment.config, counts)}

    config = deployment.config.with_overrides(options, f"deployment {name}")
    spec = _with_deployment(
        spec, deployment.model_copy(update={"config": config, "is_paused": False})
    )
    if spec.config:
        # The submitted config changes too, so that `miniserve config` writes what is running.
        app_config = _with_override(spec.config, name, options)
        spec = spec.model_copy(update={"config": app_config})
    return spec


def paused(spec: AppSpec, name: str) -> AppSpec:
    """Return the spec with no replicas for the deployment `name`."""
    return _with_deployment(
        spec, _find_deployment(spec, name).model_copy(update={"is_paused": True})
    )


def _autoscaling_with_bounds(config: DeploymentConfig, bounds: Mapping[str, int]) -> dict[str, Any]:
    """Return the autoscaling options with new bounds. A bound that is not given stays."""
    if config.scaling:
        # initial_replicas has had its effect, and may lie outside the new bounds.
        return config.scaling.model_dump(exclude={"initial_replicas"}) | dict(bounds)
    # A fixed count stands for both bounds, unless it would cross the one that is given.
    count = config.initial_count
    defaults = {
        "min_replicas": min(count, bounds.get("max_replicas", count)),
        "max_replicas": max(count, bounds.get("min_replicas", count)),
    }
    return defaults | dict(bounds)


def _with_override(
    app_config: ApplicationConfig, name: str, options: Mapping[str, Any]
) -> ApplicationConfig:
    overrides = {override.name: override for override in app_config.deployments}
    if name not in overrides:
        overrides[name] = DeploymentConfig.parse({"name": name})
    overrides[name] = overrides[name].with_overrides(options)
    return app_config.with_overrides({"deployments": list(overrides.values())})


def restarted(spec: AppSpec, name: str | None) -> AppSpec:
    """Return the spec with a new version for the deployment `name`, or else for all of them."""
    deployments = spec.deployments
    if name:
        deployments = [_find_deployment(spec, name)]
    for deployment in deployments:
        spec = _with_deployment(spec, deployment.with_version(deployment.restarts + 1))
    return spec


def rolled_back(record: AppRecord, number: int | None) -> AppSpec:
    """Return the spec of the deploy `number`, or else of the deploy before, as a rollback."""
    deploy = _deploy_before(record) if number is None else _find_deploy(record, number)
    # The user has judged the present version. Fewer errors must not bring it back.
    options = DeployOptions(
        returns_to=deploy.number, git_commit=deploy.options.git_commit, watches_errors=False
    )
    return deploy.spec.model_copy(update={"deploy_options": options})


def _deploy_before(record: AppRecord) -> Deploy:
    """The last successful deploy whose code or user_config differs, and was not left by hand.

    After a rollback, the search goes on from the deploy that it returned to. So with deploys 1 to
    4, a rollback to 2 and then a plain one lead to 1, and not to 3.
    """
    unwanted_identities = set()
    # A canary may have the stable code and user_config, and a rollback must only end it.
    if record.canary is None:
        unwanted_identities.add(record.spec.identity)

    highest_number = record.history[-1].number
    for deploy in reversed(record.history):
        if deploy.rolled_back_by is not None:
            unwanted_identities.add(deploy.spec.identity)
        if deploy.number > highest_number:
            continue
        if deploy.outcome == "succeeded" and deploy.spec.identity not in unwanted_identities:
            return deploy
        if deploy.options.returns_to is not None and deploy.outcome != "rolled_back":
            highest_number = deploy.options.returns_to

    name = record.spec.name
    message = f"application {name} has no earlier version to return to."
    if any(deploy.rolled_back_by is not None for deploy in record.history):
        message += (
            " A version that was rolled back by hand is skipped. To return to one, take its number"
            f" from `miniserve rollback {name} --history` and pass it with --to."
        )
    raise MiniserveError(message)


def _find_deploy(record: AppRecord, number: int) -> Deploy:
    for deploy in record.history:
        if deploy.number == number:
            return deploy
    name = record.spec.name
    numbers = ", ".join(str(deploy.number) for deploy in record.history)
    raise UnknownNameError(f"application {name} has no deploy {number}. There are: {numbers}.")


def _find_deployment(spec: AppSpec, name: str) -> DeploymentSpec:
    deployment = spec.find(name)
    if deployment is None:
        hint = name_hint_with_list(name, [other.name for other in spec.deployments])
        raise UnknownNameError(f"application {spec.name} has no deployment {name!r}. {hint}")
    return deployment


def _with_deployment(spec: AppSpec, replacement: DeploymentSpec) -> AppSpec:
    """Return the spec with `replacement` in place of the deployment of the same name."""
    deployments = {deployment.name: deployment for deployment in spec.deployments}
    deployments[replacement.name] = replacement
    return spec.model_copy(update={"deployments": list(deployments.values())})

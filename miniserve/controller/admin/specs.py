"""Combines what a builder found in the code with the submitted config, and checks the result.

A deploy calls `apply_config` after each build, then `finalize` and the checks as it is stored.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from miniserve.app.uris import is_uri
from miniserve.config import ApplicationConfig, DeploymentConfig
from miniserve.config.suggestions import name_hint
from miniserve.controller.admin.scaling_options import check_external_scaler, share_policy
from miniserve.controller.records import AppRecord
from miniserve.exceptions import ConfigError
from miniserve.spec import AppSpec, DeploymentSpec, Source


def apply_config(built: AppSpec, config: ApplicationConfig) -> AppSpec:
    """Return a builder's spec, with the options of the config overriding those of the code.

    The `path` of a ConfigError starts inside the application's entry in the config.
    """
    deployments = {deployment.name: deployment for deployment in built.deployments}
    errors = []
    for index, override in enumerate(config.deployments):
        name = override.name or ""
        path = ("deployments", index)
        if name not in deployments:
            hint = name_hint(name, deployments)
            message = f"{config.import_path} has no deployment {name!r}. {hint}"
            errors.append(ConfigError(message, (*path, "name")))
            continue
        try:
            deployments[name] = _apply_override(deployments[name], override, path)
        except ConfigError as error:
            errors.append(error)
    if errors:
        raise ConfigError.combine(errors)
    for deployment in deployments.values():
        _check_user_config(deployment)
    spec = built.model_copy(
        update={
            "has_external_scaler": config.external_scaler_enabled,
            "route_prefix": config.route_prefix,
            "logging_config": config.logging_config,
            "deployments": list(deployments.values()),
            "config": config,
        }
    )
    if config.autoscaling_policy is not None:
        share_policy(spec, config.autoscaling_policy)
    return spec


def _apply_override(
    deployment: DeploymentSpec, override: DeploymentConfig, path: Sequence[str | int]
) -> DeploymentSpec:
    options = override.model_dump(exclude={"name"})
    try:
        config = deployment.config.with_overrides(options, f"deployment {deployment.name}")
    except ConfigError as error:
        problems = [ConfigError(str(one), (*path, *one.path)) for one in error.problems]
        raise ConfigError.combine(problems) from None
    deployment = deployment.model_copy(update={"config": config})
    _check_user_config(deployment, (*path, "user_config"))
    return deployment


def _check_user_config(deployment: DeploymentSpec, path: Sequence[str | int] = ()) -> None:
    if deployment.config.user_config not in (None, {}) and not deployment.can_reconfigure:
        raise ConfigError(
            f"deployment {deployment.name}: user_config needs a class with a `reconfigure` method.",
            path,
        )


def finalize(spec: AppSpec, current: AppSpec | None) -> AppSpec:
    """Give each deployment what it inherits from the application, and compute its version.

    `current` is the application's spec before this deploy, if it has one.
    """
    check_external_scaler(spec)
    deployments = []
    for original in spec.deployments:
        _check_user_config(original)
        deployment = original.model_copy(update={"source": _source_with_runtime_env(original)})
        if spec.logging_config and not deployment.config.logging_config:
            inherited = {"logging_config": spec.logging_config}
            deployment.config = deployment.config.with_overrides(inherited)
        # The count of restarts is part of the version. Keeping it means that deploying unchanged
        # code after `miniserve restart` restarts nothing.
        deployments.append(deployment.with_version(_restarts_of(deployment.name, current)))
    return spec.model_copy(update={"deployments": deployments})


def _source_with_runtime_env(deployment: DeploymentSpec) -> Source:
    """Return the application's source, with the deployment's own runtime_env applied."""
    source = deployment.source
    runtime_env = deployment.reservation.runtime_env
    if runtime_env is None:
        return source
    pip = runtime_env.pip
    if isinstance(pip, str):
        pip = [f"-r {pip}"]
    return source.model_copy(
        update={"env_vars": source.env_vars | runtime_env.env_vars, "pip": pip or source.pip}
    )


def _restarts_of(deployment_name: str, spec: AppSpec | None) -> int:
    if spec is None:
        return 0
    deployment = spec.find(deployment_name)
    if deployment is None:
        return 0
    return deployment.restarts


def batch_size_warnings(spec: AppSpec) -> list[str]:
    return [
        f"deployment {deployment.name}: max_batch_size is {deployment.largest_batch}, but "
        f"max_ongoing_requests is {deployment.max_ongoing_requests}, so a batch can fill only if "
        "a request makes several calls."
        for deployment in spec.deployments
        if deployment.largest_batch > deployment.max_ongoing_requests
    ]


def check_route_prefixes(specs: Sequence[AppSpec], records: Mapping[str, AppRecord]) -> None:
    """Refuse a route prefix that two of `specs` share, or that another application has.

    `records` are those of all applications that the change does not delete.
    """
    names = {spec.name for spec in specs}
    others = {name: record for name, record in records.items() if name not in names}
    owner_by_prefix = _route_prefix_owners(others)
    # An application may keep a prefix that it has taken over from one that can still roll back.
    for name in names & records.keys():
        prefix = records[name].spec.route_prefix
        if prefix and records[name].phase != "deleting":
            owner_by_prefix.pop(prefix, None)

    errors = []
    for index, spec in enumerate(specs):
        # A rollback is never refused for its prefix. See `rollout/prefixes.py`.
        is_rollback = spec.deploy_options and spec.deploy_options.returns_to is not None
        if not spec.route_prefix or is_rollback:
            continue
        owner = owner_by_prefix.setdefault(spec.route_prefix, spec.name)
        if owner == spec.name:
            continue
        condition = ""
        if owner in others and others[owner].spec.route_prefix != spec.route_prefix:
            condition = ", for as long as its update can be rolled back"
        message = (
            f"application {spec.name}: the route_prefix {spec.route_prefix!r} belongs to "
            f"application {owner}{condition}. Choose another, or delete that one."
        )
        errors.append(ConfigError(message, ("applications", index, "route_prefix")))
    if errors:
        raise ConfigError.combine(errors)


def _route_prefix_owners(records: Mapping[str, AppRecord]) -> dict[str, str]:
    """An application also holds the prefix of each spec that it may roll back to."""
    owner_by_prefix = {}
    for name, record in records.items():
        if record.phase == "deleting":
            continue
        for spec in (record.spec, record.stable, record.previous_stable):
            if spec and spec.route_prefix:
                owner_by_prefix[spec.route_prefix] = name
    return owner_by_prefix


def config_entry(spec: AppSpec) -> dict[str, Any]:
    """Return a config entry that deploys the same spec again, from any folder with the code."""
    assert spec.config, "an application from serve.run has no config"
    entry: dict[str, Any] = {"name": spec.name} | spec.config.model_dump(mode="json")
    source = spec.deployments[-1].source
    entry["import_path"] = source.import_path
    if source.is_working_dir and not is_uri(entry["runtime_env"]["working_dir"]):
        entry["runtime_env"]["working_dir"] = source.folder
    if spec.logging_config:
        entry["logging_config"] = spec.logging_config.model_dump(mode="json")
    return entry

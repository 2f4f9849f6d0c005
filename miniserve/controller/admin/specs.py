"""From what was submitted to the spec that should run, and how that differs from what does."""

from collections.abc import Mapping, Sequence
from typing import Any

from miniserve.config import ApplicationConfig
from miniserve.config.suggestions import name_hint
from miniserve.controller.records import AppRecord
from miniserve.exceptions import ConfigError
from miniserve.spec import AppSpec, DeploymentSpec


def overridden(built: AppSpec, config: ApplicationConfig) -> AppSpec:
    """A builder's spec, with the options that the config gives. Error paths start at the app."""
    deployments = {spec.name: spec for spec in built.deployments}
    for index, override in enumerate(config.deployments):
        name, path = override.name or "", ("deployments", index)
        if name not in deployments:
            hint = name_hint(name, deployments)
            raise ConfigError(
                f"{config.import_path} has no deployment {name!r}. {hint}", (*path, "name")
            )
        options = override.model_dump(exclude={"name"})
        try:
            merged = deployments[name].config.with_overrides(options, f"deployment {name}")
        except ConfigError as error:
            raise ConfigError(str(error), (*path, *error.path)) from None
        deployments[name] = deployments[name].model_copy(update={"config": merged})
        _check_user_config(deployments[name], (*path, "user_config"))
    for spec in deployments.values():
        _check_user_config(spec)
    given = {"route_prefix": config.route_prefix, "logging_config": config.logging_config}
    return built.model_copy(
        update=given | {"deployments": [*deployments.values()], "config": config}
    )


def _check_user_config(spec: DeploymentSpec, path: Sequence[str | int] = ()) -> None:
    if spec.config.user_config is not None and not spec.can_reconfigure:
        text = f"deployment {spec.name}: user_config needs a class with a `reconfigure` method."
        raise ConfigError(text, path)


def completed(spec: AppSpec, present: AppSpec | None) -> AppSpec:
    """With what each deployment inherits, and its version."""
    deployments = []
    for one in spec.deployments:
        _check_user_config(one)
        one = one.model_copy()
        if spec.logging_config and not one.config.logging_config:
            one.config = one.config.with_overrides({"logging_config": spec.logging_config})
        if env := one.reservation.runtime_env:
            pip = [f"-r {env.pip}"] if isinstance(env.pip, str) else env.pip
            own = {"env_vars": one.source.env_vars | env.env_vars, "pip": pip or one.source.pip}
            one.source = one.source.model_copy(update=own)
        earlier = present and present.find(one.name)
        deployments.append(one.with_version(earlier.restarts if earlier else 0))
    return spec.model_copy(update={"deployments": deployments})


def submitted(spec: AppSpec) -> dict[str, Any]:
    """A config entry that deploys the same again, from any folder that has the code."""
    assert spec.config
    entry: dict[str, Any] = {"name": spec.name} | spec.config.model_dump(mode="json")
    source = spec.deployments[-1].source
    entry["import_path"] = source.import_path
    if source.is_working_dir:
        entry["runtime_env"]["working_dir"] = source.folder
    if spec.logging_config:
        entry["logging_config"] = spec.logging_config.model_dump(mode="json")
    return entry


def warnings_about(spec: AppSpec) -> list[str]:
    return [
        f"deployment {one.name}: max_batch_size is {one.largest_batch}, but max_ongoing_requests "
        f"is {one.max_ongoing_requests}, so a batch can never fill."
        for one in spec.deployments
        if one.largest_batch > one.max_ongoing_requests
    ]


def check_prefixes(specs: Sequence[AppSpec], others: Mapping[str, AppRecord]) -> None:
    owners = {
        spec.route_prefix: name
        for name, record in others.items()
        for spec in (record.spec, record.stable, record.previous)
        if spec and record.phase != "deleting"
    }
    for index, spec in enumerate(specs):
        if spec.route_prefix and owners.setdefault(spec.route_prefix, spec.name) != spec.name:
            owner = owners[spec.route_prefix]
            has_left = owner in others and others[owner].spec.route_prefix != spec.route_prefix
            until = ", for as long as its update can be rolled back" if has_left else ""
            raise ConfigError(
                f"application {spec.name}: the route_prefix {spec.route_prefix!r} belongs to "
                f"application {owner}{until}. Choose another, or delete that one.",
                ("applications", index, "route_prefix"),
            )

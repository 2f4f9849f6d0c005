"""From what was submitted to the spec that should run, and how that differs from what does."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from miniserve.config import ApplicationConfig, DeploymentConfig, options_that_restart
from miniserve.config.suggestions import name_hint, name_hint_with_list
from miniserve.controller.core import UnknownNameError
from miniserve.controller.records import AppRecord
from miniserve.exceptions import ConfigError, MiniserveError
from miniserve.spec import AppSpec, DeploymentSpec, digest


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


def differences(old: AppSpec | None, new: AppSpec) -> list[dict[str, str]]:
    """For each changed deployment: `add`, `remove`, `restart` or `update` in place, and why."""
    found = [
        {"deployment": spec.name, "action": action, "detail": detail}
        for spec in new.deployments
        for action, detail in _difference(old.find(spec.name) if old else None, spec)
    ]
    for spec in old.deployments if old else ():
        if not new.find(spec.name):
            found.append({"deployment": spec.name, "action": "remove", "detail": ""})
    if old and old.route_prefix != new.route_prefix:
        detail = f"route_prefix {old.route_prefix} → {new.route_prefix}"
        found.append({"deployment": new.ingress, "action": "update", "detail": detail})
    return found


def _difference(old: DeploymentSpec | None, new: DeploymentSpec) -> list[tuple[str, str]]:
    if old is None:
        return [("add", "")]
    was, now = (spec.config.model_dump(mode="json", exclude={"name"}) for spec in (old, new))
    fixed = {*options_that_restart(old.config), *options_that_restart(new.config)}
    options = [
        key if key in fixed else f"{key} {_shown(was.get(key))} → {_shown(now.get(key))}"
        for key in DeploymentConfig.model_fields
        if digest(was.get(key)) != digest(now.get(key))
    ]
    loses_config = old.config.user_config is not None and new.config.user_config is None
    if old.version == new.version and not loses_config:
        return [("update", ", ".join(options))] if options else []
    causes = [
        "code" if key == "archive" else key
        for key in ("archive", "import_path", "args", "env_vars", "pip", "folder")
        if getattr(old.source, key) != getattr(new.source, key)
    ]
    if (old.pickled, old.pickled_code) != (new.pickled, new.pickled_code):
        causes.append("code or arguments")
    return [("restart", ", ".join(causes + options) or "asked for")]


def _shown(value: Any) -> str:
    text = "unset" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else f"{text[:77]}..."


def _find(spec: AppSpec, name: str) -> DeploymentSpec:
    if found := spec.find(name):
        return found
    hint = name_hint_with_list(name, [one.name for one in spec.deployments])
    raise UnknownNameError(f"application {spec.name} has no deployment {name!r}. {hint}")


def scaled(spec: AppSpec, name: str, counts: Mapping[str, Any]) -> AppSpec:
    """`counts` has num_replicas, or else one or both of min_replicas and max_replicas."""
    target, options = _find(spec, name), dict(counts)
    if counts.get("num_replicas") == 0:
        raise ConfigError("a fixed count is at least 1. With a minimum of 0, it stops when idle.")
    if "num_replicas" not in counts:
        # The bound that is not given stays, and a fixed count is both. A first count is past.
        scaling, count = target.config.scaling, target.config.initial_count
        kept = {"min_replicas": min(count, counts.get("max_replicas", count))}
        kept["max_replicas"] = max(count, counts.get("min_replicas", count))
        kept = scaling.model_dump(exclude={"initial_replicas"}) if scaling else kept
        options = {"autoscaling_config": kept | options}
    config = target.config.with_overrides(options, f"deployment {name}")
    deployments = [
        one.model_copy(update={"config": config}) if one is target else one
        for one in spec.deployments
    ]
    submitted = spec.config
    if submitted:  # So that `miniserve config` writes what is running.
        overrides = {one.name: one for one in submitted.deployments}
        overrides[name] = overrides.get(
            name, DeploymentConfig.parse({"name": name})
        ).with_overrides(options)
        submitted = submitted.with_overrides({"deployments": list(overrides.values())})
    return spec.model_copy(update={"deployments": deployments, "config": submitted})


def restarted(spec: AppSpec, name: str | None) -> AppSpec:
    chosen = [_find(spec, name)] if name else spec.deployments
    deployments = [
        one.with_version(one.restarts + 1) if one in chosen else one for one in spec.deployments
    ]
    return spec.model_copy(update={"deployments": deployments})


def earlier(record: AppRecord, number: int | None) -> AppSpec:
    """The deploy of that number, or else the last good one whose code or user_config differs."""
    for deploy in reversed(record.history):
        is_good = deploy.outcome == "succeeded" and deploy.spec.identity != record.spec.identity
        if deploy.number == number or (number is None and is_good):
            return deploy.spec
    if number is None:
        raise MiniserveError(f"application {record.spec.name} has no earlier version to return to.")
    kept = ", ".join(str(deploy.number) for deploy in record.history)
    raise UnknownNameError(
        f"application {record.spec.name} has no deploy {number}. There are: {kept}."
    )

"""The spec after a scale, restart or rollback."""

from collections.abc import Mapping
from typing import Any

from miniserve.config import DeploymentConfig
from miniserve.config.suggestions import name_hint_with_list
from miniserve.controller.core import UnknownNameError
from miniserve.controller.records import AppRecord
from miniserve.exceptions import ConfigError, MiniserveError
from miniserve.spec import AppSpec, DeploymentSpec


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
